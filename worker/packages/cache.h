/* The disk cache of the catalog's downloads: index pages, metadata and wheels. Each is a file named by the hash of its
 * key, and several workers may share the folder. Every function but cache_path() blocks. */
#pragma once

#include <stdbool.h>

#include "worker/offload/files.h"

struct cache {
    char *folder;
    int64_t max_bytes;
};

char *cache_path(const struct cache *cache, const char *key);
/* Whether the file is there, and was downloaded at most max_age_ms ago. It then counts as used. */
bool cache_use(const char *path, int64_t max_age_ms);
int cache_begin(const struct cache *cache, struct spool *spool, struct error *err);
int cache_commit(struct spool *spool, const char *path, struct error *err);
/* Removes the least recently used files until the rest fit, but none that an install may still need. */
void cache_trim(const struct cache *cache);
