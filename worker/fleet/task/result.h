/* A result on its way into and out of Redis. A large one is kept in the store, with a pointer to it in Redis, so each
 * of these steps may have to wait for the store. Each returns true if it has nothing to wait for, and otherwise calls
 * done later, unless result_cancel() comes first. */
#pragma once

#include "worker/fleet/task/task.h"

#define RESULT_INLINE_MAX_BYTES (16 * KIB)

typedef void result_fn(void *task);

/* Fills the claim's `packed` and, if the store took a copy, its `pointer`. */
bool result_store(struct task *task, result_fn *done);
/* Fills the claim's `history` from the blobs of a `run` verdict, if the job asks for it. */
bool result_load_history(struct task *task, const struct script_reply *verdict, result_fn *done);
/* Fills the task's `result` from a `result` verdict. */
bool result_take(struct task *task, const struct script_reply *verdict, result_fn *done);
void result_cancel(struct task *task); /* Idempotent. */
