/* Runs one command of runsc for a sandbox. Each sandbox has its own state for runsc, in its folder, and so its
 * container always has the same name. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/local/launch.h"
#include "worker/sandbox/local/machine.h"

#define RUNSC_CONTAINER "sandbox"

/* Takes stdin_fd, which is -1 for none. Borrows folder. Begins the arguments with the flags of every command, to be
 * followed by other flags, the command and its own. What runsc says goes to the folder's `log`. */
void runsc_begin(struct launch *launch, const struct local_machine *machine, const char *folder, int stdin_fd);
/* Waits for the command to end, and kills it at the deadline. A failure has the end of the log as its message. */
int runsc_run(struct launch *launch, int64_t timeout_ms, struct error *err);
/* Sets machine->version. */
int runsc_find_version(struct local_machine *machine, struct error *err);
