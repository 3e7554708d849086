/* Has a sandbox's kernel use only as many processors as its `cpus` needs. gVisor spins on each one that it counts,
 * which wastes the quota and makes every system call slow on a busy machine. runsc counts those on which it may run as
 * it starts. So it starts on a few, and is then allowed them all again. Any thread. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#include "worker/sandbox/local/cgroup.h"

struct processors {
    cpu_set_t all;
    bool narrowed;
};

/* Narrows the calling thread's processors, which a program that it starts inherits. `cgroups` is the sandbox's
 * cgroup_folders(). Without any, its threads could not be found again, and nothing changes. */
void processors_narrow(struct processors *processors, const struct quota *quota, const char *cgroups);
/* Gives them all back to the calling thread and to every thread of the sandbox. */
void processors_widen(const struct processors *processors, const struct cgroup_parent *parent, const char *cgroups);
