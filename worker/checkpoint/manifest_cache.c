#include "worker/checkpoint/manifest_cache.h"

#include <string.h>

#include "common/base/memory.h"

#define CACHE_MAX_BYTES (16 * MIB)

struct cached_manifest {
    UT_hash_handle hh;
    struct manifest *manifest;
    char uri[];
};

static size_t size_in_memory(const struct manifest *manifest) {
    size_t snapshot_bytes = manifest->snapshot ? manifest->snapshot->object_count * 65 : 0;
    return 2 * KIB + manifest->inline_bytes + manifest->count * (sizeof(struct piece) + 32) + snapshot_bytes;
}

void manifest_cache_remove(struct checkpoints *all, const char *uri) {
    struct cached_manifest *entry;
    HASH_FIND_STR(all->cache, uri, entry);
    if (!entry)
        return;
    HASH_DEL(all->cache, entry);
    all->cache_bytes -= size_in_memory(entry->manifest);
    manifest_release(entry->manifest);
    free(entry);
}

void manifest_cache_clear(struct checkpoints *all) {
    while (all->cache)
        manifest_cache_remove(all, all->cache->uri);
}

void manifest_cache_put(struct checkpoints *all, const char *uri, struct manifest *manifest) {
    size_t size = strlen(uri) + 1;
    struct cached_manifest *entry = memory_zeroed(sizeof *entry + size);
    memcpy(entry->uri, uri, size);
    entry->manifest = manifest_hold(manifest);
    manifest_cache_remove(all, uri);
    all->cache_bytes += size_in_memory(manifest);
    while (all->cache && all->cache_bytes > CACHE_MAX_BYTES)
        manifest_cache_remove(all, all->cache->uri);
    HASH_ADD_STR(all->cache, uri, entry);
}

struct reading {
    struct checkpoints *all;
    char *uri;
    manifest_fn *done;
    void *arg;
};

static void on_read(void *arg, const void *bytes, size_t len, const struct error *failure) {
    struct reading *reading = arg;
    struct error err;
    struct manifest *manifest = NULL;
    if (failure)
        err = object_read_error(failure);
    else if (!reading->all->store)
        error_set(&err, ERROR_TRANSIENT, "the worker is stopping");
    else if (object_verify(bytes, len, object_name_of(reading->uri), &err) == 0)
        manifest = manifest_decode(bytes, len, &err);
    if (manifest)
        manifest_cache_put(reading->all, reading->uri, manifest);
    reading->done(reading->arg, manifest, manifest ? NULL : &err);
    manifest_release(manifest);
    checkpoints_release(reading->all);
    free(reading->uri);
    free(reading);
}

void manifest_cache_read(struct checkpoints *all, const char *space, const char *uri, manifest_fn *done, void *arg) {
    struct reading *reading = memory_zeroed(sizeof *reading);
    *reading = (struct reading){checkpoints_hold(all), text_copy(uri), done, arg};
    store_get(all->store, space, uri, MANIFEST_MAX_BYTES, on_read, reading);
}

void manifest_cache_get(struct checkpoints *all, const char *space, const char *uri, manifest_fn *done, void *arg) {
    struct cached_manifest *entry;
    HASH_FIND_STR(all->cache, uri, entry);
    if (!entry) {
        manifest_cache_read(all, space, uri, done, arg);
        return;
    }
    struct manifest *manifest = manifest_hold(entry->manifest);
    manifest_cache_put(all, uri, manifest);
    done(arg, manifest, NULL);
    manifest_release(manifest);
}
