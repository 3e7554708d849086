/* What is particular to a job that runs beside its session's current one. It goes through the same states as any other,
 * but is offered to and finished by redis/scripts/concurrent.lua, takes no slot, and reaches the guest on an observer's
 * link. A session's concurrent jobs have a queue of their own, which each leaves as soon as it has had its effect. */
#pragma once

#include "worker/fleet/task/task.h"

void concurrent_add_args(struct task *task, json_t *args); /* To an offer. */
void concurrent_shorten_wait(struct task *task);           /* By the time that it has waited already. */
/* For a claim whose link has broken, or whose run has failed. It never gives up a sandbox that may still exist. */
enum task_event concurrent_judge_failure(struct task *task, const struct error *why, bool started);
