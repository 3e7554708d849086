#include "worker/guest/files/delivery.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/guest/files/attributes.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/files/places.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"

#define FILE_OVERHEAD_BYTES (6 * KIB) /* Its inode, and the rest of its last page. */

/* Both paths are plain. */
struct target {
    char *path;
    /* The temporary file, or NULL until writing begins. It is in the nearest existing folder above `path`, and so on
     * the same file system. */
    char *staged;
};

struct delivery {
    const struct workspace *root;
    const struct sandbox *sandbox; /* NULL unless it is a job's. */
    struct actor actor;
    bool concurrent;
    json_t *files;
    struct target *targets;
    size_t count, next;
    int fd; /* Of the next file, once it is begun. */
    mode_t mode;
    int64_t offset;
    char tag[17];
    json_t *made; /* The folders made for it, outermost first. */
    bool committed;
};

static void act_as_user(const struct delivery *delivery) {
    if (delivery->sandbox)
        sandbox_act_as(delivery->sandbox, &delivery->actor.user);
}

static void stop_acting(const struct delivery *delivery) {
    if (delivery->sandbox)
        sandbox_act_as_own_user(delivery->sandbox);
}

static int fail(const struct delivery *delivery, size_t index, struct failure *failure) {
    return failure_from_errno(failure, value_get_text(json_array_get(delivery->files, index), "path"));
}

/* Returns 1 and fills *info if the target exists, 0 if it does not, or -1 with errno if no file can be written
 * there. */
