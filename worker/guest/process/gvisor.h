/* Under gVisor, the sandbox's kernel is not Linux. It lets code kill PID 1 and open any process's descriptors in /proc,
 * and runsc ignores a container's read-only paths and its limit on processes. This
 * module sets up what is missing, and limiter.h enforces the rest. */
#pragma once

#include "worker/guest/config.h"

/* For --gvisor. As root with CAP_SYS_ADMIN, it limits processes and changes the mounts. It then gives up that
 * capability, and unless the sandbox is writable, root too. */
int gvisor_set_up(const struct config *config, struct error *err);
/* Once the guest has nothing more to say on stderr: shuts out signals, and closes its standard output and error, which
 * are the host's files. It does nothing on Linux. */
void gvisor_shield_guest(void);
