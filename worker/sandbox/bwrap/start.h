/* Starts one Bubblewrap sandbox: it makes the run folder and the cgroup, and then forks a template or runs
 * Bubblewrap. It also finds out what this machine offers for that. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/local/launch.h"
#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

struct templates;

/* Also starts a trial sandbox of the image. ERROR_INVALID says what to mend. */
int bwrap_machine_find(struct local_machine *machine, const char *image, struct error *err);
/* Starts a trial writable sandbox of the image. ERROR_INVALID says why there can be none. */
int bwrap_try_writable(const struct local_machine *machine, const char *image, const char *changes_dir,
                       struct error *err);
/* Takes stderr_fd. Begins Bubblewrap's arguments with all the isolation that a template shares with a sandbox. */
void bwrap_begin(struct launch *launch, const struct local_machine *machine, const struct local_plan *plan,
                 int stderr_fd);
/* Puts the pid of each process that it starts in `children`, also on failure, for the caller to reap. A failure may
 * leave the plan's folder and its changes. `templates` is NULL unless the sandbox may be forked from one. */
int bwrap_start(const struct local_machine *machine, const struct local_plan *plan, struct templates *templates,
                pid_t children[2], struct error *err);
