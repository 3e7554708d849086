#include "worker/guest/files/disk.h"

#include <fcntl.h>
#include <sys/param.h>
#include <sys/statfs.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/usage.h"
#include "worker/guest/process/processes.h"
#include "worker/guest/process/user.h"

#define CEILING_FACTOR 2
#define SLACK_BYTES ((int64_t)1 << 20) /* What a sandbox that is over its limit may add, so that a shell can start. */
#define FASTEST_BYTES_PER_MS ((int64_t)2 << 20)
#define SAMPLE_MIN_MS 5
#define IDLE_SAMPLE_MIN_MS 25
#define SAMPLE_MAX_MS 250
#define URGENT_SLICE_US 2000
#define ROUTINE_SLICE_US 100 /* Short, since each turn of the loop waits for one slice of a routine measurement. */
#define ROUTINE_MIN_MS 1000
#define ROUTINE_COST_DIVISOR 50 /* Measuring without cause may take this part of a processor, */
#define JOB_COST_DIVISOR 10     /* and this part of a job's time at its end. */
#define MAX_FILE_SYSTEMS 16
#define MAX_NAMED 5

struct file_system {
    int fd;
    int64_t blocks, used_bytes;
};

static struct {
    int64_t limit_bytes;
    int64_t allowed_bytes; /* The limit, or after an overrun a little over what was there. */
    const char *overlooked;

    struct file_system file_systems[MAX_FILE_SYSTEMS];
    size_t file_system_count;
    int64_t sample_at_ms;
    int64_t moved_bytes;  /* How far the free space has moved, up or down, since the last finished measurement began. */
    int64_t unseen_bytes; /* How far the free space has fallen since the last complete measurement. */

    struct usage *usage; /* The measurement that is under way, or NULL. */
    int64_t began_ns, spent_us, moved_before_bytes;
    int64_t bytes, cost_us, ended_ms; /* Of the last measurement. */
    int64_t whole_bytes;              /* Of the last measurement that could search every folder. */
    int64_t allowed_since_ns;         /* The start of the last measurement that found no overrun. */
    uint64_t activity; /* A hash of the processes' ids and CPU times, for has_been_idle(). 0 forces a measurement. */

    bool in_job, job_overran;
    int64_t job_began_us;
    bool killed, killed_unreported;
    struct buffer cut_names; /* Of the first MAX_NAMED. */
    int64_t cut_count;
} disk;

static int64_t used_bytes(const struct statfs *info) {
    return (int64_t)(info->f_blocks - info->f_bfree) * info->f_bsize;
}

/* An overlay and its volumes are usually on one disk, which must count once. File systems of equal size are taken to be
 * the same disk. */
static void add_file_system(const char *path) {
    struct statfs info;
    scoped_fd int fd = open(path, O_PATH | O_CLOEXEC);
    if (fd < 0 || fstatfs(fd, &info) < 0 || disk.file_system_count == MAX_FILE_SYSTEMS)
        return;
    for (size_t i = 0; i < disk.file_system_count; i++)
        if (disk.file_systems[i].blocks == (int64_t)info.f_blocks)
            return;
    disk.file_systems[disk.file_system_count++] =
        (struct file_system){take_fd(&fd), (int64_t)info.f_blocks, used_bytes(&info)};
}

void disk_open(int64_t limit_bytes) {
    disk.limit_bytes = disk.allowed_bytes = limit_bytes;
    disk.allowed_since_ns = file_clock_ns();
    disk.ended_ms = clock_steady_ms();
    for (size_t i = 0; image_mount(i); i++)
        add_file_system(image_mount(i));
}

static int64_t room_bytes(void) {
    return disk.allowed_bytes - disk.bytes - disk.moved_bytes;
}

/* The next sample comes before the fastest writer could have filled the room. */
static void plan_sample(int64_t now_ms, int64_t least_ms) {
    disk.sample_at_ms = now_ms + MAX(least_ms, MIN(room_bytes() / FASTEST_BYTES_PER_MS, SAMPLE_MAX_MS));
}

static void sample(int64_t now_ms) {
    for (struct file_system *each = disk.file_systems; each < disk.file_systems + disk.file_system_count; each++) {
        struct statfs info;
        if (fstatfs(each->fd, &info) < 0)
            continue;
        int64_t growth_bytes = used_bytes(&info) - each->used_bytes;
        each->used_bytes += growth_bytes;
        disk.moved_bytes += llabs(growth_bytes);
        disk.unseen_bytes += growth_bytes;
    }
    plan_sample(now_ms, SAMPLE_MIN_MS);
}

