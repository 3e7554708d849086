/* One child process of the guest, with its output captured. It is either a kernel, which is a language's resident
 * interpreter and exchanges messages with the guest over a channel, or a command, which has no channel. */
#pragma once

#include "worker/guest/kernels/channel.h"
#include "worker/guest/kernels/languages.h"
#include "worker/guest/process/spawn.h"
#include "worker/guest/watches.h"

enum kernel_state { KERNEL_DOWN, KERNEL_STARTING, KERNEL_READY };

struct kernel {
    const struct language *language; /* NULL for a command. */
    char *name, *cwd;                /* Set only for a named interpreter. kernels.c owns both. */
    enum kernel_state state;
    int64_t cells;    /* How many cells the kernel has been given since it started. */
    pid_t child, pid; /* The process that the guest started, and the interpreter, which bwrap may run inside it. */
    bool used;        /* It has run a job, so its death loses variables. */
    bool exited;      /* Reaped, but its last output and messages may be unread. */
    int signal, exit_code;
    bool out_of_memory; /* It was killed for a message that the guest had no room to decode. */
    int64_t killed_ms;  /* When it was first sent SIGKILL, or 0. */
    char interpreter[64];
    struct buffer diagnostic; /* Its output before it was ready, or why it was killed. */

    struct result *result; /* Of the current job, which gets its output and parts. NULL between jobs. */
    int64_t count;

    int to_fd, from_fd, output_fds[2];
    int stdin_fd, stdin_view_fd, cell_fd; /* The view shares its offset with the kernel's descriptor 0. */
    int64_t stdin_file_bytes;             /* The size of the file that was copied into stdin_fd, or 0. */
    bool has_stdin, nested;
    bool lacks_files; /* Forked from a template, and the driver's files are not yet in the sandbox. */
    int forked_fd;    /* As in struct spawn, for its first start. */
    struct buffer unsent;
    struct channel channel;
    int64_t quiet_until_ms;

    /* For job/usage.c. */
    int64_t final_cpu_us, final_peak_bytes;                  /* Once it has exited. */
    int64_t children_cpu_us, resident_bytes, old_peak_bytes; /* As last measured. */
    bool worked_unmeasured;                                  /* It has been sent a message since then. */
    int statm_fd;
};

void kernel_init(struct kernel *kernel, const struct language *language);
/* Each needs a kernel that is down, and leaves it down on failure. ERROR_GONE: there is no such program. */
int kernel_start(struct kernel *kernel, const struct sandbox *sandbox, struct error *err);
/* Fills in spawn's descriptors. The command's stdin is input_fd, which is borrowed, or the text in `input` if input_fd
 * is -1. */
int kernel_start_command(struct kernel *kernel, const struct sandbox *sandbox, struct spawn *spawn, int input_fd,
                         const json_t *input, struct error *err);
/* Writes the driver's files if the kernel was forked without them. The next kernel will need them, so call this before
 * a job can fill the disk. */
void kernel_write_driver(struct kernel *kernel, const struct sandbox *sandbox);
void kernel_signal(struct kernel *kernel, int number);
void kernel_close(struct kernel *kernel); /* Kills it if need be, and leaves it down. */

int kernel_set_stdin(struct kernel *kernel, const json_t *text, struct error *err);
/* A running kernel's descriptor 0 cannot be replaced, so this copies the file into the memfd behind it. The copy takes
 * memory until kernel_drop_stdin_file(). */
int kernel_set_stdin_file(struct kernel *kernel, int fd, int64_t size, struct error *err);
void kernel_drop_stdin_file(struct kernel *kernel);
int kernel_send(struct kernel *kernel, json_t *message, struct error *err);
/* The next message, or NULL. It deals with `ready` and `part` itself, and kills a kernel that it cannot read. */
json_t *kernel_receive(struct kernel *kernel);

void kernel_watch(const struct kernel *kernel, struct watches *watches, int64_t now_ms);
void kernel_pump(struct kernel *kernel, const struct watches *watches, int64_t now_ms);
/* Reads what the output pipes hold now, and stops even if more keeps coming. */
void kernel_drain_output(struct kernel *kernel);
