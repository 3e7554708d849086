#include "worker/guest/files/changes.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <uthash.h>

#include "common/base/memory.h"
#include "worker/guest/files/folder_events.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/patterns.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/starvation.h"

#define MAX_FILES 250000 /* The most that are remembered. Any more are judged by their change time alone. */
#define MAX_MAPPED 64
#define DIGEST_BUDGET_BYTES ((int64_t)32 << 20) /* For one scan. */
#define DIGEST_FILE_COST_BYTES ((int64_t)32 << 10)

/* What is known to have happened to a file, beyond what stat shows. */
enum hint {
    HINT_NONE,
    HINT_TOUCHED,
    HINT_WRITABLE,
    HINT_WRITTEN,
    HINT_OLD, /* It is older than the job, but could not be remembered until now. */
};

struct file {
    UT_hash_handle hh;
    int64_t inode, size, modified_ns, changed_ns;
    uint64_t digest; /* 0 if not taken. */
    unsigned walk;   /* The number of the last walk that found it. */
    char path[];
};

struct candidate {
    UT_hash_handle hh;
    enum hint hint;
    char path[];
};

struct changes {
    const struct workspace *workspace;
    struct file *files;
    struct candidate *candidates;
    struct folder_events events;
    int unsearched; /* Folders that the last walk could not search. */
    bool may_watch; /* inotify is allowed, and has not been tried yet. */
    bool occupied, must_walk, opened;
    bool watches_image; /* The image's folders have their watches. */
    bool missed_image;  /* This walk could not search one of the image's folders. */
    bool forgetful;     /* `files` is incomplete, so a file that is missing from it need not be new. */
    unsigned walk;
    int64_t empty_changed_ns; /* The change time with which the workspace is known to be empty, or 0. */
    int64_t began_ns, newest_ns, digest_budget;
    struct change_list *list; /* During a scan whose findings are wanted. */
    char *mapped[MAX_MAPPED];
    size_t mapped_count;
};

/* Frees a table whose items begin with their handle and own nothing. */
#define FREE_TABLE(table)                                                                                              \
    do {                                                                                                               \
        UT_hash_handle *item = (UT_hash_handle *)(table);                                                              \
        HASH_CLEAR(hh, table);                                                                                         \
        free_items(item);                                                                                              \
    } while (0)

static void free_items(UT_hash_handle *item) {
    for (UT_hash_handle *next; item; item = next) {
        next = item->next;
        free(item);
    }
}

/* A zeroed item that ends in the path, or NULL if the sandbox has no memory to spare. */
static void *with_path(size_t path_at, const char *path) {
    size_t size = strlen(path) + 1;
    if (!headroom_take(path_at + size))
        return NULL;
    char *item = memory_zeroed(path_at + size + sizeof(void *));
    memcpy(item + path_at, path, size);
    return item;
}

static void report(const struct changes *changes, const char *path) {
    struct change_list *list = changes->list;
    if (!list || strstr(path, WORKSPACE_STAGING_PREFIX) ||
        (list->patterns && !patterns_match(list->patterns, changes->workspace->path, path)))
        return;
    size_t at = list->count;
    while (at && strcmp(list->paths[at - 1], path) > 0)
        at--;
    if (list->count == CHANGES_MAX_LISTED) {
        list->omitted++;
        if (at == list->count)
            return;
        free(list->paths[--list->count]);
    }
    memmove((void *)(list->paths + at + 1), (void *)(list->paths + at), (list->count++ - at) * sizeof(char *));
    list->paths[at] = text_copy(path);
}

