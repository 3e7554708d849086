#include "worker/checkpoint/snapshot_cache.h"

#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"

#define MAX_ENTRIES 8
#define KEEP_MS 30000 /* From its last use. */

struct cached_snapshot {
    uv_timer_t timer;
    struct checkpoints *all;
    struct snapshot *files;
    struct cached_snapshot *prev, *next;
    char uri[];
};

void snapshot_release_soon(struct checkpoints *all, struct snapshot *files) {
    if (files)
        snapshot_release_on(checkpoints_threads(all), files);
}

static void free_entry(uv_handle_t *timer) {
    free(timer);
}

static void drop(uv_timer_t *timer) {
    struct cached_snapshot *entry = (struct cached_snapshot *)timer;
    DL_DELETE(entry->all->snapshots, entry);
    snapshot_release_soon(entry->all, entry->files);
    uv_close((uv_handle_t *)timer, free_entry);
}

static struct cached_snapshot *find(const struct checkpoints *all, const char *uri) {
    struct cached_snapshot *entry = all->snapshots;
    while (entry && strcmp(entry->uri, uri) != 0)
        entry = entry->next;
    return entry;
}

struct snapshot *snapshot_cache_find(struct checkpoints *all, const char *uri) {
    struct cached_snapshot *entry = find(all, uri);
    if (!entry)
        return NULL;
    uv_timer_start(&entry->timer, drop, KEEP_MS, 0);
    return entry->files;
}

void snapshot_cache_put(struct checkpoints *all, const char *uri, struct snapshot *files) {
    if (!all->store || find(all, uri))
        return;
    size_t size = strlen(uri) + 1, count;
    struct cached_snapshot *entry;
    DL_COUNT(all->snapshots, entry, count);
    if (count == MAX_ENTRIES)
        drop(&all->snapshots->timer);
    entry = memory_zeroed(sizeof *entry + size);
    entry->all = all;
    entry->files = snapshot_hold(files);
    memcpy(entry->uri, uri, size);
    DL_APPEND(all->snapshots, entry);
    uv_timer_init(all->loop, &entry->timer);
    uv_timer_start(&entry->timer, drop, KEEP_MS, 0);
}

void snapshot_cache_clear(struct checkpoints *all) {
    while (all->snapshots)
        drop(&all->snapshots->timer);
}
