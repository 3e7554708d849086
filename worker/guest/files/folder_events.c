#include "worker/guest/files/folder_events.h"

#include <errno.h>

#include "common/base/memory.h"
#include "worker/guest/process/headroom.h"

#define MAX_READS 64 /* At a time, as a background process may make events as fast as they are read. */

bool folder_events_open(struct folder_events *events, uint32_t mask) {
    events->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    events->mask = mask | IN_DONT_FOLLOW;
    return events->fd >= 0;
}

void folder_events_close(struct folder_events *events) {
    close_fd(&events->fd);
    struct watched_folder *folder = events->folders;
    HASH_CLEAR(hh, events->folders);
    for (struct watched_folder *next; folder; folder = next) {
        next = folder->hh.next;
        free(folder);
    }
}

struct watched_folder *folder_events_add(struct folder_events *events, int parent_fd, const char *name,
                                         const char *path) {
    if (events->fd < 0)
        return NULL;
    scoped_text char *place = text_format("/proc/self/fd/%d/%s", parent_fd, name);
    int watch = inotify_add_watch(events->fd, place, events->mask);
    if (watch < 0 && *path && (errno == ENOENT || errno == ENOTDIR || errno == EACCES))
        return NULL;
    size_t path_size = strlen(path) + 1;
    if (watch < 0 || !headroom_take(sizeof(struct watched_folder) + path_size)) {
        folder_events_close(events);
        return NULL;
    }
    struct watched_folder *folder = memory_zeroed(sizeof *folder + path_size), *replaced;
    folder->watch = watch;
    folder->is_seen = true;
    memcpy(folder->path, path, path_size);
    HASH_REPLACE_INT(events->folders, watch, folder, replaced);
    free(replaced);
    return folder;
}

static void forget(struct folder_events *events, struct watched_folder *folder) {
    HASH_DEL(events->folders, folder);
    free(folder);
}

void folder_events_drop_unseen(struct folder_events *events) {
    struct watched_folder *folder, *next;
    HASH_ITER (hh, events->folders, folder, next) {
        if (folder->is_seen || folder->is_permanent) {
            folder->is_seen = false;
        } else {
            inotify_rm_watch(events->fd, folder->watch);
            forget(events, folder);
        }
    }
}

static struct watched_folder *find(const struct folder_events *events, int watch) {
    struct watched_folder *folder;
    HASH_FIND_INT(events->folders, &watch, folder);
    return folder;
}

const struct watched_folder *folder_events_find(const struct folder_events *events, int watch) {
    return find(events, watch);
}

bool folder_events_read(struct folder_events *events, folder_event_fn *note, void *arg) {
    _Alignas(struct inotify_event) char bytes[16 * KIB];
    bool has_overflowed = false;
    for (int reads = 0; reads < MAX_READS; reads++) {
        ssize_t len = read(events->fd, bytes, sizeof bytes);
        if (len <= 0)
            return !has_overflowed;
        for (const char *at = bytes; at < bytes + len;) {
            const struct inotify_event *event = (const void *)at;
            at += sizeof *event + event->len;
            has_overflowed |= (event->mask & IN_Q_OVERFLOW) != 0;
            struct watched_folder *folder = find(events, event->wd);
            if (folder && event->mask & IN_IGNORED)
                forget(events, folder);
            else if (folder)
                note(arg, folder, event);
        }
    }
    return false;
}

char *watched_folder_join(const struct watched_folder *folder, const char *name) {
    return text_format("%s%s%s", folder->path, *folder->path ? "/" : "", name);
}
