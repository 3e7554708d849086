/* Does the resolver's I/O: it lists and fetches wheels from the configured sources, through the cache. Every function
 * blocks. */
#pragma once

#include <stdatomic.h>

#include "worker/packages/cache.h"
#include "worker/packages/resolver.h"
#include "worker/packages/sources.h"

/* For one resolution. */
struct catalog {
    const struct sources *sources;
    const struct cache *cache;
    const struct target *target;
    const atomic_bool *abandon;
    int64_t wheel_max_bytes;
    int64_t downloaded_bytes;
};

/* An ERROR_INVALID, from the provider too, means that a wheel is too large; any other is a source's or the cache's. */
struct provider catalog_provider(struct catalog *catalog);
/* The path of the wheel, whose hash has been checked; or NULL. */
char *catalog_fetch(struct catalog *catalog, const struct wheel *wheel, struct error *err);
