/* Recreates folders from an archive's pieces during a restore. It checks each record, and writes nothing outside the
 * roots that it was given. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

struct unpacker {
    const struct archive_root *roots;
    int folders[ARCHIVE_MAX_DEPTH];
    size_t depth;
    int fd; /* The open file. */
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
    return unpacker;
}

static int malformed(struct error *err) {
    return error_set(err, ERROR_INVALID, "the archive is malformed");
}

static void times_of(const struct record *record, struct timespec times[2]) {
    int64_t seconds = record->number / 1000000000, rest = record->number % 1000000000;
    times[0] = times[1] = (struct timespec){seconds - (rest < 0), rest < 0 ? rest + 1000000000 : rest};
}

static int open_root(struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (record->number != ARCHIVE_VERSION)
        return error_set(err, ERROR_INVALID, "the archive has version %lld, and this guest reads %d",
                         (long long)record->number, ARCHIVE_VERSION);
    for (const struct archive_root *root = unpacker->roots; root->name; root++) {
        if (strlen(root->name) != record->len || memcmp(root->name, record->text, record->len) != 0)
            continue;
        mkdir(root->path, 0755);
        unpacker->folders[0] = open(root->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        unpacker->depth = unpacker->folders[0] >= 0;
        return unpacker->depth ? 0 : error_errno(err, "open %s", root->path);
    }
    return malformed(err);
}

/* Only now, so that a read-only folder could be filled. A root that is not the user's own stays as it is. */
static int end(struct unpacker *unpacker, const struct record *record, struct error *err) {
    scoped_fd int fd = unpacker->fd >= 0 ? take_fd(&unpacker->fd) : unpacker->folders[--unpacker->depth];
    struct timespec times[2];
    times_of(record, times);
    bool failed = futimens(fd, times) < 0 || fchmod(fd, record->mode) < 0;
    return failed && unpacker->depth ? error_errno(err, "set a file's mode and time") : 0;
}

static int extend(const struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (record->kind == RECORD_DATA)
        return io_write_all(unpacker->fd, record->text, record->len) < 0 ? error_errno(err, "write a file") : 0;
    if (record->kind != RECORD_HOLE || record->number < 0)
        return malformed(err);
    off_t size = lseek(unpacker->fd, record->number, SEEK_CUR);
    return size < 0 || ftruncate(unpacker->fd, size) < 0 ? error_errno(err, "extend a file") : 0;
}

static int link_to(const struct unpacker *unpacker, const char *origin, const char *name) {
    scoped_text char *framed = text_format("/%s/", origin);
    if (strstr(framed, "/../") || strstr(framed, "//"))
        return errno = EINVAL, -1;
    const char *last;
    scoped_fd int parent = workspace_open_parent(&(struct workspace){.fd = unpacker->folders[0]}, origin, &last);
    return parent < 0 ? -1 : linkat(parent, last, unpacker->folders[unpacker->depth - 1], name, 0);
}

/* Fails with errno. Nothing is opened through a link. */
static int create(struct unpacker *unpacker, const struct record *record, const char *name, const char *target) {
    int parent = unpacker->folders[unpacker->depth - 1];
    struct timespec times[2];
    times_of(record, times);
    switch (record->kind) {
    case RECORD_FOLDER:
        if (mkdirat(parent, name, 0700) < 0 && errno != EEXIST)
            return -1;
        unpacker->folders[unpacker->depth] = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        return unpacker->folders[unpacker->depth] < 0 ? -1 : (unpacker->depth++, 0);
    case RECORD_FILE:
        unpacker->fd = openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        return unpacker->fd < 0 ? -1 : 0;
    case RECORD_SYMLINK:
        return symlinkat(target, parent, name) < 0 ? -1 : utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
    case RECORD_HARD_LINK:
        return link_to(unpacker, target, name);
    case RECORD_PIPE:
        if (mkfifoat(parent, name, 0600) < 0 || fchmodat(parent, name, record->mode, 0) < 0)
            return -1;
        return utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
    default:
        return errno = EINVAL, -1;
    }
}

static int add_entry(struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (record->len > NAME_MAX + PATH_MAX || (record->kind == RECORD_FOLDER && unpacker->depth == ARCHIVE_MAX_DEPTH))
        return malformed(err);
    scoped_text char *name = memory_copy(record->text, record->len);
    size_t len = strlen(name);
    if (strchr(name, '/') || (len <= 2 && strspn(name, ".") == len))
        return malformed(err);
    const char *target = name + len + (len < record->len);
    int made = create(unpacker, record, name, target);
    /* A preloaded module may have left a cache in the home folder. */
    if (made < 0 && errno == EEXIST && tree_remove(unpacker->folders[unpacker->depth - 1], name) == 0)
        made = create(unpacker, record, name, target);
    return made < 0 ? error_errno(err, "create %.200s", name) : 0;
}

static int apply(struct unpacker *unpacker, const struct record *record, struct error *err) {
    if (!unpacker->depth)
        return record->kind == RECORD_ROOT ? open_root(unpacker, record, err) : malformed(err);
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
        close(unpacker->folders[--unpacker->depth]);
    close_fd(&unpacker->fd);
    free(unpacker);
}
