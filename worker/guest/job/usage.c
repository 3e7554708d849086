#include "worker/guest/job/usage.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/param.h>
#include <sys/sysinfo.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/io.h"

#define BRIEF_US 2000 /* A job this short has not moved the figures that /proc is slow to give. */
#define SAMPLE_MIN_MS 10
#define SAMPLE_MAX_MS 2000
#define SAMPLE_COST_DIVISOR 50 /* Sampling takes at most this part of a processor. */
#define NEAR_LIMIT_COST_DIVISOR 5
#define LONGEST_LIMIT_S 1e9

static bool is_alive(const struct kernel *kernel) {
    return kernel->pid && !kernel->exited;
}

static int64_t kernel_cpu_us(const struct kernel *kernel) {
    if (kernel->exited)
        return kernel->final_cpu_us;
    return kernel->pid ? process_cpu_us(kernel->pid) + kernel->children_cpu_us : 0;
}

static int64_t kernel_resident_bytes(struct kernel *kernel) {
    char text[128], *resident;
    if (kernel->statm_fd < 0)
        kernel->statm_fd = process_open(kernel->pid, "statm", O_RDONLY);
    (void)strtoll(io_read_text(kernel->statm_fd, text, sizeof text), &resident, 10);
    return strtoll(resident, NULL, 10) * getpagesize();
}

/* Resets the peak memory that Linux records for the kernel process. Where Linux does not allow that, remembers the old
 * peak, so that only a higher peak is attributed to a later job. */
static void restart_peak(struct kernel *kernel) {
    scoped_fd int fd = process_open(kernel->pid, "clear_refs", O_WRONLY);
    kernel->old_peak_bytes = io_write_all(fd, "5", 1) == 0 ? 0 : process_peak_bytes(kernel->pid);
}

void usage_begin(struct usage *usage, struct kernel *kernel, int load_fd, double cpu_limit_s) {
    if (is_alive(kernel) && kernel->worked_unmeasured) {
        restart_peak(kernel);
        kernel->resident_bytes = kernel_resident_bytes(kernel);
        kernel->children_cpu_us = process_children_cpu_us(kernel->pid);
    }
    *usage = (struct usage){.kernel = kernel,
                            .load_fd = load_fd,
                            .mark = processes_mark(load_fd),
                            .kernel_began_cpu_us = kernel_cpu_us(kernel),
                            .began_us = clock_steady_us(),
                            .cpu_limit_us = cpu_limit_s > 0 ? (int64_t)(MIN(cpu_limit_s, LONGEST_LIMIT_S) * 1e6) : 0};
    usage->sample_at_ms = usage->began_us / 1000 + SAMPLE_MIN_MS;
}

/* Returns how many processes the job has, other than its kernel. The kernel is read first, so that a child which it
 * reaps meanwhile is not counted twice. */
static int64_t measure(struct usage *usage, bool brief) {
    struct kernel *kernel = usage->kernel;
    struct process_usage others = {0};
    pid_t last_pid = brief ? 0 : processes_mark(usage->load_fd).last_pid;
    bool may_have_others = !brief && (!last_pid || last_pid != usage->mark.last_pid);
    if (is_alive(kernel) && !brief)
        kernel->children_cpu_us = process_children_cpu_us(kernel->pid);
    int64_t cpu_us = kernel_cpu_us(kernel) - usage->kernel_began_cpu_us + usage->reaped_cpu_us;
    if (may_have_others && !(kernel->exited && last_pid == kernel->child))
        others = processes_measure_since(usage->mark, is_alive(kernel) ? kernel->pid : 0);
    usage->cpu_us = MAX(usage->cpu_us, cpu_us + others.cpu_us);
    usage->peak_bytes = MAX(usage->peak_bytes, MAX(others.bytes, others.largest_peak_bytes));
    return others.count;
}

void usage_sample(struct usage *usage, int64_t now_ms) {
    if (now_ms < usage->sample_at_ms)
        return;
    int64_t before_us = process_cpu_us(getpid()), elapsed_ms = now_ms - usage->began_us / 1000;
    int64_t wait_ms = measure(usage, false) ? elapsed_ms / 32 : elapsed_ms / 8;
    if (is_alive(usage->kernel) && usage->kernel->old_peak_bytes) {
        int64_t resident_bytes = kernel_resident_bytes(usage->kernel);
        usage->peak_bytes = MAX(usage->peak_bytes, resident_bytes);
    }
    int64_t cost_us = process_cpu_us(getpid()) - before_us;
    wait_ms = MAX(MIN(wait_ms, SAMPLE_MAX_MS), cost_us * SAMPLE_COST_DIVISOR / 1000);
    if (usage->cpu_limit_us > usage->cpu_us) {
        int64_t soonest_limit_ms = (usage->cpu_limit_us - usage->cpu_us) / 1000 / get_nprocs();
        wait_ms = MIN(wait_ms, MAX(soonest_limit_ms, cost_us * NEAR_LIMIT_COST_DIVISOR / 1000));
    }
    usage->sample_at_ms = clock_steady_ms() + MAX(wait_ms, SAMPLE_MIN_MS);
}

bool usage_is_over_limit(const struct usage *usage) {
    return usage->cpu_limit_us && usage->cpu_us > usage->cpu_limit_us;
}

bool usage_owns_orphan(const struct usage *usage, pid_t child) {
    return usage->kernel && child != usage->kernel->child && process_is_since(usage->mark, child);
}

void usage_add_orphan(struct usage *usage, const struct rusage *used) {
    usage->reaped_cpu_us += process_used_cpu_us(used);
    usage->peak_bytes = MAX(usage->peak_bytes, used->ru_maxrss * 1024);
}

/* A brief job that leaves the kernel's size as it was costs one read. */
static int64_t kernel_peak_bytes(struct kernel *kernel, bool brief) {
    if (!is_alive(kernel))
        return kernel->final_peak_bytes;
    int64_t bytes = kernel_resident_bytes(kernel);
    bool resized = imaxabs(bytes - kernel->resident_bytes) > (int64_t)MIB;
    if (!brief || resized) {
        int64_t peak_bytes = process_peak_bytes(kernel->pid);
        kernel->resident_bytes = bytes;
        bytes = peak_bytes > kernel->old_peak_bytes ? MAX(peak_bytes, bytes) : bytes;
        restart_peak(kernel);
    }
    kernel->worked_unmeasured = false;
    return bytes;
}

void usage_end(struct usage *usage, int64_t elapsed_us) {
    bool brief = elapsed_us <= BRIEF_US;
    measure(usage, brief);
    int64_t peak_bytes = kernel_peak_bytes(usage->kernel, brief);
    usage->peak_bytes = MAX(usage->peak_bytes, peak_bytes);
    usage->kernel = NULL;
}
