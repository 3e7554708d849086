#include "worker/guest/checkpoint/piece_cache.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/checkpoint/tracker.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/process/open_files.h"
#include "worker/guest/process/platform.h"

#define START_BYTES ((int64_t)2 << 20)
#define FILE_COST_BYTES ((int64_t)8 << 10) /* Opening a file takes about as long as reading this much. */
#define ENTRY_COST_BYTES ((int64_t)4 << 10)

struct cached_root {
    struct spans spans;
    int64_t cost_bytes; /* The work that this save has spent on the root. Caching starts at START_BYTES. */
    char *path;         /* With no link in it. NULL until the root is started. */
    const struct tracked_changes *changes; /* NULL if it has no tracker. */
    bool is_tracked; /* Tracked in this save. If the next save is too, the changes between them are known. */
};

struct mount {
    char *top;
    struct tracker *tracker;
};

struct piece_cache {
    const struct archive_root *roots, *root;
    struct cached_root cached[ARCHIVE_MAX_ROOTS];
    struct mount mounts[ARCHIVE_MAX_ROOTS];
    size_t mount_count;
    bool is_started; /* Caching has started for at least one root. */
    int64_t began_ns, last_began_ns;
    json_t *held; /* The set of files that a process can write to. NULL if that is not known. */
};

struct piece_cache *piece_cache_open(void) {
    return memory_zeroed(sizeof(struct piece_cache));
}

static void forget_root(struct cached_root *root) {
    spans_free(&root->spans);
    free(root->path);
    *root = (struct cached_root){0};
}

void piece_cache_close(struct piece_cache *cache) {
    for (size_t i = 0; i < ARCHIVE_MAX_ROOTS; i++)
        forget_root(&cache->cached[i]);
    for (size_t i = 0; i < cache->mount_count; i++) {
        tracker_close(cache->mounts[i].tracker);
        free(cache->mounts[i].top);
    }
    json_decref(cache->held);
    free(cache);
}

static void note_held(void *held, const struct open_file *file) {
    if (file->writable && !file->is_nameless)
        file_set_add(held, file->device, file->inode);
}

/* Finds the files that processes can write to. Returns whether all of them were held at the last save too, which then
 * marked their spans as stale. Opening a file makes no event, so the tracker cannot report a newly held file. */
static bool find_held(struct piece_cache *cache) {
    scoped_json json_t *before = cache->held, *held = must(json_object());
    cache->held = open_files_each(note_held, held) ? json_incref(held) : NULL;
    bool holds_no_more = before && cache->held;
    const char *key;
    size_t key_len;
    json_t *unused;
    json_object_keylen_foreach (held, key, key_len, unused)
        holds_no_more = holds_no_more && json_object_getn(before, key, key_len);
    return holds_no_more;
}

static void mark_changes(struct cached_root *root) {
    const char *path;
    json_t *unused;
    json_object_foreach (root->changes->paths, path, unused) {
        const char *rest = path_below(root->path, path);
        spans_mark(&root->spans, rest && *rest ? rest - 1 : NULL);
    }
}

static bool is_at(const struct archive_root *root, const char *real_path) {
    scoped_text char *found = realpath(root->path, NULL);
    return found && strcmp(found, real_path) == 0;
}

/* Lists the open files before it reads the events, so that a file which is closed in between shows up in one or the
 * other. */
void piece_cache_begin_save(struct piece_cache *cache, const struct archive_root *roots) {
    cache->roots = roots;
    cache->last_began_ns = cache->began_ns;
    cache->began_ns = file_clock_ns();
    bool holds_no_more = cache->is_started && find_held(cache);
    for (size_t i = 0; i < cache->mount_count; i++)
        tracker_update(cache->mounts[i].tracker);
    for (size_t i = 0; roots[i].name; i++) {
        struct cached_root *root = &cache->cached[i];
        if (!root->path || !is_at(&roots[i], root->path))
            forget_root(root);
        const struct tracked_changes *changes = root->changes;
        bool was_tracked = root->is_tracked;
        root->is_tracked = changes && changes->is_watching && !changes->has_lost_events;
        spans_begin_save(&root->spans, was_tracked && root->is_tracked && !changes->must_walk && holds_no_more);
        if (root->spans.may_repeat)
            mark_changes(root);
    }
}

