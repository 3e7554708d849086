/* Takes snapshots of gVisor sandboxes, and prepares their restoring. A snapshot has runsc's files, and the file
 * `origin`.
 *
 * runsc stores no page of a file that a process has mapped, and on a restore does not check that the file is the same.
 * So `origin` names the image and the guest, and also the runsc, with which a sandbox was started. It is restored only
 * where all are the same. runsc itself refuses a processor that lacks a feature. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

#define SNAPSHOT_FOLDER "snapshot" /* In the run folder of a sandbox that is being restored. */

/* Of the sandbox in the plan's folder. Returns NULL on failure, and the sandbox goes on either way. */
struct snapshot *gvisor_snapshot_take(const struct local_machine *machine, const struct local_plan *plan, int64_t count,
                                      struct error *err);
/* For every new sandbox. Writes its `origin`. With plan->snapshot, fails with ERROR_STALE unless that has the same, and
 * fills SNAPSHOT_FOLDER. */
int gvisor_snapshot_prepare(const struct local_machine *machine, const struct local_plan *plan, struct error *err);
/* The message that gives a restored guest the plan's identity. */
json_t *gvisor_snapshot_renewal(const struct local_plan *plan);