static uint64_t take_digest(struct changes *changes, int parent_fd, const char *name, int64_t size) {
    if (size > changes->digest_budget - DIGEST_FILE_COST_BYTES)
        return 0;
    changes->digest_budget -= size + DIGEST_FILE_COST_BYTES;
    scoped_fd int fd = openat(parent_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    scoped_buffer struct buffer chunk = {0};
    uint64_t digest = 1;
    for (int64_t at = 0; at < size; at += (int64_t)IO_CHUNK_BYTES, chunk.len = 0) {
        if (io_read_at(fd, at, IO_CHUNK_BYTES, &chunk) < 0)
            return 0;
        unsigned hash;
        HASH_VALUE(chunk.data, chunk.len, hash);
        digest = digest * 31 + hash;
    }
    return digest;
}

static void examine(struct changes *changes, int parent_fd, const char *name, const char *path, const struct stat *info,
                    enum hint hint) {
    int64_t modified_ns = file_time_ns(info->st_mtim), changed_ns = file_time_ns(info->st_ctim);
    if (changed_ns > changes->newest_ns)
        changes->newest_ns = changed_ns;
    struct file *file;
    HASH_FIND_STR(changes->files, path, file);
    if (!file && hint == HINT_NONE && image_has_file(info))
        return;
    /* Whether this may be an image's file that the job only opened or gave another mode. */
    bool is_unwritten =
        image_is_open() && (hint == HINT_TOUCHED || hint == HINT_WRITABLE) && modified_ns < changes->began_ns;
    if (!file && HASH_COUNT(changes->files) < MAX_FILES && (file = with_path(offsetof(struct file, path), path))) {
        HASH_ADD_STR(changes->files, path, file);
        hint = is_unwritten || (changes->forgetful && changed_ns < changes->began_ns) ? HINT_OLD : HINT_WRITTEN;
    }
    if (!file) {
        changes->forgetful = true;
        if (changed_ns >= changes->began_ns)
            report(changes, path);
        return;
    }
    file->walk = changes->walk;
    bool changed = hint == HINT_WRITTEN || file->inode != (int64_t)info->st_ino || file->size != info->st_size ||
                   file->modified_ns != modified_ns;
    bool touched = file->changed_ns != changed_ns; /* By chmod, or by a write whose time was then put back. */
    if (!changed && !touched && hint <= HINT_TOUCHED)
        return;
    uint64_t digest = take_digest(changes, parent_fd, name, info->st_size);
    if (hint != HINT_OLD && (changed || (digest && file->digest ? digest != file->digest : touched)))
        report(changes, path);
    file->inode = (int64_t)info->st_ino;
    file->size = info->st_size;
    file->modified_ns = modified_ns;
    file->changed_ns = changed_ns;
    file->digest = digest;
}

static void add_candidate(struct changes *changes, const char *path, enum hint hint) {
    struct candidate *found;
    HASH_FIND_STR(changes->candidates, path, found);
    if (!found && (found = with_path(offsetof(struct candidate, path), path)))
        HASH_ADD_STR(changes->candidates, path, found);
    if (!found)
        changes->must_walk = true;
    else if (hint > found->hint)
        found->hint = hint;
}

/* A new folder is searched separately, and a removed folder was empty. Moving a folder or changing its mode needs a
 * full walk, as does a removal while some folder could not be searched. */
static bool needs_walk(const struct changes *changes, uint32_t mask) {
    return mask & IN_ISDIR && (mask & (IN_MOVE | IN_ATTRIB) || (mask & IN_DELETE && changes->unsearched));
}

static void note_event(void *arg, const struct watched_folder *folder, const struct inotify_event *event) {
    struct changes *changes = arg;
    uint32_t mask = event->mask;
    if (mask & IN_OPEN) {
        changes->opened |= !(mask & IN_ISDIR);
        return;
    }
    changes->must_walk |= needs_walk(changes, mask);
    if (!event->len || (mask & IN_ISDIR && !(mask & IN_CREATE)))
        return;
    scoped_text char *path = watched_folder_join(folder, event->name);
    /* A new folder had no watch, so files may have been opened in it unseen. */
    changes->opened |= (mask & IN_ISDIR) != 0;
    bool written = mask & (IN_CREATE | IN_MODIFY | IN_MOVED_TO);
    add_candidate(changes, path, written ? HINT_WRITTEN : mask & IN_CLOSE_WRITE ? HINT_WRITABLE : HINT_TOUCHED);
}

static void read_events(struct changes *changes) {
    if (changes->events.fd >= 0 && !folder_events_read(&changes->events, note_event, changes))
        changes->must_walk = true;
}

/* A search of a repository would fill the queue with IN_OPEN, so a writable sandbox does without that. */
static void start_watching(struct changes *changes) {
    uint32_t mask = FOLDER_CHANGES | (image_is_open() ? 0 : IN_OPEN) | IN_ONLYDIR | IN_EXCL_UNLINK;
    folder_events_open(&changes->events, mask);
    changes->may_watch = false;
    changes->must_walk = true;
}

/* Watches one of the image's folders. Those cannot move, so the watch is permanent. */
static bool watch_images(void *arg, int parent_fd, const char *name, const char *path, const struct stat *info) {
    struct changes *changes = arg;
    struct watched_folder *folder = folder_events_add(&changes->events, parent_fd, name, path);
    if (folder)
        folder->is_permanent = true;
    return changes->events.fd >= 0;
}

static bool visit(void *arg, int parent_fd, const char *name, const char *path, const struct stat *info) {
    struct changes *changes = arg;
    struct candidate *found;
    HASH_FIND_STR(changes->candidates, path, found);
    enum hint hint = found ? found->hint : HINT_NONE;
    if (found)
        found->hint = HINT_NONE; /* So that it is not examined twice. */
    changes->occupied = true;
    if (S_ISREG(info->st_mode))
        examine(changes, parent_fd, name, path, info, hint);
    if (!S_ISDIR(info->st_mode))
        return false;
    if (!image_has_folder(info)) {
        folder_events_add(&changes->events, parent_fd, name, path);
        return true;
    }
    if (!changes->watches_image && watch_images(changes, parent_fd, name, path, info))
        changes->missed_image |= workspace_walk_folders(changes->workspace, path, watch_images, changes) != 0;
    return false;
}

static void forget(struct changes *changes, struct file *file) {
    HASH_DEL(changes->files, file);
    free(file);
}

/* Each new folder that cannot be searched may hold files. */
static void set_unsearched(struct changes *changes, int unsearched) {
    if (changes->list && unsearched > changes->unsearched)
        changes->list->omitted += unsearched - changes->unsearched;
    changes->unsearched = unsearched;
}

static void walk_all(struct changes *changes) {
    changes->walk++;
    changes->must_walk = changes->occupied = changes->missed_image = false;
    folder_events_add(&changes->events, changes->workspace->fd, ".", "");
    int unsearched = workspace_walk(changes->workspace, "", visit, changes);
    set_unsearched(changes, unsearched < 0 ? 1 : unsearched);
    changes->watches_image = changes->events.fd >= 0 && !changes->missed_image;
    struct file *file, *next;
    HASH_ITER (hh, changes->files, file, next)
        if (file->walk != changes->walk)
            forget(changes, file);
    folder_events_drop_unseen(&changes->events);
}

static void examine_path(struct changes *changes, const char *path) {
    const char *name;
    struct stat info;
    scoped_fd int parent = workspace_open_parent(changes->workspace, path, &name);
    bool exists = parent >= 0 && fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW) == 0;
    if (exists && visit(changes, parent, name, path, &info)) {
        int unsearched = workspace_walk(changes->workspace, path, visit, changes);
        set_unsearched(changes, changes->unsearched + (unsearched < 0 ? errno != ENOENT : unsearched));
    }
    struct file *file;
    HASH_FIND_STR(changes->files, path, file);
    if (file && !(exists && S_ISREG(info.st_mode)))
        forget(changes, file);
}

