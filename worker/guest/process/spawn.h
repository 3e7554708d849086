/* Starts the process of a kernel or a command, with its user, folder, environment, descriptors, limits, capabilities
 * and seccomp filter. docs/internals/kernels.md describes how it is confined. */
#pragma once

#include "worker/guest/process/sandbox.h"

#define SPAWN_MAX_FDS 7

struct spawn {
    const json_t *argv;     /* Texts. The first is looked for on PATH. */
    json_t *env;            /* Added to the guest's and the session's. May be NULL. */
    const char *cwd;        /* Absolute, or NULL for the workdir. */
    const char *run_as;     /* NULL for the sandbox's own user. */
    bool beside_jobs;       /* A spawned program, which no job's timeout kills. */
    bool allow_setsid;      /* It has a session of its own as always, but is not the leader. Not inside a bwrap. */
    bool terminal;          /* fds[0] is a terminal, which becomes the controlling one. */
    int fds[SPAWN_MAX_FDS]; /* Borrowed. They become 0, 1, 2 and so on; -1 leaves one closed. */
    int forked_fd;          /* If above 0, the socket of a kernel that a template has forked. It needs no argv. */
};

/* The program's path, which the caller frees, or NULL with errno. env may name another PATH. */
char *spawn_find(const char *program, const json_t *env);
void spawn_in_place(const json_t *argv, json_t *env); /* Unconfined, in this process. Returns only on failure. */
/* Returns once the program runs. ERROR_GONE: there is no such program. ERROR_INVALID: `run_as` or `cwd` is wrong. */
pid_t spawn_start(const struct sandbox *sandbox, const struct spawn *spawn, struct error *err);