static int check_target(const struct workspace *root, const char *plain, struct stat *info) {
    const char *name;
    scoped_fd int parent = workspace_open_parent(root, plain, &name);
    if (parent < 0)
        return errno == ENOENT ? 0 : -1;
    if (fstatat(parent, name, info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? faccessat(parent, ".", W_OK, AT_EACCESS) : -1;
    if (S_ISDIR(info->st_mode) || S_ISCHR(info->st_mode) || S_ISBLK(info->st_mode))
        return errno = S_ISDIR(info->st_mode) ? EISDIR : ENXIO, -1;
    return faccessat(parent, ".", W_OK, AT_EACCESS) < 0 ? -1 : 1;
}

static int find_targets(struct delivery *delivery, struct failure *failure) {
    while (delivery->count < json_array_size(delivery->files)) {
        struct place place;
        const json_t *path = value_get(json_array_get(delivery->files, delivery->count), "path");
        if ((delivery->sandbox ? place_find(delivery->sandbox, &delivery->actor, path, true, &place, failure)
                               : workspace_resolve(delivery->root, path, true, place.plain, failure)) < 0)
            return -1;
        if (check_target(delivery->root, place.plain, &(struct stat){0}) < 0)
            return fail(delivery, delivery->count, failure);
        delivery->targets[delivery->count++].path = text_copy(place.plain);
    }
    return 0;
}

static struct delivery *start(const struct delivery *draft, struct failure *failure) {
    struct delivery *delivery = memory_zeroed(sizeof *delivery);
    *delivery = *draft;
    json_incref(delivery->files);
    delivery->fd = -1;
    delivery->made = must(json_array());
    delivery->targets = memory_zeroed(json_array_size(delivery->files) * sizeof *delivery->targets);
    random_hex(delivery->tag, sizeof delivery->tag - 1);
    act_as_user(delivery);
    int found = find_targets(delivery, failure);
    stop_acting(delivery);
    if (found == 0)
        return delivery;
    delivery_close(delivery);
    return NULL;
}

struct delivery *delivery_open(const struct workspace *root, json_t *files, struct failure *failure) {
    return start(&(struct delivery){.root = root, .files = files}, failure);
}

struct delivery *delivery_open_for_job(const struct sandbox *sandbox, const json_t *body, struct failure *failure) {
    struct delivery draft = {.root = workspace_top(),
                             .sandbox = sandbox,
                             .concurrent = value_get_flag(body, "concurrent"),
                             .files = value_get(body, "files")};
    if (actor_find(sandbox, body, &draft.actor, failure) < 0)
        return NULL;
    return start(&draft, failure);
}

static int create_staged(struct delivery *delivery, struct target *target) {
    for (size_t len = strlen(target->path);;) {
        const char *slash = memrchr(target->path, '/', len), *name;
        len = slash ? (size_t)(slash - target->path) : 0;
        free(target->staged);
        target->staged = text_format("%.*s" WORKSPACE_STAGING_PREFIX "%s-%zu", (int)len + (slash != NULL), target->path,
                                     delivery->tag, delivery->next);
        scoped_fd int parent = workspace_open_parent(delivery->root, target->staged, &name);
        if (parent >= 0)
            return openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (errno != ENOENT || !slash)
            return -1;
    }
}

/* A file that replaces another takes its mode, and its owner if the job names none and the user may give it away. */
static int begin_file(struct delivery *delivery) {
    struct target *target = &delivery->targets[delivery->next];
    struct stat replaced;
    bool replaces = check_target(delivery->root, target->path, &replaced) > 0;
    delivery->mode = replaces ? replaced.st_mode : 0644;
    delivery->offset = 0;
    delivery->fd = create_staged(delivery, target);
    json_t *attributes = value_get(json_array_get(delivery->files, delivery->next), "attributes");
    if (delivery->fd < 0 || attributes_set_all(delivery->fd, attributes) < 0)
        return -1;
    if (delivery->actor.has_owner)
        return actor_give(&delivery->actor, delivery->fd, "");
    return replaces && fchown(delivery->fd, replaced.st_uid, replaced.st_gid) < 0 && errno != EPERM && errno != EINVAL
               ? -1
               : 0;
}

static int append(struct delivery *delivery, const json_t *data, bool last, struct failure *failure) {
    size_t len;
    const char *bytes = value_bytes(data, &len);
    bool fits = (file_is_in_memory(delivery->fd) ? headroom_take : disk_take)(len + FILE_OVERHEAD_BYTES);
    if ((fits ? io_write_all(delivery->fd, bytes, len) : (errno = ENOSPC, -1)) < 0)
        return fail(delivery, delivery->next, failure);
    delivery->offset += (int64_t)len;
    if (!last)
        return 1;
    mode_t mode = (mode_t)value_get_int(json_array_get(delivery->files, delivery->next), "mode", delivery->mode);
    if (fchmod(delivery->fd, mode & 0777) < 0)
        return fail(delivery, delivery->next, failure);
    close_fd(&delivery->fd);
    delivery->next++;
    return 1;
}

/* Makes the target's missing folders. Only folders below the one that holds the staged file can be missing. */
static int make_folders(struct delivery *delivery, const struct target *target) {
    const char *end = strrchr(target->staged, '/');
    for (const char *slash = target->path + (end ? end - target->staged + 1 : 0); (slash = strchr(slash, '/'));
         slash++) {
        scoped_text char *folder = memory_copy(target->path, (size_t)(slash - target->path));
        const char *name;
        scoped_fd int parent = workspace_open_parent(delivery->root, folder, &name);
        bool made = parent >= 0 && mkdirat(parent, name, 0755) == 0;
        if (made)
            json_array_append_new(delivery->made, json_string_nocheck(folder));
        if (made ? actor_give(&delivery->actor, parent, name) < 0 : parent < 0 || errno != EEXIST)
            return -1;
    }
    return 0;
}

/* For a file that an engine mounts by itself, such as /etc/hosts, which nothing can replace. */
static int copy_in_place(const struct workspace *root, const struct target *target) {
    struct stat info;
    scoped_fd int from = workspace_open_file(root, target->staged, &info);
    scoped_fd int to = from < 0 ? -1 : workspace_open(root, target->path, O_WRONLY | O_TRUNC);
    ssize_t copied = to < 0 ? -1 : 1;
    while (copied > 0)
        copied = sendfile(to, from, NULL, MIB);
    return (int)copied;
}

static int give_name(const struct workspace *root, const struct target *target) {
    const char *staged_name, *name;
    scoped_fd int from = workspace_open_parent(root, target->staged, &staged_name);
    scoped_fd int to = from < 0 ? -1 : workspace_open_parent(root, target->path, &name);
    if (to < 0)
        return -1;
    if (renameat(from, staged_name, to, name) == 0)
        return 0;
    return errno != EBUSY || copy_in_place(root, target) < 0 ? -1 : unlinkat(from, staged_name, 0);
}

/* All that can fail for a reason of the user's comes before the first rename. */
static int commit(struct delivery *delivery, struct failure *failure) {
    for (size_t i = 0; i < delivery->count; i++)
        if (make_folders(delivery, &delivery->targets[i]) < 0)
            return fail(delivery, i, failure);
    for (size_t i = 0; i < delivery->count; i++)
        if (check_target(delivery->root, delivery->targets[i].path, &(struct stat){0}) < 0)
            return fail(delivery, i, failure);
    for (size_t i = 0; i < delivery->count; i++) {
        if (give_name(delivery->root, &delivery->targets[i]) < 0)
            return fail(delivery, i, failure);
        const char *plain =
            delivery->concurrent ? place_in_workdir(delivery->sandbox, delivery->targets[i].path) : NULL;
        if (plain)
            changes_accept(delivery->sandbox->changes, plain);
    }
    delivery->committed = true;
    return 1;
}

static int advance(struct delivery *delivery, struct failure *failure) {
    while (delivery->next < delivery->count) {
        const json_t *file = json_array_get(delivery->files, delivery->next);
        if (delivery->fd < 0 && begin_file(delivery) < 0)
            return fail(delivery, delivery->next, failure);
        if (value_get_text(file, "uri"))
            return 0;
        if (append(delivery, value_get(file, value_get(file, "text") ? "text" : "data"), true, failure) < 0)
            return -1;
    }
    return commit(delivery, failure);
}

int delivery_advance(struct delivery *delivery, struct failure *failure) {
    act_as_user(delivery);
    int outcome = advance(delivery, failure);
    stop_acting(delivery);
    return outcome;
}

static json_t *source(const struct delivery *delivery) {
    assert(delivery->next < delivery->count);
    return value_get(json_array_get(delivery->files, delivery->next), "uri");
}

json_t *delivery_request(const struct delivery *delivery) {
    return value_pack("{sssOsIsI}", "type", "input", "source", source(delivery), "offset", (json_int_t)delivery->offset,
                      "length", (json_int_t)MIB);
}

void delivery_restart_file(struct delivery *delivery) {
    if (ftruncate(delivery->fd, 0) == 0 && lseek(delivery->fd, 0, SEEK_SET) == 0)
        delivery->offset = 0;
}

int delivery_feed(struct delivery *delivery, const json_t *frame, struct failure *failure) {
    if (!json_equal(source(delivery), value_get(frame, "source")) ||
        value_get_int(frame, "offset", -1) != delivery->offset)
        return 0;
    if (value_get(frame, "error"))
        return failure_from_map(failure, value_get(frame, "error"));
    if (value_get_flag(frame, "executable"))
        delivery->mode |= (delivery->mode & 0444) >> 2; /* Whoever may read the file may execute it. */
    act_as_user(delivery);
    int outcome = append(delivery, value_get(frame, "data"), value_get_flag(frame, "eof"), failure);
    stop_acting(delivery);
    return outcome;
}

static void remove_path(const struct workspace *root, const char *plain, int flags) {
    const char *name;
    scoped_fd int parent = workspace_open_parent(root, plain, &name);
    if (parent >= 0)
        unlinkat(parent, name, flags);
}

void delivery_close(struct delivery *delivery) {
    if (!delivery)
        return;
    close_fd(&delivery->fd);
    act_as_user(delivery);
    for (struct target *target = delivery->targets; target < delivery->targets + delivery->count; target++) {
        if (!delivery->committed && target->staged)
            remove_path(delivery->root, target->staged, 0);
        free(target->path);
        free(target->staged);
    }
    for (size_t i = json_array_size(delivery->made); i-- > 0 && !delivery->committed;)
        remove_path(delivery->root, json_string_value(json_array_get(delivery->made, i)), AT_REMOVEDIR);
    stop_acting(delivery);
    json_decref(delivery->made);
    json_decref(delivery->files);
    free(delivery->targets);
    free(delivery);
}