static void examine_candidates(struct changes *changes) {
    for (const struct candidate *each = changes->candidates; each; each = each->hh.next) {
        starvation_check();
        if (each->hint != HINT_NONE)
            examine_path(changes, each->path);
    }
}

/* Adds as candidates the files that the process can write through memory, and those that it could last time. */
static void add_mapped_candidates(struct changes *changes, pid_t mapper) {
    while (changes->mapped_count) {
        scoped_text char *path = changes->mapped[--changes->mapped_count];
        add_candidate(changes, path, HINT_WRITABLE);
    }
    scoped_text char *maps_path = text_format("/proc/%d/maps", mapper);
    scoped_text char *prefix = text_format(" %s/", changes->workspace->path);
    FILE *maps = fopen(maps_path, "re");
    if (!maps)
        return;
    for (char line[PATH_MAX + 128]; changes->mapped_count < MAX_MAPPED && fgets(line, sizeof line, maps);) {
        char *path = strstr(line, " rw-s ") ? strstr(line, prefix) : NULL;
        if (!path)
            continue;
        path += strlen(prefix);
        path[strcspn(path, "\n")] = '\0';
        struct file *known;
        HASH_FIND_STR(changes->files, path, known); /* Also proves that the path is plain. */
        if (known)
            add_candidate(changes, path, HINT_WRITABLE);
        if (known || !strstr(path, "../"))
            changes->mapped[changes->mapped_count++] = text_copy(path);
    }
    (void)fclose(maps);
}

