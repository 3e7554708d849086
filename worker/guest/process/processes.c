#include "worker/guest/process/processes.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <time.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/platform.h"
#include "worker/guest/process/starvation.h"

#define TICK_US 10000 /* /proc counts in hundredths of a second. */
#define KILL_PASSES 16
#define KILL_ALL_MS 2000
#define MEASURE_MAX_US 30000 /* Of processor time. After it, the memory of the remaining processes is left out. */
/* Linux has not enforced RLIMIT_LOCKS since 2.4.25. It passes through fork, exec, setsid and setuid, and anyone can
 * read it in /proc, so this hard limit labels the processes of spawned programs. */
#define APART_LOCKS_LIMIT 2147483629
#define APART_RSS_LIMIT 9223372036854775783 /* gVisor refuses to set that limit, and nothing enforces this one. */

struct apart_label {
    unsigned resource;
    rlim_t limit;
    const char *name; /* In /proc/PID/limits. */
};

struct process {
    pid_t pid, parent, group;
    int64_t started_tick, own_ticks, children_ticks;
    int64_t threads;
    int64_t running_threads; /* At most. /proc gives only the state of the first. */
    bool ended;
};

struct table {
    struct process *items; /* By pid, as /proc lists them. */
    size_t count;
};

int process_open(pid_t pid, const char *name, int flags) {
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, flags | O_CLOEXEC);
}

static bool read_process(pid_t pid, struct process *process) {
    enum { PARENT = 4, GROUP, USER = 14, SYSTEM, CHILDREN_USER, CHILDREN_SYSTEM, THREADS = 20, STARTED = 22 };
    char text[1024];
    scoped_fd int fd = process_open(pid, "stat", O_RDONLY);
    char *at = strrchr(io_read_text(fd, text, sizeof text), ')'); /* The name before it may hold anything. */
    if (!at || strlen(at) < 4)
        return false;
    bool zombie = at[2] == 'Z', running = at[2] == 'R';
    at += 3;
    int64_t fields[STARTED + 1];
    for (size_t i = PARENT; i <= STARTED; i++)
        fields[i] = strtoll(at, &at, 10);
    *process = (struct process){.pid = pid,
                                .parent = (pid_t)fields[PARENT],
                                .group = (pid_t)fields[GROUP],
                                .threads = fields[THREADS],
                                .running_threads = running || fields[THREADS] > 1 ? fields[THREADS] : 0,
                                .started_tick = fields[STARTED],
                                .own_ticks = fields[USER] + fields[SYSTEM],
                                .children_ticks = fields[CHILDREN_USER] + fields[CHILDREN_SYSTEM],
                                .ended = zombie && fields[THREADS] <= 1};
    return true;
}

static int by_pid(const void *a, const void *b) {
    return ((const struct process *)a)->pid - ((const struct process *)b)->pid;
}

static struct table read_table(void) {
    struct buffer items = {0};
    buffer_reserve(&items, sizeof(struct process));
    DIR *folder = opendir("/proc");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        struct process process;
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && read_process(pid, &process))
            buffer_append(&items, &process, sizeof process);
    }
    if (folder)
        closedir(folder);
    struct table table = {.items = (void *)items.data, .count = items.len / sizeof(struct process)};
    qsort(table.items, table.count, sizeof *table.items, by_pid);
    return table;
}

static const struct process *find(const struct table *table, pid_t pid) {
    return bsearch(&(struct process){.pid = pid}, table->items, table->count, sizeof *table->items, by_pid);
}

struct process_mark processes_mark(int load_fd) {
    struct timespec now;
    char text[128];
    clock_gettime(CLOCK_BOOTTIME, &now);
    const char *last = strrchr(io_read_text(load_fd, text, sizeof text), ' ');
    return (struct process_mark){.tick = (now.tv_sec * 1000000 + now.tv_nsec / 1000) / TICK_US,
                                 .last_pid = last ? (pid_t)strtol(last, NULL, 10) : 0};
}

static bool is_after(const struct process *process, struct process_mark mark) {
    return process->started_tick > mark.tick || (process->started_tick == mark.tick && process->pid > mark.last_pid);
}

