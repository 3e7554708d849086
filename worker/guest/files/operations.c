#include "worker/guest/files/operations.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/files/entries.h"
#include "worker/guest/files/places.h"
#include "worker/guest/process/headroom.h"

#define LIST_MAX_ENTRIES 10000
#define LIST_MAX_TEXT_BYTES (2 * MIB)
#define FOLDER_BYTES (4 * KIB)
#define FOLDER_MODE 0755

struct operation {
    const struct sandbox *sandbox;
    struct actor actor;
    bool repeated, *took_effect;
    const json_t *body;
    const char *path; /* As the job gave it. */
    struct place place;
    struct result *result;
    struct failure *failure;
};

static int read_file(const struct operation *op) {
    int64_t offset = value_get_int(op->body, "offset", 0), len = value_get_int(op->body, "length", INT64_MAX);
    if (offset < 0 || len < 0)
        return failure_set(op->failure, "rejected", "InvalidJob", "offset and length must not be negative");
    struct stat info;
    int fd = workspace_open_file(workspace_top(), op->place.plain, &info);
    if (fd < 0 && errno == EISDIR)
        return failure_set(op->failure, "rejected", "InvalidPath", "path '%.300s' is a directory", op->path);
    if (fd < 0)
        return failure_from_errno(op->failure, op->path);
    offset = MIN(offset, info.st_size);
    result_take_file(op->result, op->place.shown, info.st_mode,
                     (struct blob){.fd = fd, .offset = offset, .size = MIN(len, info.st_size - offset)});
    return 0;
}

struct listing {
    const struct place *place;
    json_t *entries[LIST_MAX_ENTRIES];
    size_t count, text_bytes;
    int64_t omitted, depth;
    struct describer describer; /* It has no names unless the job wants details. */
};

static char *join(const char *folder, const char *below) {
    return text_format("%s%s%s", folder, *below && *folder && strcmp(folder, "/") != 0 ? "/" : "", below);
}

static size_t text_bytes_of(json_t *map) {
    size_t bytes = 0;
    const char *name;
    json_t *value;
    json_object_foreach (map, name, value)
        bytes += strlen(name) + json_string_length(value) + text_bytes_of(value);
    return bytes;
}

static bool list_entry(void *arg, int parent_fd, const char *name, const char *below, const struct stat *info) {
    struct listing *listing = arg;
    int64_t depth = 1;
    for (const char *slash = below; (slash = strchr(slash, '/')); slash++)
        depth++;
    if (listing->count == LIST_MAX_ENTRIES || listing->text_bytes > LIST_MAX_TEXT_BYTES) {
        listing->omitted++;
        return depth < listing->depth;
    }
    scoped_text char *shown = join(listing->place->shown, below), *plain = join(listing->place->plain, below);
    struct entry entry = {shown, plain, parent_fd, name, info};
    bool in_detail = listing->describer.names;
    json_t *described = in_detail ? entry_describe_in_detail(&listing->describer, &entry) : entry_describe(&entry);
    listing->text_bytes += in_detail ? text_bytes_of(described) : strlen(shown);
    listing->entries[listing->count++] = described;
    return depth < listing->depth;
}

static int by_path(const void *a, const void *b) {
    return strcmp(value_get_text(*(json_t *const *)a, "path"), value_get_text(*(json_t *const *)b, "path"));
}