/* Goes on with the measurement, or begins one. True once it has ended. */
static bool measure_until(int64_t until_us) {
    uid_t user = user_set_file_uid(0);
    int64_t cpu_before_us = process_cpu_us(getpid());
    if (!disk.usage) {
        sample(clock_steady_ms());
        disk.moved_before_bytes = disk.moved_bytes;
        disk.spent_us = 0;
        disk.began_ns = file_clock_ns();
        disk.usage = usage_open(disk.overlooked, NULL, NULL);
    }
    struct usage_total total;
    bool ended = usage_advance(disk.usage, until_us, &total);
    disk.spent_us += process_cpu_us(getpid()) - cpu_before_us;
    user_set_file_uid(user);
    if (!ended)
        return false;
    usage_close(disk.usage);
    disk.usage = NULL;
    disk.moved_bytes -= disk.moved_before_bytes;
    disk.cost_us = disk.spent_us;
    disk.ended_ms = clock_steady_ms();
    if (!total.is_partial) {
        disk.whole_bytes = total.bytes;
        disk.unseen_bytes = 0;
    }
    /* After a partial walk, also count the fall in free space, so that files cannot hide where the walk does not
     * reach. */
    disk.bytes = MAX(total.bytes, disk.whole_bytes + disk.unseen_bytes);
    return true;
}

static void stop_measuring(void) {
    if (!disk.usage)
        return;
    disk.activity = 0; /* The abandoned measurement is still needed, so the sandbox must not count as idle. */
    usage_close(disk.usage);
    disk.usage = NULL;
}

static void measure_now(void) {
    stop_measuring();
    measure_until(INT64_MAX);
}

struct cutting {
    int64_t excess_bytes, least_bytes;
};

static bool cut_if_recent(void *arg, int parent_fd, const char *name, const char *path, const struct stat *info) {
    struct cutting *cutting = arg;
    int64_t bytes = info->st_blocks * 512, kept_bytes = MAX(0, bytes - cutting->excess_bytes);
    if (cutting->excess_bytes <= 0 || bytes < cutting->least_bytes ||
        file_time_ns(info->st_ctim) < disk.allowed_since_ns)
        return true;
    scoped_fd int fd = openat(parent_fd, name, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0 || ftruncate(fd, MIN(kept_bytes, info->st_size)) < 0)
        return true;
    cutting->excess_bytes -= bytes - kept_bytes;
    if (disk.cut_count++ < MAX_NAMED)
        buffer_printf(&disk.cut_names, "%s%.200s", disk.cut_names.len ? ", " : "", path);
    return true;
}

/* Shortens the files that have changed since the sandbox was last within bounds, as a full disk would have. One that
 * can explain all of the excess goes first, then large ones, and then any. */
static void cut_files(void) {
    struct cutting cutting = {.excess_bytes = disk.bytes - disk.allowed_bytes};
    const int64_t least_bytes[] = {cutting.excess_bytes, (int64_t)MIB, 1};
    uid_t user = user_set_file_uid(0);
    for (size_t round = 0; round < COUNT_OF(least_bytes) && cutting.excess_bytes > 0; round++) {
        cutting.least_bytes = least_bytes[round];
        struct usage *usage = usage_open(disk.overlooked, cut_if_recent, &cutting);
        usage_advance(usage, INT64_MAX, &(struct usage_total){0});
        usage_close(usage);
    }
    user_set_file_uid(user);
}

static bool is_past_ceiling(void) {
    return disk.bytes > CEILING_FACTOR * disk.limit_bytes;
}

static int64_t bytes_to_allow(void) {
    return disk.bytes <= disk.limit_bytes ? disk.limit_bytes : disk.bytes + SLACK_BYTES;
}

/* Acts on the measurement that has just ended. */
static void judge(void) {
    if (disk.bytes <= disk.allowed_bytes) {
        disk.allowed_bytes = MIN(disk.allowed_bytes, bytes_to_allow());
        disk.allowed_since_ns = disk.began_ns;
        return;
    }
    disk.job_overran |= disk.in_job;
    if (!disk.in_job || is_past_ceiling()) {
        processes_kill_all();
        disk.killed = disk.killed_unreported = true;
        measure_now(); /* Their unlinked files are gone. */
    }
    if (is_past_ceiling()) {
        cut_files();
        measure_now();
    }
    disk.allowed_bytes = bytes_to_allow();
}

