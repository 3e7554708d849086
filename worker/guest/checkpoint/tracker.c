#include "worker/guest/checkpoint/tracker.h"

#include <fcntl.h>

#include "common/base/memory.h"
#include "worker/guest/files/folder_events.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/starvation.h"

#define ENTRY_BYTES 256    /* What a name costs to remember, beyond its length. */
#define MAX_UNCHANGED 2048 /* Folders. An image that is no overlay would otherwise use up the watches. */
#define UNSETTLED_TIME (-1)

enum name_state {
    NAME_CHANGED, /* The name refers to the same file as at the last update, or to a renamed file. */
    NAME_CREATED, /* It was made since, perhaps as a hard link. */
    NAME_REMOVED,
};

struct tracker {
    char *top_path, *ignored;
    struct workspace top;
    struct folder_events events;
    struct tracked_changes changes;
    json_t *unchanged; /* The keys are the watched folders that were as the image has them. */
    json_t *polled;    /* By a folder's path: {time, children}, its change time and its unwatched folders. */

    /* From the events. */
    json_t *names;        /* A name_state by "WATCH/NAME", which stays true when a folder moves. */
    uint32_t move_cookie; /* The cookie of a created name's rename whose IN_MOVED_TO has yet to come, or 0. */
    bool have_folders_changed, has_folder_moved;
};

void file_set_add(json_t *set, dev_t device, ino_t inode) {
    const uint64_t key[] = {device, inode};
    json_object_setn_nocheck(set, (const char *)key, sizeof key, json_true());
}

bool file_set_has(const json_t *set, const struct stat *info) {
    const uint64_t key[] = {info->st_dev, info->st_ino};
    return json_object_getn(set, (const char *)key, sizeof key);
}

struct tracker *tracker_open(const char *top, const char *ignored) {
    struct tracker *tracker = memory_zeroed(sizeof *tracker);
    *tracker = (struct tracker){.top_path = text_copy(top),
                                .changes = {.paths = must(json_object()), .files = must(json_object())},
                                .unchanged = must(json_object()),
                                .polled = must(json_object()),
                                .names = must(json_object())};
    tracker->top = (struct workspace){tracker->top_path, open(top, O_PATH | O_DIRECTORY | O_CLOEXEC)};
    text_replace(&tracker->ignored, ignored ? path_below(top, ignored) : NULL);
    folder_events_open(&tracker->events, FOLDER_CHANGES);
    return tracker;
}

void tracker_close(struct tracker *tracker) {
    folder_events_close(&tracker->events);
    close_fd(&tracker->top.fd);
    json_decref(tracker->changes.paths);
    json_decref(tracker->changes.files);
    json_decref(tracker->unchanged);
    json_decref(tracker->polled);
    json_decref(tracker->names);
    free(tracker->top_path);
    free(tracker->ignored);
    free(tracker);
}

const struct tracked_changes *tracker_changes(const struct tracker *tracker) {
    return &tracker->changes;
}

static bool is_ignored(const struct tracker *tracker, const char *plain) {
    return tracker->ignored && strcmp(plain, tracker->ignored) == 0;
}

/* A name that was created and is gone again may have been a hard link through which another file was changed. So the
 * tracker follows a created name through renames, and asks for a walk if the name is deleted or replaced. */
static enum name_state next_state(struct tracker *tracker, enum name_state state, const struct inotify_event *event) {
    bool *must_walk = &tracker->changes.must_walk;
    if (event->mask & IN_CREATE)
        return NAME_CREATED;
    if (event->mask & IN_MOVED_TO) {
        *must_walk |= state == NAME_CREATED;
        bool is_created = event->cookie == tracker->move_cookie;
        tracker->move_cookie = is_created ? 0 : tracker->move_cookie;
        return is_created ? NAME_CREATED : NAME_CHANGED;
    }
    if (!(event->mask & (IN_DELETE | IN_MOVED_FROM)))
        return state;
    if (state != NAME_CHANGED) { /* A name that seems removed already was exchanged with another name. */
        *must_walk |= !event->cookie || tracker->move_cookie; /* A deletion has no cookie. */
        tracker->move_cookie = event->cookie;
    }
    return NAME_REMOVED;
}

static void note_event(void *arg, const struct watched_folder *folder, const struct inotify_event *event) {
    struct tracker *tracker = arg;
    if (event->mask & IN_ISDIR || !event->len) {
        scoped_text char *path = watched_folder_join(folder, event->len ? event->name : "");
        tracker->have_folders_changed |= !is_ignored(tracker, path);
        tracker->has_folder_moved |= (event->mask & IN_MOVE) != 0;
        return;
    }
    /* A folder that matched the image is archived differently once its entries change. */
    tracker->have_folders_changed |= json_object_get(tracker->unchanged, folder->path) != NULL;
    scoped_text char *key = text_format("%d/%s", event->wd, event->name);
    const json_t *state = json_object_get(tracker->names, key);
    if (state || headroom_take(ENTRY_BYTES + event->len))
        json_object_set_new_nocheck(
            tracker->names, key, json_integer(next_state(tracker, (enum name_state)json_integer_value(state), event)));
    else
        tracker->changes.has_lost_events = tracker->have_folders_changed = true;
}

static void read_events(struct tracker *tracker) {
    if (!folder_events_read(&tracker->events, note_event, tracker))
        tracker->changes.has_lost_events = tracker->have_folders_changed = true;
}

