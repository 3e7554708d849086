/* What every backend that builds its own sandbox needs to know: the fixed user and paths inside it, and a session's
 * limits as plain numbers. Unlike the JSON options, a quota may be passed to another thread. */
#pragma once

#include <sys/param.h>

#include "common/base/value.h"

#define SANDBOX_UID 65534 /* "nobody" in nearly every image. It is the group too. */
#define SANDBOX_GUEST_FOLDER "/.sandfleet"
#define SANDBOX_GUEST_PATH SANDBOX_GUEST_FOLDER "/guest"
#define SANDBOX_RECEIVERS_PATH SANDBOX_GUEST_FOLDER "/doors" /* See docker/receiver.h. */
#define SANDBOX_HOSTS "127.0.0.1 localhost sandbox\n::1 localhost\n"
#define CPU_PERIOD_US 100000                     /* The period that a new cgroup has. */
#define MEMORY_RESERVE_BYTES ((int64_t)24 << 20) /* Enough for the guest and a fresh interpreter. */

struct quota {
    int64_t memory_bytes, disk_bytes, processes;
    int64_t cpu_quota_us; /* In each CPU_PERIOD_US. */
    bool network, has_hosts;
};

static inline struct quota quota_read(const json_t *options) {
    int64_t quota_us = (int64_t)(json_number_value(value_get(options, "cpus")) * CPU_PERIOD_US);
    int64_t memory_bytes = value_get_int(options, "memory_mb", 0) << 20;
    /* Files take memory that killing a process does not free. Cap them below the memory limit, or a full folder would
     * get the guest killed. */
    int64_t room_bytes = MAX(memory_bytes - MEMORY_RESERVE_BYTES, memory_bytes / 2);
    return (struct quota){.memory_bytes = memory_bytes,
                          .disk_bytes = MIN(value_get_int(options, "disk_mb", 0) << 20, room_bytes),
                          .processes = value_get_int(options, "max_processes", 0),
                          .cpu_quota_us = quota_us > 1000 ? quota_us : 1000, /* The least that Linux takes. */
                          .network = value_get_flag(options, "network"),
                          .has_hosts = value_get(options, "hosts")};
}
