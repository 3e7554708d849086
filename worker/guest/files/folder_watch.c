#include "worker/guest/files/folder_watch.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/guest/files/entries.h"
#include "worker/guest/files/places.h"
#include "worker/guest/process/headroom.h"

#define WATCHED (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF)
#define READ_BYTES (16 * KIB)
/* The most that one read gives, since a folder that is moved in can hold any number of files. */
#define LINES_MAX_BYTES MIB
#define FOLDER_OVERHEAD_BYTES 256

struct folder_watch {
    const struct sandbox *sandbox;
    struct user user;
    char *plain;
    bool recursive, details;
    int fd, top_id;
    json_t *folders;          /* Their paths below the top, by inotify's id. */
    uint32_t delivery_cookie; /* Of the latest move of a staged file. */

    /* During one call. */
    struct buffer *out; /* NULL while it is being opened. */
    struct describer describer;
    bool is_full, missed; /* A folder could not be watched; an event was left out. */
};

static char *join(const char *folder, const char *name) {
    return text_format("%s%s%s", folder, *folder && *name ? "/" : "", name);
}

static bool is_staged(const char *name) {
    return strncmp(name, WORKSPACE_STAGING_PREFIX, strlen(WORKSPACE_STAGING_PREFIX)) == 0;
}

/* Takes line. */
static void append_line(struct folder_watch *watch, json_t *line) {
    codec_encode(ENCODING_JSON, line, watch->out);
    buffer_append(watch->out, "\n", 1);
    json_decref(line);
}

static void report(struct folder_watch *watch, const char *event, const char *below) {
    if (watch->out->len > LINES_MAX_BYTES) {
        watch->missed = true;
        return;
    }
    scoped_text char *plain = join(watch->plain, below);
    const char *shown = *below ? below : ".";
    bool is_gone = strcmp(event, "remove") == 0 || strcmp(event, "rename") == 0;
    append_line(watch, value_pack("{sssoso*}", "event", event, "path", value_text(shown, strlen(shown)), "entry",
                                  watch->details && !is_gone ? entry_look_up(&watch->describer, shown, plain) : NULL));
}

/* Returns its id, or -1 with errno. */
static int add_folder(struct folder_watch *watch, int parent_fd, const char *name, const char *below) {
    if (json_object_size(watch->folders) >= FOLDER_WATCH_MAX_FOLDERS ||
        !headroom_take(strlen(below) + FOLDER_OVERHEAD_BYTES))
        return errno = ENOSPC, -1;
    scoped_text char *place = text_format("/proc/self/fd/%d/%s", parent_fd, name);
    int id = inotify_add_watch(watch->fd, place, WATCHED | IN_ONLYDIR | IN_DONT_FOLLOW | IN_EXCL_UNLINK);
    if (id < 0)
        return -1;
    scoped_text char *key = text_format("%d", id);
    json_object_set_new(watch->folders, key, json_string_nocheck(below));
    return id;
}

/* Reports the entries that a new folder already holds, since they had no events of their own. A folder that is gone or
 * locked is skipped. */
static bool visit(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    struct folder_watch *watch = arg;
    const char *below = *watch->plain ? path_below(watch->plain, plain) : plain;
    if (watch->out && !is_staged(name)) {
        report(watch, "create", below);
        if (S_ISREG(info->st_mode) && info->st_size)
            report(watch, "write", below);
    }
    if (!S_ISDIR(info->st_mode) || watch->is_full)
        return false;
    bool added = add_folder(watch, parent_fd, name, below) >= 0;
    watch->is_full |= !added && errno == ENOSPC;
    return added;
}

static int add_tree(struct folder_watch *watch, const char *below) {
    const char *name;
    scoped_text char *plain = join(watch->plain, below);
    scoped_fd int parent = workspace_open_parent(workspace_top(), plain, &name);
    int id = parent < 0 ? -1 : add_folder(watch, parent, name, below);
    watch->is_full |= id < 0 && errno == ENOSPC;
    if (id >= 0 && watch->recursive)
        (watch->out ? workspace_walk : workspace_walk_folders)(workspace_top(), plain, visit, watch);
    return id;
}

static void drop_tree(struct folder_watch *watch, const char *below) {
    const char *key;
    json_t *path;
    void *next;
    json_object_foreach_safe (watch->folders, next, key, path) {
        if (!path_below(below, json_string_value(path)))
            continue;
        inotify_rm_watch(watch->fd, (int)strtol(key, NULL, 10));
        json_object_del(watch->folders, key);
    }
}

static int start(struct folder_watch *watch, const struct actor *actor, const json_t *path, struct failure *failure) {
    struct place place;
    if (place_find(watch->sandbox, actor, path, true, &place, failure) < 0)
        return -1;
    watch->plain = text_copy(place.plain);
    scoped_fd int fd = workspace_open(workspace_top(), place.plain, O_PATH | O_DIRECTORY);
    if (fd < 0 || (file_is_of_kernel(fd) && (errno = WORKSPACE_KERNEL_ERRNO)))
        return failure_from_errno(failure, json_string_value(path));
    if ((watch->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) < 0)
        return failure_set(failure, "error", "FileError", "cannot watch: %s (see fs.inotify.max_user_instances)",
                           strerror(errno));
    watch->top_id = add_tree(watch, "");
    if (watch->is_full)
        return failure_set(failure, "error", "TooManyFiles",
                           "path '%.300s' has over %d folders, or more than fs.inotify.max_user_watches leaves",
                           json_string_value(path), FOLDER_WATCH_MAX_FOLDERS);
    return watch->top_id < 0 ? failure_from_errno(failure, json_string_value(path)) : 0;
}

