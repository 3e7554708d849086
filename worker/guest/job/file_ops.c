#include "worker/guest/job/file_ops.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define LIST_MAX_ENTRIES 10000
#define LIST_MAX_PATH_BYTES (2 * MIB)
#define LATEST_TIME_S 253402300799 /* The end of the year 9999. */

int file_op_read(const struct workspace *workspace, const json_t *body, struct result *result,
                 struct failure *failure) {
    char plain[PATH_MAX];
    if (workspace_resolve(workspace, value_get(body, "path"), true, plain, failure) < 0)
        return -1;
    const char *path = value_get_text(body, "path");
    struct stat info;
    scoped_fd int fd = workspace_open(workspace, plain, O_RDONLY);
    if ((fd < 0 && errno != ENXIO) || (fd >= 0 && fstat(fd, &info) < 0))
        return failure_from_errno(failure, path);
    if (fd < 0 || !S_ISREG(info.st_mode))
        return failure_set(failure, "rejected", "InvalidPath", "path '%.300s' is %s", path,
                           fd >= 0 && S_ISDIR(info.st_mode) ? "a directory" : "not a regular file");
    int64_t offset = value_get_int(body, "offset", 0), len = value_get_int(body, "length", INT64_MAX);
    if (offset < 0 || len < 0)
        return failure_set(failure, "rejected", "InvalidJob", "offset and length must not be negative");
    offset = offset > info.st_size ? info.st_size : offset;
    result_add_file(result, plain, offset, len > info.st_size - offset ? info.st_size - offset : len);
    return 0;
}

struct listing {
    json_t *entries[LIST_MAX_ENTRIES];
    size_t count, path_bytes;
    int64_t omitted;
    bool recursive;
};

static const char *type_name(mode_t mode) {
    return S_ISREG(mode) ? "file" : S_ISDIR(mode) ? "directory" : S_ISLNK(mode) ? "symlink" : "other";
}

static bool list_entry(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    struct listing *listing = arg;
    if (listing->count == LIST_MAX_ENTRIES || listing->path_bytes > LIST_MAX_PATH_BYTES) {
        listing->omitted++;
        return listing->recursive;
    }
    char modified_at[CLOCK_TEXT_SIZE];
    int64_t seconds = info->st_mtim.tv_sec < 0 ? 0 : info->st_mtim.tv_sec;
    seconds = seconds > LATEST_TIME_S ? LATEST_TIME_S : seconds;
    clock_format(modified_at, seconds * 1000 + info->st_mtim.tv_nsec / 1000000);
    listing->path_bytes += strlen(plain);
    listing->entries[listing->count++] =
        value_pack("{sosssIss}", "path", value_text(plain, strlen(plain)), "type", type_name(info->st_mode), "size",
                   (json_int_t)(S_ISDIR(info->st_mode) ? 0 : info->st_size), "modified_at", modified_at);
    return listing->recursive;
}

static int by_path(const void *a, const void *b) {
    return strcmp(value_get_text(*(json_t *const *)a, "path"), value_get_text(*(json_t *const *)b, "path"));
}

int file_op_list(const struct workspace *workspace, const json_t *body, struct result *result,
                 struct failure *failure) {
    char plain[PATH_MAX] = "";
    if (value_get(body, "path") && workspace_resolve(workspace, value_get(body, "path"), true, plain, failure) < 0)
        return -1;
    const char *path = *plain ? value_get_text(body, "path") : ".";
    struct stat info;
    scoped_fd int fd = workspace_open(workspace, plain, O_PATH);
    if (fd < 0 || fstat(fd, &info) < 0)
        return failure_from_errno(failure, path);
    struct listing *listing = memory_zeroed(sizeof *listing);
    listing->recursive = value_get_flag(body, "recursive");
    int outcome = 0, unsearched = 0;
    if (!S_ISDIR(info.st_mode))
        list_entry(listing, -1, NULL, plain, &info);
    else if ((unsearched = workspace_walk(workspace, plain, list_entry, listing)) < 0)
        outcome = failure_from_errno(failure, path);
    if (unsearched > 0)
        result_warn(result, "The listing lacks what is in %d folders, which are locked or nested too deep.\n",
                    unsearched);
    qsort((void *)listing->entries, listing->count, sizeof(json_t *), by_path);
    scoped_json json_t *value = must(json_array());
    for (size_t i = 0; i < listing->count; i++)
        json_array_append_new(value, listing->entries[i]);
    if (outcome == 0)
        result_set_value(result, value);
    if (listing->omitted)
        outcome =
            failure_set(failure, "error", "TooManyFiles", "path '%.300s' has %lld entries, and only %zu are listed",
                        path, (long long)listing->omitted + (long long)listing->count, listing->count);
    free(listing);
    return outcome;
}

int file_op_delete(const struct workspace *workspace, const json_t *body, struct result *result,
                   struct failure *failure) {
    char plain[PATH_MAX];
    if (workspace_resolve(workspace, value_get(body, "path"), false, plain, failure) < 0)
        return -1;
    if (!*plain)
        return failure_set(failure, "rejected", "InvalidPath", "path is the workspace itself: use reset to empty it");
    const char *name;
    scoped_fd int parent = workspace_open_parent(workspace, plain, &name);
    return parent < 0 || tree_remove(parent, name) < 0 ? failure_from_errno(failure, value_get_text(body, "path")) : 0;
}