static int list_files(const struct operation *op) {
    struct stat info;
    scoped_fd int fd = workspace_open(workspace_top(), op->place.plain, O_PATH);
    if (fd < 0 || fstat(fd, &info) < 0 || (file_is_of_kernel(fd) && (errno = WORKSPACE_KERNEL_ERRNO)))
        return failure_from_errno(op->failure, op->path);
    if (!S_ISDIR(info.st_mode) && value_get(op->body, "depth"))
        return errno = ENOTDIR, failure_from_errno(op->failure, op->path);
    const char *name = NULL;
    scoped_fd int parent = S_ISDIR(info.st_mode) ? -1 : workspace_open_parent(workspace_top(), op->place.plain, &name);
    scoped_json json_t *names = value_get_flag(op->body, "details") ? must(json_object()) : NULL;
    struct listing *listing = memory_zeroed(sizeof *listing);
    listing->place = &op->place;
    listing->describer = (struct describer){op->sandbox, names};
    listing->depth = value_get_int(op->body, "depth", value_get_flag(op->body, "recursive") ? INT64_MAX : 1);
    int outcome = 0, unsearched = 0;
    if (!S_ISDIR(info.st_mode))
        list_entry(listing, parent, name, "", &info);
    else if ((unsearched = workspace_walk(&(struct workspace){.fd = fd}, "", list_entry, listing)) < 0)
        outcome = failure_from_errno(op->failure, op->path);
    if (unsearched > 0)
        result_warn(op->result, "The listing lacks what is in %d folders, which are locked or nested too deep.\n",
                    unsearched);
    qsort((void *)listing->entries, listing->count, sizeof(json_t *), by_path);
    scoped_json json_t *value = must(json_array());
    for (size_t i = 0; i < listing->count; i++)
        json_array_append_new(value, listing->entries[i]);
    if (outcome == 0)
        result_set_value(op->result, value);
    if (listing->omitted)
        outcome =
            failure_set(op->failure, "error", "TooManyFiles", "path '%.300s' has %lld entries, and only %zu are listed",
                        op->path, (long long)listing->omitted + (long long)listing->count, listing->count);
    free(listing);
    return outcome;
}

static bool must_stay(const struct place *place) {
    return place->is_root || !*place->shown;
}

static int delete_file(const struct operation *op) {
    if (op->repeated)
        return 0;
    if (must_stay(&op->place))
        return failure_set(op->failure, "rejected", "InvalidPath",
                           "path '%.300s' is a folder that must stay: delete what it holds, or use reset", op->path);
    const char *name;
    scoped_fd int parent = workspace_open_parent(workspace_top(), op->place.plain, &name);
    *op->took_effect = parent >= 0 && tree_remove(parent, name) == 0;
    return *op->took_effect ? 0 : failure_from_errno(op->failure, op->path);
}

static int answer_with_entry(const struct operation *op, const struct place *place, const char *path, json_t *more) {
    scoped_json json_t *names = must(json_object()), *extra = more;
    scoped_json json_t *entry = entry_look_up(&(struct describer){op->sandbox, names}, place->shown, place->plain);
    if (!entry)
        return failure_from_errno(op->failure, path);
    json_object_update(entry, extra);
    result_set_value(op->result, entry);
    return 0;
}

static int stat_file(const struct operation *op) {
    return answer_with_entry(op, &op->place, op->path, NULL);
}

/* 1 if it has made the folder, 0 if that was there, or -1 with errno. */
static int make_one_folder(const struct operation *op, const char *plain, mode_t mode) {
    const char *name;
    struct stat info;
    scoped_fd int parent = workspace_open_parent(workspace_top(), plain, &name);
    if (parent < 0)
        return -1;
    if (fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW) == 0)
        return S_ISDIR(info.st_mode) ? 0 : (errno = ENOTDIR, -1);
    if (!(file_is_in_memory(parent) ? headroom_take : disk_take)(FOLDER_BYTES))
        return errno = ENOSPC, -1;
    if (mkdirat(parent, name, S_IRWXU) < 0)
        return -1;
    scoped_fd int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &info) == 0 && actor_give(&op->actor, fd, "") == 0 &&
        fchmod(fd, mode | (info.st_mode & S_ISGID)) == 0)
        return 1;
    int saved_errno = errno;
    unlinkat(parent, name, AT_REMOVEDIR);
    return errno = saved_errno, -1;
}

static int make_parents(const struct operation *op, const char *plain) {
    for (const char *slash = plain; (slash = strchr(slash, '/')); slash++) {
        scoped_text char *folder = memory_copy(plain, (size_t)(slash - plain));
        if (make_one_folder(op, folder, FOLDER_MODE) < 0)
            return -1;
    }
    return 0;
}

static int make_folder(const struct operation *op) {
    mode_t mode = (mode_t)value_get_int(op->body, "mode", FOLDER_MODE) & 0777;
    if (!op->repeated && make_parents(op, op->place.plain) < 0)
        return failure_from_errno(op->failure, op->path);
    int made = op->repeated ? 1 : make_one_folder(op, op->place.plain, mode);
    if (made < 0 && errno == ENOTDIR)
        return failure_set(op->failure, "rejected", "InvalidPath", "path '%.300s' already exists, and is not a folder",
                           op->path);
    if (made < 0)
        return failure_from_errno(op->failure, op->path);
    *op->took_effect |= made > 0;
    return answer_with_entry(op, &op->place, op->path, value_pack("{sb}", "created", made));
}

