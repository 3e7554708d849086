/* The store's backend for a local or shared directory. Callers may write below a namespace's folder, so no symbolic
 * link below the root is ever followed. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/http/http.h"
#include "worker/offload/fetch.h"
#include "worker/store/backend.h"

#define SPOOL_FOLDER "tmp"
/* A spool file that has not been written for this long was left by a dead worker. */
#define SPOOL_MAX_AGE_MS ((int64_t)3600 * 1000)

struct directory {
    struct backend base;
    char *root, *alias; /* Resolved, and as the operator spelt it. Each ends in a slash. */
};

static char *directory_uri_of(const struct backend *base, const char *key) {
    struct buffer uri = {0};
    buffer_printf(&uri, "file://");
    http_escape(&uri, ((const struct directory *)base)->root, "/");
    http_escape(&uri, key, "/");
    return uri.data;
}

static char *directory_key_of(const struct backend *base, const char *uri) {
    const struct directory *self = (const struct directory *)base;
    scoped_text char *path = url_file_path(uri);
    if (!path)
        return NULL;
    const char *key = text_after(path, self->root) ? text_after(path, self->root) : text_after(path, self->alias);
    return key ? text_copy(key) : NULL;
}

static int open_error(int folder_fd, const char *name, struct error *err) {
    int cause = errno;
    struct stat info;
    if (fstatat(folder_fd, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(info.st_mode))
        return error_set(err, ERROR_INVALID, "%s is a link, and the store follows none", name);
    if (cause == ENOENT || cause == ENOTDIR || cause == ENAMETOOLONG)
        return error_set(err, ERROR_GONE, "it is not in the store; it may have expired");
    errno = cause;
    return files_error(err, name);
}

static int open_child(int folder_fd, const char *name, bool create, struct error *err) {
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, fd = openat(folder_fd, name, flags);
    if (fd < 0 && errno == ENOENT && create) {
        if ((mkdirat(folder_fd, name, 0777) < 0 && errno != EEXIST) || fsync(folder_fd) < 0)
            return files_error(err, "create a folder");
        fd = openat(folder_fd, name, flags);
    }
    if (fd < 0 && errno == ENOTDIR && create)
        return error_set(err, ERROR_SYSTEM, "%s is not a folder", name);
    return fd < 0 ? open_error(folder_fd, name, err) : fd;
}

/* The folder that holds key. The root is opened each time, so that one which is mounted or made anew is found. */
static int open_parent(const struct directory *self, const char *key, bool create, struct error *err) {
    scoped_fd int fd = open(self->root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT && create && files_make_folder(self->root, 0777, err) == 0)
        fd = open(self->root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return files_error(err, "open the store");
    for (const char *slash; (slash = strchr(key, '/')); key = slash + 1) {
        scoped_text char *name = memory_copy(key, (size_t)(slash - key));
        scoped_fd int parent = take_fd(&fd);
        if ((fd = open_child(parent, name, create, err)) < 0)
            return -1;
    }
    return take_fd(&fd);
}

static int directory_spool(struct backend *base, const char *namespace, struct spool *spool, struct error *err) {
    scoped_text char *key = text_format("%s/" STORE_LAYOUT "/" SPOOL_FOLDER "/", namespace);
    int folder_fd = open_parent((struct directory *)base, key, true, err);
    return folder_fd < 0 ? -1 : spool_open(spool, folder_fd, 0444, err);
}

/* An object that is there already is replaced: that renews it, and mends it if someone has changed it. */
static int directory_commit(struct backend *base, const char *key, struct spool *spool, const char *sha256,
                            struct error *err) {
    if (fsync(spool->fd) < 0)
        return files_error(err, "sync");
    scoped_fd int folder_fd = open_parent((struct directory *)base, key, true, err);
    if (folder_fd < 0)
        return -1;
    flock(folder_fd, LOCK_SH); /* See expire_file(). Where locks do not work, only that guard is lost. */
    int renamed = spool_rename(spool, folder_fd, sha256, err);
    flock(folder_fd, LOCK_UN);
    if (renamed < 0)
        return -1;
    return fsync(folder_fd) < 0 ? files_error(err, "sync") : 0;
}

static int open_cursor(const struct directory *self, const char *key, struct cursor *cursor, struct error *err) {
    scoped_fd int folder_fd = open_parent(self, key, false, err);
    if (folder_fd < 0)
        return -1;
    const char *name = strrchr(key, '/') + 1;
    struct stat info;
    /* Look first, since opening a device acts on it, and again after, since the name may have been swapped. */
    if (fstatat(folder_fd, name, &info, AT_SYMLINK_NOFOLLOW) < 0 || S_ISLNK(info.st_mode))
        return open_error(folder_fd, name, err);
    if (S_ISREG(info.st_mode)) {
        cursor->fd = openat(folder_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (cursor->fd < 0 || fstat(cursor->fd, &info) < 0)
            return open_error(folder_fd, name, err);
    }
    cursor->size = info.st_size;
    return S_ISREG(info.st_mode) ? 0 : error_set(err, ERROR_INVALID, "it is not a regular file");
}

static int directory_read(struct backend *base, const char *key, struct cursor *cursor, size_t len, struct buffer *out,
                          struct error *err) {
    if (cursor->fd < 0 && open_cursor((struct directory *)base, key, cursor, err) < 0)
        return -1;
    if (cursor->offset > cursor->size)
        return error_set(err, ERROR_TRANSIENT, "it changed while it was being read");
    size_t left = (size_t)(cursor->size - cursor->offset), wanted = len < left ? len : left, before = out->len;
    if (files_read(cursor->fd, cursor->offset, wanted, out, err) < 0)
        return -1;
    return out->len - before == wanted ? 0 : error_set(err, ERROR_TRANSIENT, "it changed while it was being read");
}

static int directory_renew(struct backend *base, const char *key, struct error *err) {
    scoped_fd int folder_fd = open_parent((struct directory *)base, key, false, err);
    if (folder_fd < 0)
        return -1;
    const char *name = strrchr(key, '/') + 1;
    flock(folder_fd, LOCK_SH); /* See expire_file(). */
    int result = utimensat(folder_fd, name, NULL, AT_SYMLINK_NOFOLLOW) < 0 ? open_error(folder_fd, name, err) : 0;
    flock(folder_fd, LOCK_UN);
    return result;
}

static int directory_remove(struct backend *base, const char *key, struct error *err) {
    scoped_fd int folder_fd = open_parent((struct directory *)base, key, false, err);
    if (folder_fd < 0)
        return err->kind == ERROR_GONE ? 0 : -1;
    return unlinkat(folder_fd, strrchr(key, '/') + 1, 0) < 0 && errno != ENOENT ? files_error(err, "remove") : 0;
}

static bool is_older(int folder_fd, const char *name, int64_t age_ms) {
    struct stat info;
    return fstatat(folder_fd, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(info.st_mode) &&
           info.st_mtim.tv_sec * 1000 + info.st_mtim.tv_nsec / 1000000 < clock_wall_ms() - age_ms;
}

/* The lock keeps another worker from renewing the object between the second look and its removal. */
static bool expire_file(int folder_fd, const char *name, int64_t age_ms) {
    if (!is_older(folder_fd, name, age_ms) || (flock(folder_fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK))
        return false;
    bool removed = is_older(folder_fd, name, age_ms) && unlinkat(folder_fd, name, 0) == 0;
    flock(folder_fd, LOCK_UN);
    return removed;
}

static int64_t expire_folder(const struct backend *base, int parent_fd, const char *name, int64_t age_ms) {
    struct error ignored;
    int fd = open_child(parent_fd, name, false, &ignored);
    if (fd < 0)
        return 0;
    scoped_folder DIR *folder = must(fdopendir(fd));
    bool spools = strcmp(name, SPOOL_FOLDER) == 0;
    int64_t removed = 0;
    for (const struct dirent *entry; !*base->stopping && (entry = readdir(folder));)
        if (spools || store_name_is_hash(entry->d_name))
            removed += expire_file(fd, entry->d_name, spools ? SPOOL_MAX_AGE_MS : age_ms);
    return removed;
}

static int directory_expire(struct backend *base, const char *namespace, int64_t age_ms, int64_t *removed,
                            struct error *err) {
    scoped_text char *key = text_format("%s/" STORE_LAYOUT "/", namespace);
    int fd = open_parent((struct directory *)base, key, false, err);
    if (fd < 0)
        return err->kind == ERROR_GONE ? 0 : -1;
    scoped_folder DIR *folder = must(fdopendir(fd));
    for (const struct dirent *entry; !*base->stopping && (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            *removed += expire_folder(base, fd, entry->d_name, age_ms);
    return 0;
}

static void directory_close(struct backend *base) {
    struct directory *self = (struct directory *)base;
    free(self->root);
    free(self->alias);
    free(self);
}

static char *with_slash(const char *path) {
    return text_format("%s%s", path, path[strlen(path) - 1] == '/' ? "" : "/");
}

struct backend *directory_open(const char *path, struct error *err) {
    static const struct backend_ops ops = {.uri_of = directory_uri_of,
                                           .key_of = directory_key_of,
                                           .spool = directory_spool,
                                           .commit = directory_commit,
                                           .read = directory_read,
                                           .renew = directory_renew,
                                           .remove = directory_remove,
                                           .expire = directory_expire,
                                           .close = directory_close};
    if (files_make_folder(path, 0777, err) < 0)
        return NULL;
    scoped_text char *root = realpath(path, NULL);
    if (!root) {
        error_errno(err, "%s", path);
        return NULL;
    }
    struct directory *self = memory_zeroed(sizeof *self);
    *self = (struct directory){.base.ops = &ops, .root = with_slash(root), .alias = with_slash(path)};
    return &self->base;
}
