/* Asks each kernel in turn to write its variables to a file for a save, or to read them from one after a restore.
 * A language's own kernel has a file of that name, and the named ones are numbered, in the order of a file that lists
 * them. An empty file stands for variables that could not be saved. */
#pragma once

#include "worker/guest/kernels/kernels.h"

struct variables {
    struct sandbox *sandbox;
    struct kernels *kernels;
    char *folder;

    bool loading, cancelled;
    size_t next;
    struct kernel *kernel; /* The one that is saving or loading. Its messages and exit are left to this module. */
    bool asked;
    int64_t count, wake_ms, kill_ms;
    uint64_t file_limit; /* The kernel's own, if `limited`. */
    bool limited;
    json_t *lost; /* After a load: the names that did not come back. */
};

void variables_init(struct variables *variables, struct sandbox *sandbox, struct kernels *kernels);
void variables_begin(struct variables *variables, bool loading);
/* 1 once every kernel has had its turn, 0 to be called again by `wake_ms`, or -1 if a kernel could not be started. */
int variables_advance(struct variables *variables, int64_t now_ms, struct error *err);
/* Brings the current kernel's deadline forward, and asks no other. Go on calling variables_advance() while there is
 * one. */
void variables_cancel(struct variables *variables);
void variables_discard(struct variables *variables); /* Removes the files, which count as the sandbox's memory. */
