/* What this machine offers to a backend that starts sandboxes on it. Each call blocks; any thread. */
#pragma once

#include "common/base/buffer.h"
#include "worker/sandbox/findings.h"
#include "worker/sandbox/local/cgroup.h"
#include "worker/sandbox/machine_limits.h"

#define SYSTEM_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/* All zeroes before local_machine_find(), and only read once the backend has filled it in. */
struct local_machine {
    char *program;
    struct cgroup_parent cgroups;
    struct machine_limit tightest; /* Its name is NULL unless the backend has found it. */
    struct buffer filter;          /* Bubblewrap's seccomp filter. */
    char *version, *guest;         /* gVisor's: that of runsc, and the path of the guest's program. */
};

/* Finds the program, on PATH or in the system's folders, and the cgroups. False if there is no such program. */
bool local_machine_find(struct local_machine *machine, const char *program);
void local_machine_free(struct local_machine *machine);
bool local_machine_limits_memory(const struct local_machine *machine); /* And processes, with cgroups. */
/* Adds the doctor's finding of that name. `otherwise` says how memory is limited without cgroups. */
void local_machine_check_cgroups(const struct local_machine *machine, const struct findings *findings,
                                 const char *check, const char *otherwise);
