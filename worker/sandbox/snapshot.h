/* A snapshot is a whole sandbox, with its memory and processes, as a few files that only its backend understands. They
 * have no path, so they leave nothing on the disk once the last reference has gone, or the worker has died. Any thread,
 * but a snapshot that has been shared must not change. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

#define SNAPSHOT_MAX_FILES 8
#define SNAPSHOT_NAME_SIZE 32

struct threads;

struct snapshot_file {
    char name[SNAPSHOT_NAME_SIZE];
    int64_t size;
    int fd; /* Its offset is shared, so use pread() and pwrite(). */
};

struct snapshot {
    atomic_uint references;
    size_t count;
    struct snapshot_file files[SNAPSHOT_MAX_FILES];
};

/* The snapshot is lent. It is NULL if and only if there is an error. */
typedef void snapshot_fn(void *arg, struct snapshot *snapshot, const struct error *err);

struct snapshot *snapshot_new(void);
struct snapshot *snapshot_hold(struct snapshot *snapshot); /* Returns it. Takes NULL too. */
void snapshot_release(struct snapshot *snapshot);          /* Takes NULL too. The last may block for a large one. */
void snapshot_release_on(struct threads *threads, struct snapshot *snapshot); /* The same, for the loop to call. */
bool snapshot_name_is_valid(const char *name);                                /* It is then a safe name for a file. */
/* Takes fd, also on failure. */
int snapshot_add(struct snapshot *snapshot, const char *name, int fd, int64_t size, struct error *err);
int64_t snapshot_bytes(const struct snapshot *snapshot);
