#include "worker/sandbox/gvisor/processors.h"

#include <stdatomic.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/local/small_file.h"

#define MAX_PASSES 16

void processors_narrow(struct processors *processors, const struct quota *quota, const char *cgroups) {
    static atomic_uint next; /* Sandboxes that start at once take different ones. */
    unsigned wanted = (unsigned)((quota->cpu_quota_us + CPU_PERIOD_US - 1) / CPU_PERIOD_US);
    processors->narrowed = false;
    if (!*cgroups || sched_getaffinity(0, sizeof processors->all, &processors->all) < 0)
        return;
    unsigned count = (unsigned)CPU_COUNT(&processors->all);
    if (wanted >= count)
        return;
    unsigned place = atomic_fetch_add(&next, wanted) % count;
    cpu_set_t few;
    CPU_ZERO(&few);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &processors->all) && place++ % count < wanted)
            CPU_SET(cpu, &few);
    processors->narrowed = sched_setaffinity(0, sizeof few, &few) == 0;
}

/* Returns whether any thread still had only a few processors. */
static bool widen_threads(const cpu_set_t *all, const char *folder, const char *list) {
    scoped_text char *threads = small_file_read(folder, list);
    bool found = false;
    for (char *rest = threads, *line; (line = strsep(&rest, "\n"));) {
        pid_t thread = (pid_t)strtol(line, NULL, 10);
        cpu_set_t now;
        if (thread > 1 && sched_getaffinity(thread, sizeof now, &now) == 0 && !CPU_EQUAL(&now, all))
            found |= sched_setaffinity(thread, sizeof *all, all) == 0;
    }
    return found;
}

/* It takes several passes, since a thread that still has only a few processors may start another meanwhile. */
void processors_widen(const struct processors *processors, const struct cgroup_parent *parent, const char *cgroups) {
    if (!processors->narrowed)
        return;
    sched_setaffinity(0, sizeof processors->all, &processors->all);
    scoped_text char *folder = memory_copy(cgroups, strcspn(cgroups, "\n"));
    const char *list = parent->version == 2 ? "cgroup.threads" : "tasks";
    for (int pass = 0; pass < MAX_PASSES && widen_threads(&processors->all, folder, list);)
        pass++;
}