static int rename_file(const struct operation *op, const struct place *to, const char *to_path) {
    const char *from_name, *to_name;
    scoped_fd int from_parent = workspace_open_parent(workspace_top(), op->place.plain, &from_name);
    if (from_parent < 0 || fstatat(from_parent, from_name, &(struct stat){0}, AT_SYMLINK_NOFOLLOW) < 0)
        return failure_from_errno(op->failure, op->path);
    const char *below = path_below(op->place.plain, to->plain);
    if (below && *below)
        return failure_set(op->failure, "rejected", "InvalidPath", "to: '%.300s' is inside what is to be moved",
                           to_path);
    scoped_fd int to_parent =
        make_parents(op, to->plain) < 0 ? -1 : workspace_open_parent(workspace_top(), to->plain, &to_name);
    if (to_parent >= 0 && renameat(from_parent, from_name, to_parent, to_name) == 0)
        return 0;
    if (errno == EXDEV)
        return failure_set(
            op->failure, "error", "FileError",
            "'%.300s' is on another file system than '%.300s', or is a folder of the image; run mv, which "
            "copies it",
            op->path, to_path);
    return failure_from_errno(op->failure, to_path);
}

static int move_file(const struct operation *op) {
    struct place to;
    if (place_find(op->sandbox, &op->actor, value_get(op->body, "to"), false, &to, op->failure) < 0)
        return error_wrap(&op->failure->error, "to");
    const char *to_path = value_get_text(op->body, "to");
    if (must_stay(&op->place) || must_stay(&to))
        return failure_set(op->failure, "rejected", "InvalidPath", "path '%.300s' is a folder that must stay",
                           must_stay(&to) ? to_path : op->path);
    if (!op->repeated && rename_file(op, &to, to_path) < 0)
        return -1;
    *op->took_effect = true;
    const char *in_workdir = value_get_flag(op->body, "concurrent") ? place_in_workdir(op->sandbox, to.plain) : NULL;
    if (in_workdir)
        changes_accept(op->sandbox->changes, in_workdir);
    return answer_with_entry(op, &to, to_path, NULL);
}

/* The files have been written by now. */
static int describe_written(struct operation *op) {
    scoped_json json_t *entries = must(json_array()), *names = must(json_object());
    for (size_t i = 0; i < json_array_size(value_get(op->body, "files")); i++) {
        const json_t *path = value_get(json_array_get(value_get(op->body, "files"), i), "path");
        if (place_find(op->sandbox, &op->actor, path, true, &op->place, op->failure) < 0)
            return -1;
        if (json_array_append_new(
                entries, entry_look_up(&(struct describer){op->sandbox, names}, op->place.shown, op->place.plain)) < 0)
            return failure_from_errno(op->failure, json_string_value(path));
    }
    result_set_value(op->result, entries);
    return 0;
}

static int run_as_actor(struct operation *op) {
    static const struct {
        const char *name;
        int (*run)(const struct operation *op);
        bool follows_link;
    } ops[] = {{"read_file", read_file, true},     {"list_files", list_files, true},
               {"stat_file", stat_file, false},    {"delete_file", delete_file, false},
               {"make_folder", make_folder, true}, {"move_file", move_file, false}};
    size_t i = 0;
    while (i < COUNT_OF(ops) && !value_has_text(op->body, "op", ops[i].name))
        i++;
    if (i == COUNT_OF(ops))
        return describe_written(op);
    scoped_json json_t *path = ops[i].run == list_files && !value_get(op->body, "path")
                                   ? json_string(".")
                                   : json_incref(value_get(op->body, "path"));
    op->path = json_string_value(path);
    if (place_find(op->sandbox, &op->actor, path, ops[i].follows_link, &op->place, op->failure) < 0)
        return -1;
    return ops[i].run(op);
}

int file_operation_run(const struct sandbox *sandbox, const json_t *body, bool *took_effect, struct result *result,
                       struct failure *failure) {
    struct operation op = {
        .sandbox = sandbox, .body = body, .repeated = *took_effect, .result = result, .failure = failure};
    op.took_effect = took_effect;
    if (actor_find(sandbox, body, &op.actor, failure) < 0)
        return -1;
    sandbox_act_as(sandbox, &op.actor.user);
    int outcome = run_as_actor(&op);
    sandbox_act_as_own_user(sandbox);
    return outcome;
}
