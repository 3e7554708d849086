/* An offer asks Redis what to do with a job, and is always safe to repeat. This module writes the question and turns
 * the verdict into an event. redis/scripts/offer.lua lists the verdicts. */
#pragma once

#include "worker/fleet/task/task.h"

/* done gets the task, retained. An early offer is one from a queued task, which only asks whether it is over already.
 */
void offer_send(struct task *task, bool early, script_fn *done);
bool offer_was_answered(struct task *task); /* done calls it first. False if the task has ended meanwhile. */

/* Either reply or err is NULL. */
enum task_event offer_read_verdict(struct task *task, const struct script_reply *reply, const struct error *err);
enum task_event offer_read_early_verdict(struct task *task, const struct script_reply *reply);
enum need offer_wanted_permit(const struct script_reply *verdict); /* After EVENT_WANTS_PERMIT. */

/* The sandbox that the verdict asked for could not be had. The job is tried again, or in the end refused. */
enum task_event offer_judge_failed_sandbox(struct task *task, const struct error *err);
enum task_event offer_judge_failed_restore(struct task *task, const struct error *err);
/* For a task that waits for the scheduler. Returns an event if the task should stop waiting. */
enum task_event offer_judge_wait(struct task *task, enum wait_status status, const char *limit);
