/* What a subcommand is, and the helpers that all of them use for messages, output and stop signals. A new subcommand
 * defines a `struct subcommand` in commands/ and takes a row in main.c. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"

#define EXIT_USAGE 2

struct subcommand {
    const char *name;
    const char *brief;        /* One line of `sandfleet --help`. */
    struct command_line line; /* main() reads it, answers --help, and frees it with its own_values. */
    int failure_status;       /* The exit status when `run` fails or the embedded stack dies. */
    int usage_status;         /* The exit status for a bad flag. 0 is EXIT_USAGE. */
    bool service;             /* Logs from info up, and a failure too as JSON. Others log only errors by default. */
    /* Returns the exit status, or -1 for main() to report err. SIGPIPE is ignored. */
    int (*run)(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err);
};

/* "sandfleet: ..." and a line break, on stderr. */
PRINTF(1) void command_say(const char *format, ...);
/* Writes all of it, waiting if need be. ERROR_GONE if nobody is reading any more. */
int command_write(int fd, const void *bytes, size_t len, struct error *err);

/* Calls stop at each SIGTERM or SIGINT. It does not keep the loop running, and main() closes it. Once a process. */
void command_on_stop(uv_loop_t *loop, void (*stop)(void *arg), void *arg);
int command_stop_signal(void);  /* The signal that last called stop. */
void command_on_stop_end(void); /* From now on, those signals end the process. */
/* Closes what command_on_stop() opened, lets closing handles finish, and closes the loop. */
void command_close_loop(uv_loop_t *loop);
