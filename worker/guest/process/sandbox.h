/* The sandbox as the guest sees it from inside: its folders, the session's options, the environment that processes
 * inherit, and its memory counters. There is one, which jobs, kernels and checkpoints share. */
#pragma once

#include "worker/guest/config.h"
#include "worker/guest/files/changes.h"

struct sandbox {
    const struct config *config;
    struct workspace workspace;
    struct changes *changes;
    json_t *options, *preload; /* NULL until the first hello. */
    int oom_fd, peak_fd, load_fd;
};

/* Makes the folders, and puts the guest out of the kernels' reach. sandbox must not move afterwards. */
int sandbox_open(struct sandbox *sandbox, const struct config *config, struct error *err);
void sandbox_take_options(struct sandbox *sandbox, const json_t *hello);
/* The path of a folder in the state folder, which is made if it is missing. The caller frees it. */
char *sandbox_folder(const struct sandbox *sandbox, const char *name);
int sandbox_empty(const struct sandbox *sandbox, struct failure *failure); /* Removes every file that jobs left. */

int64_t sandbox_memory_mb(const struct sandbox *sandbox);
int64_t sandbox_oom_kills(const struct sandbox *sandbox);
int64_t sandbox_peak_bytes(const struct sandbox *sandbox); /* 0 without a cgroup. */
