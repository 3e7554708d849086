/* The steps of the ops on spawned programs: `spawn`, `watch`, `process` and `list_processes`. They check a job's
 * fields, act on the set in programs/programs.h, and write the result. docs/using/processes.md describes the ops. */
#pragma once

#include "worker/guest/job/job.h"

step_fn program_ops_check_spawn, program_ops_spawn, program_ops_watch;
step_fn program_ops_find; /* Waits for the program's `spawn`, if need be. */
step_fn program_ops_act;  /* Writes, resizes and signals: all of them, or none. */
step_fn program_ops_read; /* Waits for output or for the program's end. */
step_fn program_ops_list;
