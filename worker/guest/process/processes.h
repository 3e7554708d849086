/* Finds the guest's descendants in /proc, to measure them, to lower their priority, and to kill those of a job that is
 * stopped. No other process is ever signalled.
 *
 * A job's processes are those that began after its mark, except below an older process other than its kernel (an
 * earlier job's server keeps its workers), and except those of spawned programs. `kernel` is 0 for a command. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/types.h>

/* A moment, finely enough to say which processes began after it. */
struct process_mark {
    int64_t tick;
    pid_t last_pid;
};

struct process_usage {
    int64_t count;
    int64_t cpu_us;             /* With that of the children that they have waited for. */
    int64_t largest_peak_bytes; /* The most that any one of them has held. */
    int64_t bytes;              /* What they and the kernel hold now, with each shared page counted once. */
};

struct process_mark processes_mark(int load_fd); /* From an open /proc/loadavg. */
/* Makes the calling process and all its descendants no job's, whoever adopts them. Fails with errno. */
int processes_set_apart(void);
struct process_usage processes_measure_since(struct process_mark mark, pid_t kernel);
bool process_is_since(struct process_mark mark, pid_t child); /* For a child of the guest that is not yet reaped. */
void processes_kill_since(struct process_mark mark, pid_t kernel);
void processes_kill_all(void); /* Spawned programs too. Waits, for 2 s at most, until they have ended. */
void processes_kill_newest(int64_t most_threads); /* Until the descendants have no more threads than that. */

void processes_each(void (*visit)(void *arg, pid_t pid), void *arg); /* Each live descendant of the guest. */

/* Gives the jobs' running processes the lowest priority, if they have at least that many threads in all. */
void processes_lower_priority(int64_t least_threads);

int process_open(pid_t pid, const char *name, int flags); /* One of its files in /proc. */
pid_t process_first_child(pid_t parent);                  /* 0 if it has none. */
int64_t process_cpu_us(pid_t pid);
int64_t process_used_cpu_us(const struct rusage *used);
int64_t process_children_cpu_us(pid_t pid); /* Of those that it has waited for. */
bool process_is_alive(pid_t pid);
int64_t process_resident_bytes(pid_t pid);
int64_t process_peak_bytes(pid_t pid);
