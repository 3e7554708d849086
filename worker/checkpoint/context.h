/* What all saves, restores and upkeep in one worker share. It is reference counted, because calls to the store can
 * outlast checkpoints_close(). */
#pragma once

#include "worker/checkpoint/checkpoint.h"
#include "worker/offload/threads.h"

struct checkpoints {
    uv_loop_t *loop;
    const struct settings *settings;
    struct store *store;           /* NULL once closed. */
    size_t users;                  /* Its owner, and each operation that still waits for the store. */
    size_t transfers, upkeeps;     /* How many are under way. */
    struct upkeep *retiring;       /* Those that have yet to read their manifests. */
    int64_t last_transfer;         /* The id of the latest. */
    struct cached_manifest *cache; /* By uri, the least recently used first. */
    size_t cache_bytes;
    struct cached_snapshot *snapshots; /* The oldest first. */
    struct snapshot_download *downloads;
    struct threads *threads; /* NULL until they are needed. */
};

struct checkpoints *checkpoints_hold(struct checkpoints *all); /* Returns all. */
void checkpoints_release(struct checkpoints *all);             /* The last release frees it. */
struct threads *checkpoints_threads(struct checkpoints *all);  /* For the files of snapshots. */
/* How many of the largest objects a transfer may have on their way. Fewer when many run, which bounds the worker's
 * memory. */
size_t checkpoints_window(const struct checkpoints *all);