static void poll_parent(struct tracker *tracker, const char *plain, const char *name) {
    size_t prefix_len = strlen(plain) - strlen(name);
    scoped_text char *parent = prefix_len ? memory_copy(plain, prefix_len - 1) : text_copy(".");
    if (!json_object_get(tracker->polled, parent))
        json_object_set_new_nocheck(tracker->polled, parent, value_pack("{sis[]}", "time", UNSETTLED_TIME, "children"));
    json_array_append_new(value_get(json_object_get(tracker->polled, parent), "children"), json_string_nocheck(plain));
}

/* Whether a change has reached a folder that is not watched. */
static bool is_copied_up(struct tracker *tracker) {
    int64_t now_ns = file_clock_ns();
    const char *parent;
    json_t *polled;
    json_object_foreach (tracker->polled, parent, polled) {
        struct stat info;
        if (fstatat(tracker->top.fd, parent, &info, AT_SYMLINK_NOFOLLOW) < 0)
            return true;
        int64_t changed_ns = file_time_ns(info.st_ctim);
        json_t *time = value_get(polled, "time"), *children = value_get(polled, "children");
        if (changed_ns == json_integer_value(time))
            continue;
        json_integer_set(time, changed_ns < now_ns ? changed_ns : UNSETTLED_TIME);
        for (size_t i = 0; i < json_array_size(children); i++) {
            const char *child = json_string_value(json_array_get(children, i));
            if (fstatat(tracker->top.fd, child, &info, AT_SYMLINK_NOFOLLOW) < 0 || !image_has_folder(&info))
                return true;
        }
    }
    return false;
}

static bool watch_folder(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    struct tracker *tracker = arg;
    scoped_text char *path = text_format("/%s", plain);
    enum difference difference = image_compare(path, info, DIFFERENCE_CHANGED);
    if (json_object_size(tracker->unchanged) > MAX_UNCHANGED ||
        (difference <= DIFFERENCE_BELOW && !headroom_take(ENTRY_BYTES + strlen(plain))))
        folder_events_close(&tracker->events);
    if (tracker->events.fd < 0 || is_ignored(tracker, plain))
        return false;
    if (difference == DIFFERENCE_NONE) {
        if (image_has_folder(info))
            poll_parent(tracker, plain, name);
        return false;
    }
    if (difference == DIFFERENCE_BELOW)
        json_object_set_nocheck(tracker->unchanged, plain, json_true());
    bool is_watched = folder_events_add(&tracker->events, parent_fd, name, plain);
    tracker->changes.is_watching &= is_watched || errno == ENOENT;
    return is_watched;
}

/* The events of a file that is mounted by itself, as /etc/hosts is, do not reach its folder. */
static void watch_mounted_files(struct tracker *tracker) {
    for (size_t i = 1; image_mount(i); i++) {
        const char *plain = path_below(tracker->top.path, image_mount(i));
        struct stat info;
        if (fstatat(tracker->top.fd, plain, &info, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(info.st_mode) &&
            !folder_events_add(&tracker->events, tracker->top.fd, plain, plain))
            tracker->changes.is_watching = false;
    }
}

/* Adds the watches for the whole mount. The walk may miss a folder that moves meanwhile. A folder that is created
 * meanwhile causes an event, which the next update reads. */
static void watch_all(struct tracker *tracker) {
    struct tracked_changes *changes = &tracker->changes;
    json_object_clear(tracker->unchanged);
    json_object_clear(tracker->polled);
    tracker->have_folders_changed = tracker->has_folder_moved = false;
    changes->must_walk = changes->is_watching = true;
    folder_events_add(&tracker->events, tracker->top.fd, ".", "");
    int unsearched = workspace_walk_folders(&tracker->top, "", watch_folder, tracker);
    watch_mounted_files(tracker);
    folder_events_drop_unseen(&tracker->events);
    read_events(tracker);
    changes->is_watching &= !unsearched && !tracker->has_folder_moved && tracker->events.fd >= 0;
}

static void find_file(struct tracker *tracker, const char *key, enum name_state state) {
    struct tracked_changes *changes = &tracker->changes;
    char *slash;
    const struct watched_folder *folder = folder_events_find(&tracker->events, (int)strtol(key, &slash, 10));
    if (!folder) /* It has been removed, which needs a walk anyway. */
        return;
    scoped_text char *plain = watched_folder_join(folder, slash + 1);
    scoped_text char *path = text_format("%s/%s", tracker->top.path[1] ? tracker->top.path : "", plain);
    json_object_set_nocheck(changes->paths, path, json_true());
    struct stat info;
    if (fstatat(tracker->top.fd, plain, &info, AT_SYMLINK_NOFOLLOW) == 0) {
        file_set_add(changes->files, info.st_dev, info.st_ino);
        changes->must_walk |= info.st_nlink > 1;
    } else if (state != NAME_REMOVED) { /* The file is nameless or just unlinked, or its folder just moved. */
        changes->must_walk = true;
        changes->has_lost_events |=
            errno != ENOENT || (*folder->path && fstatat(tracker->top.fd, folder->path, &info, 0) < 0);
    }
}

void tracker_update(struct tracker *tracker) {
    struct tracked_changes *changes = &tracker->changes;
    json_object_clear(changes->paths);
    json_object_clear(changes->files);
    changes->must_walk = false;
    changes->has_lost_events = !changes->is_watching;
    if (tracker->events.fd < 0)
        return;
    read_events(tracker);
    if (changes->has_lost_events || tracker->have_folders_changed || is_copied_up(tracker))
        watch_all(tracker);
    changes->must_walk |= tracker->move_cookie != 0;
    tracker->move_cookie = 0;
    const char *key;
    json_t *state;
    json_object_foreach (tracker->names, key, state) {
        starvation_check();
        find_file(tracker, key, (enum name_state)json_integer_value(state));
    }
    json_object_clear(tracker->names);
}