static void add_activity(void *sum, pid_t pid) {
    *(uint64_t *)sum = *(uint64_t *)sum * 31 + (uint64_t)pid + (uint64_t)process_cpu_us(pid);
}

/* Spares an idle sandbox the measurements that its neighbours would cause. */
static bool has_been_idle(void) {
    uint64_t before = disk.activity;
    disk.activity = 1;
    processes_each(add_activity, &disk.activity);
    return disk.activity == before;
}

/* When the next measurement is due. Near the limit, the guest pauses for as long as the last measurement took, so that
 * the sandbox still gets half a processor. */
static int64_t measure_at_ms(void) {
    int64_t cost_ms = disk.cost_us / 1000;
    return disk.ended_ms + (room_bytes() < 0 ? cost_ms : MAX(ROUTINE_MIN_MS, cost_ms * ROUTINE_COST_DIVISOR));
}

void disk_watch(struct watches *watches) {
    if (disk.limit_bytes)
        watches_wake_at(watches, disk.usage || disk.killed ? 0 : disk.sample_at_ms);
}

bool disk_enforce(int64_t now_ms) {
    if (!disk.limit_bytes)
        return false;
    bool due = false;
    if (now_ms >= disk.sample_at_ms) {
        sample(now_ms);
        due = !disk.usage && now_ms >= measure_at_ms();
    }
    if (due && has_been_idle()) {
        due = false;
        disk.moved_bytes = 0;
        disk.ended_ms = now_ms;
        plan_sample(now_ms, IDLE_SAMPLE_MIN_MS);
    }
    if ((due || disk.usage) &&
        measure_until(clock_steady_us() + (room_bytes() < 0 ? URGENT_SLICE_US : ROUTINE_SLICE_US)))
        judge();
    bool killed = disk.killed;
    disk.killed = false;
    return killed;
}

static int fail(struct failure *failure, const char *what) {
    return failure_set(failure, "error", "DiskFull", "%s sandbox.disk_mb (%lld), and the sandbox now holds %lld MB",
                       what, (long long)(disk.limit_bytes >> 20), (long long)(disk.bytes >> 20));
}

int disk_begin_job(struct failure *failure) {
    if (!disk.limit_bytes)
        return 0;
    if (is_past_ceiling()) {
        measure_now();
        judge();
    }
    if (is_past_ceiling())
        return fail(failure, "use delete_file or reset: no code runs while files take over twice");
    disk.in_job = true;
    disk.job_overran = false;
    disk.job_began_us = clock_steady_us();
    disk.activity = 0;
    sample(disk.job_began_us / 1000);
    return 0;
}

bool disk_stops_job(void) {
    return disk.in_job && disk.job_overran;
}

int disk_end_job(struct failure *failure) {
    if (!disk.in_job)
        return 0;
    int64_t now_us = clock_steady_us();
    sample(now_us / 1000);
    bool is_affordable = now_us - disk.job_began_us >= JOB_COST_DIVISOR * disk.cost_us;
    if (room_bytes() < 0 || disk.job_overran || is_affordable) {
        measure_now();
        judge();
    }
    disk.in_job = false;
    disk.activity = 0;
    return disk.job_overran ? fail(failure, "the files passed") : 0;
}

void disk_report(struct buffer *out) {
    if (!disk.killed_unreported)
        return;
    buffer_printf(out, "The files passed sandbox.disk_mb. Every process was killed");
    if (disk.cut_count)
        buffer_printf(out, ", and these were cut short: %s", disk.cut_names.data);
    if (disk.cut_count > MAX_NAMED)
        buffer_printf(out, " and %lld more", (long long)(disk.cut_count - MAX_NAMED));
    buffer_printf(out, ".\n");
    buffer_free(&disk.cut_names);
    disk.cut_count = 0;
    disk.killed_unreported = false;
}

bool disk_take(size_t bytes) {
    if (!disk.limit_bytes)
        return true;
    sample(clock_steady_ms());
    if (room_bytes() < (int64_t)bytes) {
        measure_now();
        judge();
    }
    if (disk.allowed_bytes - disk.bytes < (int64_t)bytes)
        return false;
    disk.moved_bytes += (int64_t)bytes; /* Count the write now: another sandbox could free as much space and hide it. */
    disk.activity = 0;
    return true;
}

void disk_overlook(const char *folder) {
    stop_measuring();
    disk.overlooked = folder;
}

void disk_accept(void) {
    if (!disk.limit_bytes)
        return;
    measure_now();
    disk.allowed_bytes = bytes_to_allow();
    disk.allowed_since_ns = disk.began_ns;
}
