/* Starts one gVisor sandbox: it makes the run folder, the cgroup and the bundle, and runs runsc. It also finds out what
 * this machine offers for that. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

/* Finds runsc, and puts the guest in the run directory. ERROR_INVALID says what to mend. */
int gvisor_machine_find(struct local_machine *machine, const char *run_dir, struct error *err);
/* Starts a trial sandbox in the plan's run directory, of its image, and writable if the plan is. */
int gvisor_try(const struct local_machine *machine, struct local_plan plan, struct error *err);
/* From plan->snapshot, if there is one. A failure may leave the plan's folder. */
int gvisor_start(const struct local_machine *machine, const struct local_plan *plan, struct error *err);
