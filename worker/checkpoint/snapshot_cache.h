/* Keeps the files of the forks' snapshots that this worker has just taken or fetched, so that the copies of one fork
 * share one download, or need none. Each is kept for a short time, since it takes disk space and holds a session's
 * secrets. */
#pragma once

#include "worker/checkpoint/context.h"

struct snapshot *snapshot_cache_find(struct checkpoints *all, const char *uri); /* Lent, or NULL. */
void snapshot_cache_put(struct checkpoints *all, const char *uri, struct snapshot *files);
void snapshot_cache_clear(struct checkpoints *all);

/* snapshot_release(), on a thread, since closing a large file blocks. Takes NULL too. */
void snapshot_release_soon(struct checkpoints *all, struct snapshot *files);
