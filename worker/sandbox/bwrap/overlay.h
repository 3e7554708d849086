/* Makes the namespaces in which Bubblewrap is started for a writable sandbox.
 *
 * The user namespace has a range of ids that no account of the machine uses, so root in the sandbox is nobody outside
 * it. The mount namespace has an overlay at LAUNCH_STAGE. Its lower layer is the image, mounted so that its files seem
 * to belong to that range, and its upper layer is in a folder of changes.h. The mounts end with the last process that
 * has them, so there is never one to clean up. This takes root. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/local/launch.h"
#include "worker/sandbox/local/plan.h"

/* Gives the launch both namespaces, and the lock of the sandbox's changes to pass on. ERROR_INVALID says why this
 * machine or image cannot have them. A failure may leave the folder of changes. */
int overlay_add(struct launch *launch, const struct local_plan *plan, struct error *err);
