/* The one function that changes a task's state. It looks the event up in moves.c, makes the move and performs its
 * action, and goes on for as long as an action returns another event. Every callback that a task waits for is here too,
 * and does no more than name an event. */
#pragma once

#include "worker/fleet/task/task.h"

/* Connects a task that has just been opened to the scheduler and the pool. */
void task_connect(struct task *task);
/* Aborts if the event is illegal in the task's state. The task may be gone when it returns. The caller must see that
 * scheduler_run() follows. */
void task_advance(struct task *task, enum task_event event);
