/* Recreates folders from an archive's pieces during a restore. It checks each record, and writes nothing outside the
 * roots that it was given. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/files/attributes.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

struct level {
    int fd;
    bool is_kept;
    size_t path_len;
    struct dirent **entries; /* What the image has here, in order. Those that no record names are removed. */
    int count, next;
};

struct unpacker {
    const struct archive_root *roots, *root;
    struct level levels[ARCHIVE_MAX_DEPTH];
    size_t depth;
    struct buffer path; /* Of the latest entry, below the root. */
    int fd;             /* The open file. */
    uint64_t owner;     /* As in RECORD_OWNER. */
};

struct record {
    enum record_kind kind;
    mode_t mode;
    int64_t number;
    const char *text;
    size_t len;
};

struct unpacker *unpacker_open(const struct archive_root *roots) {
    struct unpacker *unpacker = memory_zeroed(sizeof *unpacker);
    unpacker->roots = roots;
    unpacker->fd = -1;
    buffer_reserve(&unpacker->path, 0);
    return unpacker;
}

static int malformed(struct error *err) {
    return error_set(err, ERROR_INVALID, "the archive is malformed");
}

static void times_of(const struct record *record, struct timespec times[2]) {
    int64_t seconds = record->number / 1000000000, rest = record->number % 1000000000;
    times[0] = times[1] = (struct timespec){seconds - (rest < 0), rest < 0 ? rest + 1000000000 : rest};
}

static struct level *current(struct unpacker *unpacker) {
    return &unpacker->levels[unpacker->depth - 1];
}

static void set_path(struct unpacker *unpacker, const char *name) {
    unpacker->path.len = current(unpacker)->path_len;
    buffer_printf(&unpacker->path, "/%s", name);
}

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **one, const struct dirent **other) {
    return strcmp((*one)->d_name, (*other)->d_name);
}

/* Takes fd, which may be -1. Fails with errno. */
static int enter(struct unpacker *unpacker, int fd, bool is_kept) {
    if (fd < 0)
        return -1;
    struct level *level = &unpacker->levels[unpacker->depth++];
    *level = (struct level){.fd = fd, .is_kept = is_kept, .path_len = unpacker->path.len};
    if (file_is_of_kernel(fd))
        return errno = EPERM, -1;
    if (unpacker->root->kind == ROOT_IMAGE && !is_kept)
        level->count = scandirat(fd, ".", &level->entries, is_child, by_name);
    return level->count < 0 ? -1 : 0;
}

static void leave(struct unpacker *unpacker) {
    struct level *level = &unpacker->levels[--unpacker->depth];
    close(level->fd);
    for (int i = 0; i < level->count; i++)
        free(level->entries[i]);
    free((void *)level->entries);
}

/* Removes the image's entries that sort before `name`, or all remaining entries if `name` is NULL. The archive skipped
 * them, which means that they were deleted. */
static int remove_until(struct unpacker *unpacker, const char *name, struct error *err) {
    for (struct level *level = current(unpacker); level->next < level->count; level->next++) {
        const char *entry = level->entries[level->next]->d_name;
        int order = name ? strcmp(entry, name) : -1;
        if (order > 0)
            break;
        set_path(unpacker, entry);
        if (order < 0 && !image_is_fixed(unpacker->path.data) && tree_remove(level->fd, entry) < 0 && errno != ENOENT)
            return error_errno(err, "remove %.200s", unpacker->path.data);
    }
    return 0;
}

static int open_root(struct unpacker *unpacker, const struct record *record, struct error *err) {
    for (const struct archive_root *root = unpacker->roots; root->name; root++) {
        if (strlen(root->name) != record->len || memcmp(root->name, record->text, record->len) != 0)
            continue;
        if (record->number != archive_version(root))
            return error_set(err, ERROR_INVALID, "the archive has version %lld, and this guest reads %d",
                             (long long)record->number, archive_version(root));
        mkdir(root->path, 0755);
        unpacker->root = root;
        unpacker->path.len = 0;
        int entered = enter(unpacker, open(root->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), false);
        return entered < 0 ? error_errno(err, "open %s", root->path) : 0;
    }
    return malformed(err);
}

