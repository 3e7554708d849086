#include "worker/guest/files/delivery.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"

#define HIDDEN_NAME_SIZE 64
#define FILE_OVERHEAD_BYTES (6 * KIB) /* Its inode, and the rest of its last page. */

struct delivery {
    const struct workspace *root;
    json_t *files;
    char **targets; /* Plain. */
    size_t count, next;
    int fd; /* Of the next file, once it is begun. */
    int64_t offset;
    char tag[17];
    json_t *made; /* The folders made for it, outermost first. */
    bool committed;
};

static const char *hidden_name(const struct delivery *delivery, size_t index, char name[HIDDEN_NAME_SIZE]) {
    (void)snprintf(name, HIDDEN_NAME_SIZE, ".sandfleet-%s-%zu", delivery->tag, index);
    return name;
}

/* Fails with errno if a file could not take this name. */
static int check_target(const struct workspace *root, const char *plain, mode_t *mode) {
    const char *name;
    struct stat info;
    scoped_fd int parent = workspace_open_parent(root, plain, &name);
    if (parent < 0)
        return errno == ENOENT ? 0 : -1;
    if (faccessat(parent, ".", W_OK, AT_EACCESS) < 0)
        return -1;
    if (fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -1;
    if (mode)
        *mode = info.st_mode;
    return S_ISDIR(info.st_mode) ? (errno = EISDIR, -1) : 0;
}

struct delivery *delivery_open(const struct workspace *root, json_t *files, struct failure *failure) {
    struct delivery *delivery = memory_zeroed(sizeof *delivery);
    *delivery = (struct delivery){.root = root, .files = json_incref(files), .fd = -1, .made = must(json_array())};
    delivery->targets = (char **)memory_zeroed(json_array_size(files) * sizeof(char *));
    random_hex(delivery->tag, sizeof delivery->tag - 1);
    while (delivery->count < json_array_size(files)) {
        char plain[PATH_MAX];
        const json_t *path = value_get(json_array_get(files, delivery->count), "path");
        if (workspace_resolve(root, path, true, plain, failure) < 0 ||
            (check_target(root, plain, NULL) < 0 && failure_from_errno(failure, json_string_value(path)) < 0)) {
            delivery_close(delivery);
            return NULL;
        }
        delivery->targets[delivery->count++] = text_copy(plain);
    }
    return delivery;
}

static int begin_file(struct delivery *delivery) {
    char name[HIDDEN_NAME_SIZE];
    mode_t mode = 0644; /* Or that of the file it replaces. */
    check_target(delivery->root, delivery->targets[delivery->next], &mode);
    mode = (mode_t)value_get_int(json_array_get(delivery->files, delivery->next), "mode", mode) & 0777;
    delivery->offset = 0;
    delivery->fd = openat(delivery->root->fd, hidden_name(delivery, delivery->next, name),
                          O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return delivery->fd < 0 ? -1 : fchmod(delivery->fd, mode);
}

static int append(struct delivery *delivery, const json_t *data, bool last, struct failure *failure) {
    size_t len;
    const char *bytes = value_bytes(data, &len);
    if ((headroom_take(len + FILE_OVERHEAD_BYTES) ? io_write_all(delivery->fd, bytes, len) : (errno = ENOMEM, -1)) < 0)
        return failure_from_errno(failure, delivery->targets[delivery->next]);
    delivery->offset += (int64_t)len;
    if (last) {
        close_fd(&delivery->fd);
        delivery->next++;
    }
    return 1;
}

static int make_folders(struct delivery *delivery, const char *plain) {
    for (const char *slash = plain; (slash = strchr(slash, '/')); slash++) {
        scoped_text char *folder = memory_copy(plain, (size_t)(slash - plain));
        const char *name;
        scoped_fd int parent = workspace_open_parent(delivery->root, folder, &name);
        if (parent >= 0 && mkdirat(parent, name, 0755) == 0)
            json_array_append_new(delivery->made, json_string_nocheck(folder));
        else if (parent < 0 || errno != EEXIST)
            return -1;
    }
    return 0;
}

/* All that can fail for a reason of the user's comes before the first rename. */
static int commit(struct delivery *delivery, struct failure *failure) {
    for (size_t i = 0; i < delivery->count; i++)
        if (make_folders(delivery, delivery->targets[i]) < 0)
            return failure_from_errno(failure, delivery->targets[i]);
    for (size_t i = 0; i < delivery->count; i++)
        if (check_target(delivery->root, delivery->targets[i], NULL) < 0)
            return failure_from_errno(failure, delivery->targets[i]);
    for (size_t i = 0; i < delivery->count; i++) {
        char hidden[HIDDEN_NAME_SIZE];
        const char *name;
        scoped_fd int parent = workspace_open_parent(delivery->root, delivery->targets[i], &name);
        if (parent < 0 || renameat(delivery->root->fd, hidden_name(delivery, i, hidden), parent, name) < 0)
            return failure_from_errno(failure, delivery->targets[i]);
    }
    delivery->committed = true;
    return 1;
}

int delivery_advance(struct delivery *delivery, struct failure *failure) {
    while (delivery->next < delivery->count) {
        const json_t *file = json_array_get(delivery->files, delivery->next);
        if (delivery->fd < 0 && begin_file(delivery) < 0)
            return failure_from_errno(failure, delivery->targets[delivery->next]);
        if (value_get_text(file, "uri"))
            return 0;
        if (append(delivery, value_get(file, value_get(file, "text") ? "text" : "data"), true, failure) < 0)
            return -1;
    }
    return commit(delivery, failure);
}

static json_t *source(const struct delivery *delivery) {
    assert(delivery->next < delivery->count);
    return value_get(json_array_get(delivery->files, delivery->next), "uri");
}

json_t *delivery_request(const struct delivery *delivery) {
    return value_pack("{sssOsIsI}", "type", "input", "source", source(delivery), "offset", (json_int_t)delivery->offset,
                      "length", (json_int_t)MIB);
}

int delivery_feed(struct delivery *delivery, const json_t *frame, struct failure *failure) {
    if (!json_equal(source(delivery), value_get(frame, "source")) ||
        value_get_int(frame, "offset", -1) != delivery->offset)
        return 0;
    if (value_get(frame, "error"))
        return failure_from_map(failure, value_get(frame, "error"));
    return append(delivery, value_get(frame, "data"), value_get_flag(frame, "eof"), failure);
}

void delivery_close(struct delivery *delivery) {
    if (!delivery)
        return;
    close_fd(&delivery->fd);
    for (size_t i = 0; i < delivery->count; i++) {
        char name[HIDDEN_NAME_SIZE];
        if (!delivery->committed && i <= delivery->next)
            unlinkat(delivery->root->fd, hidden_name(delivery, i, name), 0);
        free(delivery->targets[i]);
    }
    for (size_t i = json_array_size(delivery->made); i-- > 0 && !delivery->committed;) {
        const char *name, *folder = json_string_value(json_array_get(delivery->made, i));
        scoped_fd int parent = workspace_open_parent(delivery->root, folder, &name);
        if (parent >= 0)
            unlinkat(parent, name, AT_REMOVEDIR);
    }
    json_decref(delivery->made);
    json_decref(delivery->files);
    free((void *)delivery->targets);
    free(delivery);
}
