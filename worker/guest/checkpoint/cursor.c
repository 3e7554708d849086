#include "worker/guest/checkpoint/cursor.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/process/headroom.h"

#define TO_SEARCH (S_IRUSR | S_IXUSR)

int cursor_fail(const struct cursor *cursor, struct error *err) {
    return error_errno(err, "read %s%.200s", cursor->root->path[1] ? cursor->root->path : "", cursor->path.data);
}

/* Root needs no permission. */
bool cursor_lacks(const struct cursor *cursor, const struct stat *info, mode_t needed) {
    return cursor->root->kind == ROOT_PLAIN && (info->st_mode & needed) != needed;
}

struct level *cursor_level(struct cursor *cursor) {
    return &cursor->levels[cursor->depth - 1];
}

/* The state of the current listing. It is global because scandirat() passes its filter no argument. */
static size_t listed;
static bool listing_is_cut;

static int is_child(const struct dirent *entry) {
    listing_is_cut = listing_is_cut || (++listed % 4096 == 0 && !headroom_take(4096 * sizeof *entry));
    return !listing_is_cut && strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **one, const struct dirent **other) {
    return strcmp((*one)->d_name, (*other)->d_name);
}

/* Takes fd. */
static struct level *push(struct cursor *cursor, int fd, const struct stat *info, enum difference difference) {
    bool sealed = cursor_lacks(cursor, info, TO_SEARCH) || (cursor->depth && cursor_level(cursor)->sealed);
    cursor->levels[cursor->depth++] = (struct level){
        .folder = {.fd = fd}, .info = *info, .path_len = cursor->path.len, .difference = difference, .sealed = sealed};
    cursor->recorded += difference != DIFFERENCE_BELOW;
    return cursor_level(cursor);
}

int cursor_enter(struct cursor *cursor, const char *name, const struct stat *info, enum difference difference,
                 struct error *err) {
    if (cursor->depth == ARCHIVE_MAX_DEPTH)
        return error_set(err, ERROR_INVALID, "folders in %s are nested deeper than the limit of %d", cursor->root->path,
                         ARCHIVE_MAX_DEPTH - 1);
    int parent_fd = cursor->depth ? cursor_level(cursor)->folder.fd : AT_FDCWD;
    if (cursor_lacks(cursor, info, TO_SEARCH))
        fchmodat(parent_fd, name, info->st_mode | TO_SEARCH, 0);
    scoped_fd int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (cursor->depth ? O_NOFOLLOW : 0));
    if (fd < 0 || file_is_of_kernel(fd))
        return fd >= 0 || errno == ENOENT ? 0 : cursor_fail(cursor, err);
    if (!cursor->depth) {
        close_fd(&cursor->root_fd);
        cursor->root_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    }
    struct level *level = push(cursor, take_fd(&fd), info, difference);
    listed = 0;
    listing_is_cut = false;
    level->count = scandirat(level->folder.fd, ".", &level->entries, is_child, by_name);
    if (listing_is_cut)
        return errno = ENOMEM, cursor_fail(cursor, err);
    return level->count < 0 && errno != ENOENT ? cursor_fail(cursor, err) : 1;
}

int cursor_enter_root(struct cursor *cursor, struct error *err) {
    struct stat info;
    cursor->path.len = 0;
    buffer_append(&cursor->path, "", 0);
    bool is_folder = stat(cursor->root->path, &info) == 0 && S_ISDIR(info.st_mode);
    return is_folder ? cursor_enter(cursor, cursor->root->path, &info, DIFFERENCE_CHANGED, err) : 0;
}

void cursor_leave(struct cursor *cursor) {
    struct level *level = &cursor->levels[--cursor->depth];
    cursor->recorded = MIN(cursor->recorded, cursor->depth);
    if (cursor_lacks(cursor, &level->info, TO_SEARCH))
        fchmod(level->folder.fd, level->info.st_mode);
    close_fd(&level->folder.fd);
    for (int i = 0; i < level->count; i++)
        free(level->entries[i]);
    free((void *)level->entries);
}

static void set_path(struct cursor *cursor, const char *name) {
    cursor->path.len = cursor_level(cursor)->path_len;
    buffer_append(&cursor->path, "/", 1);
    buffer_append(&cursor->path, name, strlen(name));
}

const char *cursor_next(struct cursor *cursor) {
    struct level *level = cursor_level(cursor);
    const char *name = level->entries[level->next++]->d_name;
    set_path(cursor, name);
    return name;
}

static const char *last_name(const struct level *level) {
    return level->next ? level->entries[level->next - 1]->d_name : "";
}

struct position cursor_position(const struct cursor *cursor) {
    struct position position = {.levels = memory_zeroed(cursor->depth + 1), .recorded = cursor->recorded};
    for (size_t i = 0; i < cursor->depth; i++)
        position.levels[i] = (char)('0' + cursor->levels[i].difference);
    if (!cursor->depth) {
        position.path = text_copy("");
        return position;
    }
    const struct level *level = &cursor->levels[cursor->depth - 1];
    position.path = text_format("%.*s/%s", (int)level->path_len, cursor->path.data, last_name(level));
    return position;
}

static bool leads_to(struct cursor *cursor, const char *path) {
    size_t len = cursor_level(cursor)->path_len;
    return strncmp(cursor->path.data, path, len) == 0 && path[len] == '/';
}

/* Pushes a level for a folder that has gone. Earlier pieces have opened that folder, so the archive still needs its END
 * record. */
static void push_missing(struct cursor *cursor) {
    push(cursor, -1, &(struct stat){.st_mode = S_IFDIR | S_IRWXU}, DIFFERENCE_CHANGED);
}

/* Follows one component of the path: moves past that name in the innermost folder, and enters it unless it is the last
 * component. */
static int follow(struct cursor *cursor, const char *path, bool *has_arrived, struct error *err) {
    struct level *level = cursor_level(cursor);
    const char *rest = path + level->path_len + 1;
    scoped_text char *name = memory_copy(rest, strcspn(rest, "/"));
    while (level->next < level->count && strcmp(level->entries[level->next]->d_name, name) <= 0)
        level->next++;
    set_path(cursor, name);
    if ((*has_arrived = !strchr(rest, '/')))
        return 0;
    struct stat info;
    bool is_folder = strcmp(last_name(level), name) == 0 &&
                     fstatat(level->folder.fd, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(info.st_mode);
    int entered = is_folder ? cursor_enter(cursor, name, &info, DIFFERENCE_CHANGED, err) : 0;
    if (!entered)
        push_missing(cursor);
    return entered;
}

int cursor_seek(struct cursor *cursor, const struct position *position, struct error *err) {
    while (cursor->depth && !leads_to(cursor, position->path))
        cursor_leave(cursor);
    int entered = cursor->depth ? 1 : cursor_enter_root(cursor, err);
    if (!entered)
        push_missing(cursor);
    for (bool has_arrived = false; entered >= 0 && !has_arrived;)
        entered = follow(cursor, position->path, &has_arrived, err);
    if (entered < 0)
        return -1;
    /* Use the folders' states as the earlier pieces recorded them, even if the folders have changed since. */
    for (size_t i = 0; i < cursor->depth; i++)
        cursor->levels[i].difference = (enum difference)(position->levels[i] - '0');
    cursor->recorded = position->recorded;
    return 0;
}