/* Call before setting the mode, since chown clears the set-user-ID bit. An empty name means fd itself. */
static int set_owner(struct unpacker *unpacker, int fd, const char *name) {
    uint64_t owner = unpacker->owner;
    unpacker->owner = 0;
    if (unpacker->root->kind == ROOT_PLAIN)
        return 0;
    return fchownat(fd, name, (uid_t)(owner >> 32), (gid_t)owner, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
}

/* Ends a file or folder, and sets its owner, time and mode. These come last so that a read-only folder can be filled
 * first. A failure on the root is ignored, since the user may not own the root. */
static int end(struct unpacker *unpacker, const struct record *record, struct error *err) {
    scoped_fd int file = take_fd(&unpacker->fd);
    if (file < 0 && remove_until(unpacker, NULL, err) < 0)
        return -1;
    int fd = file >= 0 ? file : current(unpacker)->fd;
    struct timespec times[2];
    times_of(record, times);
    bool failed = (file >= 0 || !current(unpacker)->is_kept) &&
                  (set_owner(unpacker, fd, "") < 0 || futimens(fd, times) < 0 || fchmod(fd, record->mode) < 0);
    if (failed && (file >= 0 || unpacker->depth > 1))
        return error_errno(err, "set a file's owner, mode and time");
    unpacker->owner = 0;
    if (file < 0)
        leave(unpacker);
    return 0;
}

/* A file system that has no attributes should not cost the session its files. */
static int set_attribute(const struct unpacker *unpacker, const struct record *record, struct error *err) {
    scoped_text char *name = memory_copy(record->text, record->len);
    if (unpacker->root->kind == ROOT_PLAIN || strlen(name) == record->len)
        return malformed(err);
    if (attributes_set(unpacker->fd, name, name + strlen(name) + 1) < 0 && errno != ENOTSUP)
        return error_errno(err, "set a file's attribute");
    return 0;
}

static int extend(const struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (record->kind == RECORD_ATTRIBUTE)
        return set_attribute(unpacker, record, err);
    if (record->kind == RECORD_DATA)
        return io_write_all(unpacker->fd, record->text, record->len) < 0 ? error_errno(err, "write a file") : 0;
    if (record->kind != RECORD_HOLE || record->number < 0)
        return malformed(err);
    off_t size = lseek(unpacker->fd, record->number, SEEK_CUR);
    return size < 0 || ftruncate(unpacker->fd, size) < 0 ? error_errno(err, "extend a file") : 0;
}

static int link_to(struct unpacker *unpacker, const char *origin, const char *name) {
    scoped_text char *framed = text_format("/%s/", origin);
    if (strstr(framed, "/../") || strstr(framed, "//"))
        return errno = EINVAL, -1;
    const char *last;
    scoped_fd int parent = workspace_open_parent(&(struct workspace){.fd = unpacker->levels[0].fd}, origin, &last);
    return parent < 0 ? -1 : linkat(parent, last, current(unpacker)->fd, name, 0);
}

static int create_folder(struct unpacker *unpacker, const struct record *record, const char *name) {
    int parent = current(unpacker)->fd;
    if (record->kind == RECORD_FOLDER && mkdirat(parent, name, 0700) < 0 && errno != EEXIST)
        return -1;
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 && errno == ENOTDIR && record->kind == RECORD_FOLDER && unpacker->root->kind == ROOT_IMAGE)
        errno = EEXIST;
    return enter(unpacker, fd, record->kind == RECORD_KEPT_FOLDER);
}

/* A container engine mounts a few single files, such as /etc/hosts, which can only be written in place. If this engine
 * mounts such a file read-only, its saved content is discarded. */
static int create_file(struct unpacker *unpacker, const char *name) {
    int parent = current(unpacker)->fd;
    bool is_mounted = unpacker->root->kind == ROOT_IMAGE && image_is_fixed(unpacker->path.data);
    int flags = is_mounted ? O_TRUNC | O_NOFOLLOW | O_NONBLOCK : O_CREAT | O_EXCL;
    unpacker->fd = openat(parent, name, O_WRONLY | O_CLOEXEC | flags, 0600);
    if (unpacker->fd < 0 && is_mounted && errno == EROFS)
        unpacker->fd = memfd_create("unused", MFD_CLOEXEC);
    return unpacker->fd < 0 ? -1 : 0;
}

