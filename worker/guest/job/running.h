/* The steps that run code in a kernel or as a command. They start the process, hand it the code, stop it at the
 * deadline or on a cancel, and decide the job's status from how it ended. */
#pragma once

#include "worker/guest/job/job.h"

/* The kernel of the job's `interpreter` or language, in any state. NULL, with the job's failure, if the session cannot
 * run it. */
struct kernel *running_find_kernel(struct job *job);
/* The files that change from now on are the job's. Otherwise that begins when its code starts. */
void running_watch_files(struct job *job);

step_fn running_await_kernel; /* Claims that kernel, and starts it if need be. */
step_fn running_cell;         /* Hands the job to that kernel. */
step_fn running_command;
