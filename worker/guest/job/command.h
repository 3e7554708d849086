/* What `command` and `spawn` share: checking a job's `argv`, `run_as` and `cwd`, and explaining why its program did not
 * start. */
#pragma once

#include "worker/guest/job/job.h"

step_fn command_check;
/* The spawn borrows from the job, and from *cwd, which the caller frees. Call it once the job's files are there, since
 * they may make the folder. */
int command_describe(struct job *job, struct spawn *spawn, char **cwd);
enum progress command_fail(struct job *job, const struct error *err); /* err is from spawn_start(). */
int command_find_cwd(struct job *job, char **cwd); /* Sets its absolute path, to be freed, if the job has one. */
