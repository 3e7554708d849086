#include "worker/sandbox/gvisor_guest.h"

#include <string.h>

#include "worker/sandbox/writable.h"

/* gVisor's own kernel and file server, and what code can take between two of the guest's measurements. */
#define OVERHEAD_BYTES ((int64_t)192 << 20)
#define OVERHEAD_DIVISOR 4
/* A thread inside takes up to three outside: one that runs its code, one that waits for its system call, and the first
 * thread of its address space. gVisor has a few more for each processor. */
#define THREADS_FOR_EACH 4
#define OVERHEAD_THREADS 512
#define OWN_PROCESSES 2 /* The guest, and Docker's relay. */

bool gvisor_is_runtime(const char *name) {
    return name && (strstr(name, "runsc") || strstr(name, "gvisor"));
}

struct quota gvisor_outer_quota(const struct quota *quota) {
    struct quota outer = *quota;
    outer.memory_bytes += OVERHEAD_BYTES + quota->memory_bytes / OVERHEAD_DIVISOR;
    outer.processes = quota->processes * THREADS_FOR_EACH + OVERHEAD_THREADS;
    return outer;
}

json_t *gvisor_guest_capabilities(void) {
    json_t *names = value_pack("[s]", "CAP_SYS_ADMIN");
    for (const char *const *name = writable_capabilities; *name; name++)
        json_array_append_new(names, json_string(*name));
    return names;
}

json_t *gvisor_guest_arguments(int64_t processes) {
    return value_pack("[sso]", "--gvisor", "--max-processes",
                      json_sprintf("%lld", (long long)processes + OWN_PROCESSES));
}
