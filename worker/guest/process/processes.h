/* Finds the guest's descendants in /proc, to measure them, to lower their priority, and to kill those of a job
 * that is stopped. No other
 * process is ever signalled. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* A moment, finely enough to say which processes began after it. */
struct process_mark {
    int64_t tick;
    pid_t last_pid;
};

struct process_mark processes_mark(int load_fd); /* From an open /proc/loadavg. */
/* Kills what began after the mark, except below an older process other than the kernel: an earlier job's server keeps
 * its workers. kernel is 0 for a command. */
void processes_kill_since(struct process_mark mark, pid_t kernel);
void processes_kill_all(void); /* Waits, for 2 s at most, until they have ended. */

/* Gives the jobs' running processes the lowest priority, if they have at least that many threads in all. */
void processes_lower_priority(int64_t least_threads);

pid_t process_first_child(pid_t parent); /* 0 if it has none. */
int64_t process_cpu_us(pid_t pid);
int64_t process_children_cpu_us(pid_t pid); /* Of those that it has waited for. */
int64_t process_peak_bytes(pid_t pid);
