/* Publishes a task's outcome: it encodes the reply and the audit record, logs and counts the result, and gives them to
 * kafka/replies.c. `delivered` gets the task once the broker has all of it. */
#pragma once

#include "worker/fleet/task/task.h"

void publish_result(struct task *task, void (*delivered)(void *task));      /* Takes the task's `result`. */
void publish_dead_letter(struct task *task, void (*delivered)(void *task)); /* For a record that is unreadable. */