struct folder_watch *folder_watch_open(const struct sandbox *sandbox, const json_t *body, struct failure *failure) {
    struct actor actor;
    if (actor_find(sandbox, body, &actor, failure) < 0)
        return NULL;
    struct folder_watch *watch = memory_zeroed(sizeof *watch);
    *watch = (struct folder_watch){.sandbox = sandbox,
                                   .user = actor.user,
                                   .recursive = value_get_flag(body, "recursive"),
                                   .details = value_get_flag(body, "details"),
                                   .fd = -1,
                                   .folders = must(json_object())};
    sandbox_act_as(sandbox, &watch->user);
    int started = start(watch, &actor, value_get(body, "path"), failure);
    sandbox_act_as_own_user(sandbox);
    if (started == 0)
        return watch;
    folder_watch_close(watch);
    return NULL;
}

int folder_watch_fd(const struct folder_watch *watch) {
    return watch->fd;
}

json_t *folder_watch_path(const struct folder_watch *watch) {
    scoped_text char *path = text_format("/%s", watch->plain);
    return value_text(path, strlen(path));
}

static const char *event_name(uint32_t mask) {
    if (mask & (IN_CREATE | IN_MOVED_TO))
        return "create";
    if (mask & (IN_DELETE | IN_DELETE_SELF | IN_UNMOUNT))
        return "remove";
    return mask & (IN_MOVED_FROM | IN_MOVE_SELF) ? "rename" : mask & IN_MODIFY ? "write" : "chmod";
}

/* A job's file is written under a hidden name and then renamed. It is reported as if it had been written in place. */
static void take_change(struct folder_watch *watch, const struct inotify_event *event, const char *folder) {
    if (is_staged(event->name)) {
        watch->delivery_cookie = event->cookie;
        return;
    }
    scoped_text char *below = join(folder, event->name);
    report(watch, event_name(event->mask), below);
    if (event->mask & IN_MOVED_TO && event->cookie == watch->delivery_cookie) {
        report(watch, "chmod", below);
        report(watch, "write", below);
    }
    if (watch->recursive && event->mask & IN_ISDIR && event->mask & IN_MOVED_FROM)
        drop_tree(watch, below);
    else if (watch->recursive && event->mask & IN_ISDIR && event->mask & (IN_CREATE | IN_MOVED_TO))
        add_tree(watch, below);
}

/* After inotify has dropped events, watches any folders that were made meanwhile, but does not report their
 * contents. */
static void take_overflow(struct folder_watch *watch) {
    struct buffer *out = watch->out;
    watch->out = NULL;
    add_tree(watch, "");
    watch->out = out;
    watch->missed = true;
}

/* Returns false if the top folder has gone. Events about a subfolder itself are ignored, since its parent's watch
 * reports them too. */
static bool take_event(struct folder_watch *watch, const struct inotify_event *event) {
    scoped_text char *key = text_format("%d", event->wd);
    const char *folder = json_string_value(json_object_get(watch->folders, key));
    if (event->mask & IN_Q_OVERFLOW) {
        take_overflow(watch);
    } else if (event->mask & IN_IGNORED) {
        json_object_del(watch->folders, key);
        return event->wd != watch->top_id;
    } else if (folder && event->len) {
        take_change(watch, event, folder);
    } else if (event->wd == watch->top_id) {
        report(watch, event_name(event->mask), "");
        return event->mask & IN_ATTRIB;
    }
    return true;
}

bool folder_watch_read(struct folder_watch *watch, struct buffer *out) {
    _Alignas(struct inotify_event) char events[READ_BYTES];
    ssize_t len = read(watch->fd, events, sizeof events);
    scoped_json json_t *names = must(json_object());
    watch->describer = (struct describer){watch->sandbox, names};
    watch->out = out;
    watch->is_full = watch->missed = false;
    bool lives = true;
    sandbox_act_as(watch->sandbox, &watch->user);
    for (ssize_t at = 0; lives && at < len;) {
        const struct inotify_event *event = (const struct inotify_event *)(events + at);
        lives = take_event(watch, event);
        at += (ssize_t)(sizeof *event + event->len);
    }
    sandbox_act_as_own_user(watch->sandbox);
    if (watch->is_full || watch->missed)
        append_line(watch, value_pack("{ssss}", "event", "overflow", "path", "."));
    watch->out = NULL;
    watch->describer.names = NULL;
    return lives;
}

void folder_watch_close(struct folder_watch *watch) {
    if (!watch)
        return;
    close_fd(&watch->fd);
    json_decref(watch->folders);
    free(watch->plain);
    free(watch);
}
