/* The set of the sandbox's kernels: one for each language, one slot for a command, and the named interpreters. On each
 * turn of the loop it moves their bytes, and closes the kernels that died between jobs. */
#pragma once

#include <sys/resource.h>

#include "worker/guest/kernels/kernel.h"

#define KERNELS_MAX_ORPHAN_PIPES 64
#define KERNELS_MAX_NAMED 32

struct kernels {
    /* One for each language, then the command's, and then the named ones. A free slot among those has no language. */
    struct kernel items[LANGUAGES_MAX + KERNELS_MAX_NAMED];
    size_t count, first_named;
    bool have_run_code; /* Some job's or checkpoint's code has run. A reset does not clear this. */
    bool lost;          /* A kernel died with state in it, and no result has said so yet. */
    /* Pipes that a dead kernel's or a command's background processes still write to. Closing one would kill them. */
    int orphan_pipes[KERNELS_MAX_ORPHAN_PIPES];
    size_t orphan_pipe_count;
};

void kernels_init(struct kernels *kernels);
/* By its name, which for a language's own kernel is the language's. NULL if there is none. */
struct kernel *kernels_find(struct kernels *kernels, const char *name);
const char *kernel_name(const struct kernel *kernel);
/* Adds a named interpreter without starting it. The name must be unused, and cwd is absolute or NULL. Returns NULL if
 * there are too many. */
struct kernel *kernels_add(struct kernels *kernels, const char *name, const struct language *language, const char *cwd);
/* Kills its process group, without setting `lost`. */
void kernels_stop(struct kernels *kernels, struct kernel *kernel);
void kernels_remove(struct kernels *kernels, struct kernel *kernel); /* Stops it, and if it is named, frees its slot. */
struct kernel *kernels_command(struct kernels *kernels);

void kernels_watch(const struct kernels *kernels, struct watches *watches, int64_t now_ms);
/* For any child that the guest reaps. */
void kernels_take_exit(struct kernels *kernels, pid_t child, int status, const struct rusage *used);
/* Does the pending I/O of every kernel. `busy` is the kernel that is running a job, or NULL. That job handles its
 * messages and its exit. */
void kernels_pump(struct kernels *kernels, const struct kernel *busy, const struct watches *watches, int64_t now_ms);
void kernels_discard(struct kernels *kernels, struct kernel *kernel); /* Closes it, and sets `lost` if it was used. */
/* Kills every kernel and every other process of the jobs, and forgets the named interpreters. */
void kernels_end_all(struct kernels *kernels);