/* Spares the walk in a session that has no files. The time counts only once its tick of the clock is over, since a
 * second change in that tick would leave it as it is. If the walk that follows finds a file, `occupied` overrules it.
 */
static bool is_still_empty(struct changes *changes) {
    struct stat info;
    int64_t now_ns = file_clock_ns(), known_ns = changes->empty_changed_ns;
    changes->empty_changed_ns = 0;
    if (changes->occupied || changes->unsearched || fstat(changes->workspace->fd, &info) < 0)
        return false;
    int64_t changed_ns = file_time_ns(info.st_ctim);
    changes->empty_changed_ns = changed_ns < now_ns ? changed_ns : 0;
    return known_ns && changed_ns == known_ns;
}

static void scan(struct changes *changes, pid_t mapper, struct change_list *list) {
    if (changes->events.fd < 0 && is_still_empty(changes))
        return;
    changes->list = list;
    changes->digest_budget = DIGEST_BUDGET_BYTES;
    if (changes->occupied && changes->may_watch)
        start_watching(changes);
    read_events(changes);
    changes->must_walk |= changes->events.fd < 0;
    changes->opened |= (changes->must_walk || image_is_open()) && changes->occupied;
    if (mapper && (changes->opened || changes->mapped_count)) {
        add_mapped_candidates(changes, mapper);
        changes->opened = false;
    }
    if (changes->must_walk)
        walk_all(changes);
    else
        examine_candidates(changes);
    FREE_TABLE(changes->candidates);
    changes->list = NULL;
}

void changes_begin(struct changes *changes) {
    scan(changes, 0, NULL);
    if (changes->occupied && changes->may_watch)
        scan(changes, 0, NULL); /* The workspace is no longer empty, so start watching it. */
    /* With times alone, a write in the same clock tick as the last would go unseen. The bound is for a clock that
     * stepped back. */
    for (int waits = 0; changes->events.fd < 0 && waits < 24 && file_clock_ns() <= changes->newest_ns; waits++)
        usleep(500);
    changes->newest_ns = 0;
    changes->began_ns = file_clock_ns();
}

/* Reads the pending events first, so that examining the file consumes them and a later scan does not report it. */
void changes_accept(struct changes *changes, const char *plain) {
    read_events(changes);
    changes->digest_budget = DIGEST_BUDGET_BYTES;
    examine_path(changes, plain);
}

void changes_collect(struct changes *changes, pid_t mapper, struct change_list *list) {
    scan(changes, mapper, list);
}

void change_list_clear(struct change_list *list) {
    while (list->count)
        free(list->paths[--list->count]);
    list->omitted = 0;
}

struct changes *changes_open(const struct workspace *workspace, bool use_inotify) {
    struct changes *changes = memory_zeroed(sizeof *changes);
    *changes = (struct changes){.workspace = workspace, .events = {.fd = -1}, .may_watch = use_inotify};
    return changes;
}

void changes_close(struct changes *changes) {
    FREE_TABLE(changes->files);
    while (changes->mapped_count)
        free(changes->mapped[--changes->mapped_count]);
    folder_events_close(&changes->events);
    free(changes);
}
