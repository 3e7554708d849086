/* Reads manifests from the store, and keeps the most recently used in memory. Each save compares its pieces with the
 * session's last manifest, so the cache spares it a read. */
#pragma once

#include "worker/checkpoint/context.h"
#include "worker/checkpoint/manifest.h"

/* The manifest is lent. It is NULL if and only if there is an error. */
typedef void manifest_fn(void *arg, struct manifest *manifest, const struct error *err);
/* Reads it from the store, verifies it and caches it. done never runs before this returns. */
void manifest_cache_read(struct checkpoints *all, const char *space, const char *uri, manifest_fn *done, void *arg);
/* The same, except that done runs at once if the manifest is in the cache. */
void manifest_cache_get(struct checkpoints *all, const char *space, const char *uri, manifest_fn *done, void *arg);
void manifest_cache_put(struct checkpoints *all, const char *uri, struct manifest *manifest);
void manifest_cache_remove(struct checkpoints *all, const char *uri);
void manifest_cache_clear(struct checkpoints *all);
