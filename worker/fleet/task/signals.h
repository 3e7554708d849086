/* What passes between a running job and its caller. The job's events go out to Kafka. A cancel or a tool's answer is
 * left in Redis by whichever worker read it, and this worker polls for those and passes them to the guest. None of it
 * changes the task's state. */
#pragma once

#include "worker/fleet/task/task.h"

void signals_send_event(void *owner, const json_t *event); /* The `event` hook of a task's run. */
/* Sends a `pulling` event if the task's image is being pulled, at most once every few seconds. */
void signals_tell_of_pull(struct task *task);
void signals_poll(struct task *task);   /* For a task that is TASK_RUNNING. */
void signals_tick(struct tasks *tasks); /* Polls for each running task now and then. */