struct spans *piece_cache_begin_root(struct piece_cache *cache, const struct archive_root *root) {
    cache->root = root;
    return &cache->cached[root - cache->roots].spans;
}

/* Returns the top of the mount that holds the path. NULL if that is a machine's own root, which has too many folders to
 * watch unless it is an image. */
static char *find_mount_top(const char *path) {
    if (image_is_open())
        return text_copy(image_mount(0));
    struct stat own, outer;
    char *top = text_copy(path);
    for (char *slash; stat(top, &own) == 0 && top[1] && (slash = strrchr(top, '/'));) {
        scoped_text char *parent = memory_copy(top, slash == top ? 1 : (size_t)(slash - top));
        if (stat(parent, &outer) == 0 && outer.st_dev != own.st_dev)
            return top;
        text_replace(&top, parent);
    }
    free(top);
    return NULL;
}

/* Returns the folder of saved variables, for the tracker to ignore. Every save rewrites it, which would always look
 * like a change. */
static char *find_rewritten(const struct piece_cache *cache) {
    for (const struct archive_root *root = cache->roots; root->name; root++)
        if (root->rewritten)
            return realpath(root->path, NULL);
    return NULL;
}

static const struct tracked_changes *track(struct piece_cache *cache, const char *path) {
    scoped_text char *top = find_mount_top(path);
    for (size_t i = 0; top && i < cache->mount_count; i++)
        if (strcmp(cache->mounts[i].top, top) == 0)
            return tracker_changes(cache->mounts[i].tracker);
    if (!top || cache->mount_count == COUNT_OF(cache->mounts))
        return NULL;
    scoped_text char *ignored = find_rewritten(cache);
    struct tracker *tracker = tracker_open(top, ignored);
    cache->mounts[cache->mount_count++] = (struct mount){text_copy(top), tracker};
    tracker_update(tracker);
    return tracker_changes(tracker);
}

/* Adds to the work spent on the current root, and starts caching the root once that reaches START_BYTES. Returns the
 * root if caching has started, or else NULL. */
static const struct cached_root *start_after(struct piece_cache *cache, int64_t cost_bytes) {
    struct cached_root *root = &cache->cached[cache->root - cache->roots];
    if (root->path)
        return root;
    if (cache->root->rewritten || (cost_bytes < START_BYTES && (root->cost_bytes += cost_bytes) < START_BYTES) ||
        !(root->path = realpath(cache->root->path, NULL)))
        return NULL;
    root->changes = track(cache, root->path);
    if (!cache->is_started)
        find_held(cache);
    cache->is_started = true;
    return root;
}

/* Whether a write through a mapping may leave a file's times unchanged. Linux updates them only for pages that it must
 * write back to disk, and gVisor is not relied on to update them at all. */
static bool times_miss_mappings(struct cached_folder *folder) {
    if (!folder->examined)
        folder->in_memory = platform_is_gvisor() || file_is_in_memory(folder->fd);
    folder->examined = true;
    return folder->in_memory;
}

enum freshness piece_cache_judge(struct piece_cache *cache, struct cached_folder *folder, const struct stat *info) {
    const struct cached_root *root =
        start_after(cache, info->st_size < START_BYTES ? info->st_size + FILE_COST_BYTES : START_BYTES);
    int64_t changed_ns = file_time_ns(info->st_ctim);
    /* A second change in the same tick of the clock would get the same time. */
    if (!root || changed_ns >= cache->began_ns || !cache->held || file_set_has(cache->held, info))
        return FRESHNESS_UNSETTLED;
    const struct tracked_changes *changes = root->changes && root->changes->is_watching ? root->changes : NULL;
    if (!changes && times_miss_mappings(folder))
        return FRESHNESS_UNSETTLED;
    bool is_new = changed_ns >= cache->last_began_ns ||
                  (changes && (changes->has_lost_events || file_set_has(changes->files, info)));
    return is_new ? FRESHNESS_NEW : FRESHNESS_OLD;
}

/* Writing to a named pipe sets its time, and need not make an event. */
enum freshness piece_cache_judge_unread(struct piece_cache *cache, const struct stat *info) {
    bool is_started = start_after(cache, ENTRY_COST_BYTES);
    return is_started && (S_ISFIFO(info->st_mode) || file_set_has(cache->held, info)) ? FRESHNESS_NEW : FRESHNESS_OLD;
}
