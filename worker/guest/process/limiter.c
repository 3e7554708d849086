#include "worker/guest/process/limiter.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/param.h>
#include <sys/sysinfo.h>

#include "worker/guest/io.h"
#include "worker/guest/process/processes.h"

#define FASTEST_BYTES_PER_MS ((int64_t)4 << 20)
#define CHECK_MIN_MS 4
#define CHECK_MAX_MS 100
#define IDLE_CHECK_MIN_MS 40
#define IDLE_CHECK_MAX_MS 500
#define DEATH_MAX_MS 1000 /* How long a killed process may take to give its memory back. */

static struct {
    int64_t limit_bytes, most_threads;
    int meminfo_fd;
    int64_t checked_ms, wait_ms;
    bool in_job;
    pid_t victim;
    int64_t killed_ms, kills;
} limiter;

struct largest {
    pid_t pid;
    int64_t bytes;
};

void limiter_open(int64_t limit_bytes, int64_t most_threads) {
    limiter.most_threads = most_threads;
    limiter.limit_bytes = limit_bytes;
    limiter.meminfo_fd = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
}

static int64_t check_at_ms(void) {
    int64_t least_ms = limiter.in_job ? CHECK_MIN_MS : IDLE_CHECK_MIN_MS;
    return limiter.checked_ms + MAX(least_ms, MIN(limiter.wait_ms, limiter.in_job ? CHECK_MAX_MS : IDLE_CHECK_MAX_MS));
}

void limiter_watch(struct watches *watches, bool in_job) {
    limiter.in_job = in_job;
    if (limiter.limit_bytes)
        watches_wake_at(watches, check_at_ms());
}

/* In gVisor this figure has the files of a tmpfs too. It leaves out the image's mapped files, which Linux can drop. */
static int64_t used_bytes(void) {
    return io_read_number(limiter.meminfo_fd, "\nAnonPages:") * 1024;
}

static void note_if_largest(void *arg, pid_t pid) {
    struct largest *largest = arg;
    int64_t bytes = process_resident_bytes(pid);
    if (bytes > largest->bytes)
        *largest = (struct largest){pid, bytes};
}

void limiter_enforce(int64_t now_ms) {
    if (!limiter.limit_bytes || now_ms < check_at_ms())
        return;
    limiter.checked_ms = now_ms;
    struct sysinfo system; /* Its count has zombies too. */
    if (limiter.most_threads && sysinfo(&system) == 0 && system.procs > limiter.most_threads)
        processes_kill_newest(limiter.most_threads - 1);
    if (limiter.victim && now_ms < limiter.killed_ms + DEATH_MAX_MS && process_is_alive(limiter.victim))
        return;
    limiter.victim = 0;
    int64_t room_bytes = limiter.limit_bytes - used_bytes();
    limiter.wait_ms = room_bytes / FASTEST_BYTES_PER_MS;
    struct largest largest = {0};
    if (room_bytes < 0)
        processes_each(note_if_largest, &largest);
    if (largest.pid && kill(largest.pid, SIGKILL) == 0) {
        limiter.victim = largest.pid;
        limiter.killed_ms = now_ms;
        limiter.kills++;
    }
}

int64_t limiter_oom_kills(void) {
    return limiter.kills;
}
