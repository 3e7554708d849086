#include "worker/guest/process/oom_killer.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/processes.h"

#define FASTEST_BYTES_PER_MS ((int64_t)4 << 20)
#define CHECK_MIN_MS 4
#define IDLE_CHECK_MIN_MS 40
#define CHECK_MAX_MS 1000
#define DEATH_MAX_MS 1000 /* How long a killed process may take to give its memory back. */

static struct {
    int64_t limit_bytes;
    int meminfo_fd;
    int64_t checked_ms, wait_ms;
    bool in_job;
    pid_t victim;
    int64_t killed_ms, kills;
} killer;

struct largest {
    pid_t pid;
    int64_t bytes;
};

void oom_killer_open(int64_t limit_bytes) {
    killer.limit_bytes = limit_bytes;
    killer.meminfo_fd = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
}

static int64_t check_at_ms(void) {
    return killer.checked_ms + MAX(killer.wait_ms, killer.in_job ? CHECK_MIN_MS : IDLE_CHECK_MIN_MS);
}

void oom_killer_watch(struct watches *watches, bool in_job) {
    killer.in_job = in_job;
    if (killer.limit_bytes)
        watches_wake_at(watches, check_at_ms());
}

/* In gVisor this figure has the files of a tmpfs too. It leaves out the image's mapped files, which Linux can drop. */
static int64_t used_bytes(void) {
    return io_read_number(killer.meminfo_fd, "\nAnonPages:") * 1024;
}

static void note_if_largest(void *arg, pid_t pid) {
    struct largest *largest = arg;
    int64_t bytes = process_resident_bytes(pid);
    if (bytes > largest->bytes)
        *largest = (struct largest){pid, bytes};
}

void oom_killer_enforce(int64_t now_ms) {
    if (!killer.limit_bytes || now_ms < check_at_ms())
        return;
    killer.checked_ms = now_ms;
    if (killer.victim && now_ms < killer.killed_ms + DEATH_MAX_MS && process_is_alive(killer.victim))
        return;
    killer.victim = 0;
    int64_t room_bytes = killer.limit_bytes - used_bytes();
    killer.wait_ms = MIN(room_bytes / FASTEST_BYTES_PER_MS, CHECK_MAX_MS);
    struct largest largest = {0};
    if (room_bytes < 0)
        processes_each(note_if_largest, &largest);
    if (largest.pid && kill(largest.pid, SIGKILL) == 0) {
        killer.victim = largest.pid;
        killer.killed_ms = now_ms;
        killer.kills++;
    }
}

int64_t oom_killer_kills(void) {
    return killer.kills;
}
