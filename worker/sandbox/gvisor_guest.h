/* What the gVisor backend, and Docker with gVisor as its runtime, give the guest. gVisor's kernel enforces few limits,
 * and Linux kills the whole sandbox at those of its cgroup. So the guest enforces the session's limits from inside
 * (worker/guest/process/gvisor.h), and the cgroup's are wider ones that hold if the guest fails to. */
#pragma once

#include "common/base/settings.h"
#include "worker/sandbox/quota.h"

bool gvisor_is_runtime(const char *name); /* Goes by the name of a container runtime, which may be NULL. */
struct quota gvisor_outer_quota(const struct quota *quota);
/* The guest must start as root with these, and gives up those that it does not keep elsewhere. A new list. */
json_t *gvisor_guest_capabilities(void);
/* A new list of texts, to follow `serve`. `processes` is the session's limit. */
json_t *gvisor_guest_arguments(int64_t processes);