static struct apart_label apart_label(void) {
    return platform_is_gvisor() ? (struct apart_label){RLIMIT_RSS, APART_RSS_LIMIT, "Max resident set"}
                                : (struct apart_label){RLIMIT_LOCKS, APART_LOCKS_LIMIT, "Max file locks"};
}

int processes_set_apart(void) {
    struct apart_label label = apart_label();
    struct rlimit limit;
    if (getrlimit(label.resource, &limit) < 0)
        return -1;
    /* The limit cannot be raised, so only ancestry identifies the program's processes. */
    if (limit.rlim_max < label.limit)
        return 0;
    return setrlimit(label.resource, &(struct rlimit){label.limit, label.limit});
}

static bool is_set_apart(pid_t pid) {
    struct apart_label label = apart_label();
    char text[2048];
    scoped_fd int fd = process_open(pid, "limits", O_RDONLY);
    const char *at = strstr(io_read_text(fd, text, sizeof text), label.name);
    if (!at)
        return false;
    at += strlen(label.name);
    at += strspn(at, " ");
    return strtoull(at + strcspn(at, " "), NULL, 10) == label.limit; /* The hard limit follows the soft one. */
}

bool process_is_alive(pid_t pid) {
    struct process process;
    return read_process(pid, &process) && !process.ended;
}

bool process_is_since(struct process_mark mark, pid_t child) {
    struct process process;
    return read_process(child, &process) && is_after(&process, mark) && !is_set_apart(child);
}

/* The guest's descendants that began after the mark, and not below an older process. Zombies are among them. */
static struct table read_since(struct process_mark mark, pid_t kernel) {
    struct table table = read_table();
    struct table found = {.items = memory_zeroed((table.count + 1) * sizeof *found.items)};
    const struct process *own = find(&table, kernel);
    pid_t guest = getpid(), adopter = own ? own->parent : guest; /* They differ inside bwrap, which has an init. */
    for (size_t i = 0; i < table.count; i++) {
        const struct process *process = &table.items[i], *link = process;
        if (process->pid == guest || process->pid == kernel || process->pid == adopter)
            continue;
        for (size_t steps = 0; link && steps < table.count && is_after(link, mark); steps++) {
            if (link->parent == guest || link->parent == adopter || (kernel && link->parent == kernel)) {
                found.items[found.count++] = *process;
                break;
            }
            link = find(&table, link->parent);
        }
    }
    free(table.items);
    return found;
}

static int64_t proportional_bytes(pid_t pid) {
    scoped_fd int fd = process_open(pid, "smaps_rollup", O_RDONLY);
    return io_read_number(fd, "\nPss:") * 1024;
}

/* Sums the processes' CPU time, and removes the processes of spawned programs from the table without counting them. */
static int64_t add_up_cpu_us(struct table *table) {
    int64_t cpu_us = 0;
    size_t kept = 0;
    for (size_t i = 0; i < table->count; i++) {
        starvation_check();
        if (is_set_apart(table->items[i].pid))
            continue;
        cpu_us += (table->items[i].own_ticks + table->items[i].children_ticks) * TICK_US;
        table->items[kept++] = table->items[i];
    }
    table->count = kept;
    return cpu_us;
}

struct process_usage processes_measure_since(struct process_mark mark, pid_t kernel) {
    struct table table = read_since(mark, kernel);
    struct process_usage usage = {.cpu_us = add_up_cpu_us(&table)};
    usage.count = (int64_t)table.count;
    bool several =
        /* Summing memory walks page tables, and for a single process its peak is the better figure. */
        table.count + (kernel != 0) > 1;
    int64_t until_cpu_us = process_cpu_us(getpid()) + MEASURE_MAX_US;
    for (size_t i = 0; i < table.count && process_cpu_us(getpid()) < until_cpu_us; i++) {
        starvation_check();
        int64_t peak_bytes = process_peak_bytes(table.items[i].pid);
        usage.largest_peak_bytes = MAX(usage.largest_peak_bytes, peak_bytes);
        usage.bytes += several ? proportional_bytes(table.items[i].pid) : 0;
    }
    usage.bytes += several && kernel ? proportional_bytes(kernel) : 0;
    free(table.items);
    return usage;
}