/* Fails with errno, which is EEXIST if something is in the way. Nothing is opened through a link. */
static int create(struct unpacker *unpacker, const struct record *record, const char *name, const char *target) {
    int parent = current(unpacker)->fd;
    struct timespec times[2];
    times_of(record, times);
    switch (record->kind) {
    case RECORD_KEPT:
        return 0;
    case RECORD_FOLDER:
    case RECORD_KEPT_FOLDER:
        return create_folder(unpacker, record, name);
    case RECORD_FILE:
        return create_file(unpacker, name);
    case RECORD_SYMLINK:
        if (symlinkat(target, parent, name) < 0 || set_owner(unpacker, parent, name) < 0)
            return -1;
        return utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
    case RECORD_HARD_LINK:
        return link_to(unpacker, target, name);
    case RECORD_PIPE:
        if (mkfifoat(parent, name, 0600) < 0 || set_owner(unpacker, parent, name) < 0 ||
            fchmodat(parent, name, record->mode, 0) < 0)
            return -1;
        return utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
    default:
        return errno = EINVAL, -1;
    }
}

static int add_entry(struct unpacker *unpacker, const struct record *record, struct error *err) {
    bool is_kept = record->kind == RECORD_KEPT || record->kind == RECORD_KEPT_FOLDER;
    bool is_folder = record->kind == RECORD_FOLDER || record->kind == RECORD_KEPT_FOLDER;
    if (record->len > NAME_MAX + PATH_MAX || (is_folder && unpacker->depth == ARCHIVE_MAX_DEPTH) ||
        (is_kept && unpacker->root->kind != ROOT_IMAGE))
        return malformed(err);
    scoped_text char *name = memory_copy(record->text, record->len);
    size_t len = strlen(name);
    if (strchr(name, '/') || (len <= 2 && strspn(name, ".") == len))
        return malformed(err);
    if (remove_until(unpacker, name, err) < 0)
        return -1;
    set_path(unpacker, name);
    const char *target = name + len + (len < record->len);
    int made = create(unpacker, record, name, target);
    /* Replace what is in the way: a file of the image, or a cache that a preloaded module left in the home folder. */
    if (made < 0 && errno == EEXIST && tree_remove(current(unpacker)->fd, name) == 0)
        made = create(unpacker, record, name, target);
    return made < 0 ? error_errno(err, "create %.200s", unpacker->path.data + 1) : 0;
}

static int apply(struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (!unpacker->depth)
        return record->kind == RECORD_ROOT ? open_root(unpacker, record, err) : malformed(err);
    if (record->kind == RECORD_OWNER) {
        unpacker->owner = (uint64_t)record->number;
        return unpacker->root->kind == ROOT_PLAIN ? malformed(err) : 0;
    }
    if (record->kind == RECORD_END)
        return end(unpacker, record, err);
    return unpacker->fd >= 0 ? extend(unpacker, record, err) : add_entry(unpacker, record, err);
}

int unpacker_feed(struct unpacker *unpacker, const char *piece, size_t len, struct error *err) {
    while (len) {
        struct record_head head;
        if (len < sizeof head)
            return malformed(err);
        memcpy(&head, piece, sizeof head);
        struct record record = {be16toh(head.kind), be16toh(head.mode) & 07777, (int64_t)be64toh(head.number),
                                piece + sizeof head, be32toh(head.len)};
        if (record.len > len - sizeof head)
            return malformed(err);
        if (apply(unpacker, &record, err) < 0)
            return -1;
        piece += sizeof head + record.len;
        len -= sizeof head + record.len;
    }
    return 0;
}

bool unpacker_is_whole(const struct unpacker *unpacker) {
    return !unpacker->depth;
}

void unpacker_close(struct unpacker *unpacker) {
    if (!unpacker)
        return;
    while (unpacker->depth)
        leave(unpacker);
    buffer_free(&unpacker->path);
    close_fd(&unpacker->fd);
    free(unpacker);
}