/* One pass. Returns how many it found alive. */
static size_t kill_after(struct process_mark mark, pid_t kernel, bool programs_too) {
    struct table table = read_since(mark, kernel);
    size_t killed = 0;
    for (const struct process *process = table.items; process < table.items + table.count; process++)
        if (!process->ended && (programs_too || !is_set_apart(process->pid)))
            killed += kill(process->pid, SIGKILL) == 0;
    free(table.items);
    return killed;
}

void processes_kill_since(struct process_mark mark, pid_t kernel) {
    for (int pass = 0; pass < KILL_PASSES && kill_after(mark, kernel, false); pass++)
        usleep(500);
}

void processes_kill_all(void) {
    int64_t deadline_ms = clock_steady_ms() + KILL_ALL_MS;
    while (kill_after((struct process_mark){.tick = -1}, 0, true) && clock_steady_ms() < deadline_ms)
        usleep(500);
}

static bool descends_from_guest(const struct table *table, const struct process *process) {
    pid_t guest = getpid();
    for (size_t steps = 0; process && steps < table->count; steps++, process = find(table, process->parent))
        if (process->parent == guest)
            return true;
    return false;
}

void processes_each(void (*visit)(void *arg, pid_t pid), void *arg) {
    struct table table = read_table();
    for (const struct process *process = table.items; process < table.items + table.count; process++)
        if (!process->ended && descends_from_guest(&table, process))
            visit(arg, process->pid);
    free(table.items);
}

static int by_start(const void *one, const void *other) {
    const struct process *a = one, *b = other;
    return a->started_tick != b->started_tick ? (a->started_tick > b->started_tick ? 1 : -1) : by_pid(one, other);
}

void processes_kill_newest(int64_t most_threads) {
    struct table table = read_since((struct process_mark){.tick = -1}, 0);
    qsort(table.items, table.count, sizeof *table.items, by_start);
    int64_t threads = 0;
    for (const struct process *process = table.items; process < table.items + table.count; process++) {
        if (!process->ended && threads + process->threads > most_threads)
            kill(process->pid, SIGKILL);
        else if (!process->ended)
            threads += process->threads;
    }
    free(table.items);
}

/* By process group, which reaches every thread. Each kernel has a session of its own, so none is the guest's. */
void processes_lower_priority(int64_t least_threads) {
    struct table table = read_table();
    int64_t threads = 0;
    for (struct process *process = table.items; process < table.items + table.count; process++) {
        if (process->group <= 0 || process->group == getpgrp() || !descends_from_guest(&table, process))
            process->running_threads = 0;
        threads += process->running_threads;
    }
    for (size_t i = 0; threads >= least_threads && i < table.count; i++)
        if (table.items[i].running_threads)
            setpriority(PRIO_PGRP, (id_t)table.items[i].group, PRIO_MAX);
    free(table.items);
}

pid_t process_first_child(pid_t parent) {
    struct table table = read_table();
    const struct process *first = NULL;
    for (size_t i = 0; parent && i < table.count; i++)
        if (table.items[i].parent == parent && (!first || table.items[i].started_tick < first->started_tick))
            first = &table.items[i];
    pid_t pid = first ? first->pid : 0;
    free(table.items);
    return pid;
}

int64_t process_cpu_us(pid_t pid) {
    clockid_t clock = (clockid_t)(~(unsigned)pid << 3 | 2); /* As clock_getcpuclockid(), without its system call. */
    struct timespec used;
    if (clock_gettime(clock, &used) < 0)
        return 0;
    return used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

int64_t process_used_cpu_us(const struct rusage *used) {
    return (used->ru_utime.tv_sec + used->ru_stime.tv_sec) * 1000000 + used->ru_utime.tv_usec + used->ru_stime.tv_usec;
}

int64_t process_children_cpu_us(pid_t pid) {
    struct process process;
    return read_process(pid, &process) ? process.children_ticks * TICK_US : 0;
}

int64_t process_resident_bytes(pid_t pid) {
    scoped_fd int fd = process_open(pid, "status", O_RDONLY);
    return io_read_number(fd, "\nVmRSS:") * 1024;
}

int64_t process_peak_bytes(pid_t pid) {
    if (platform_is_gvisor()) /* It does not show the peak. */
        return process_resident_bytes(pid);
    scoped_fd int fd = process_open(pid, "status", O_RDONLY);
    return io_read_number(fd, "\nVmHWM:") * 1024;
}
