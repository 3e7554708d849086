#include "worker/guest/files/entries.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/files/attributes.h"
#include "worker/guest/files/places.h"

#define LATEST_TIME_S 253402300799 /* The end of the year 9999. */
#define NAME_MAX_LEN 128           /* Of a user or a group. Code may have written the tables. */

static const char *type_name(mode_t mode) {
    return S_ISREG(mode) ? "file" : S_ISDIR(mode) ? "directory" : S_ISLNK(mode) ? "symlink" : "other";
}

json_t *entry_describe(const struct entry *entry) {
    const struct stat *info = entry->info;
    char modified_at[CLOCK_TEXT_SIZE];
    int64_t seconds = MAX(0, MIN(info->st_mtim.tv_sec, LATEST_TIME_S));
    clock_format(modified_at, seconds * 1000 + info->st_mtim.tv_nsec / 1000000);
    return value_pack("{sosssIss}", "path", value_text(entry->shown, strlen(entry->shown)), "type",
                      type_name(info->st_mode), "size", (json_int_t)(S_ISDIR(info->st_mode) ? 0 : info->st_size),
                      "modified_at", modified_at);
}

static json_t *absolute(const char *plain) {
    scoped_text char *path = text_format("/%s", plain);
    return value_text(path, strlen(path));
}

/* Lent by `names`. */
static json_t *name_of(unsigned id, bool is_group, json_t *names) {
    scoped_text char *key = text_format("%c%u", is_group ? 'g' : 'u', id);
    if (!json_object_get(names, key)) {
        scoped_text char *name = user_name_of(id, is_group);
        json_object_set_new(names, key, value_text(name, strnlen(name, NAME_MAX_LEN)));
    }
    return json_object_get(names, key);
}

static void add_attributes(json_t *described, int parent_fd, const char *name) {
    json_t *attributes = attributes_read(parent_fd, name);
    if (attributes)
        json_object_set_new(described, "attributes", attributes);
}

/* It follows the link only as far as a file op could. */
static void add_target(const struct sandbox *sandbox, json_t *described, const struct entry *link) {
    char text[PATH_MAX];
    ssize_t len = readlinkat(link->parent_fd, link->name, text, sizeof text);
    json_object_set_new(described, "target", value_text(text, len > 0 ? (size_t)len : 0));
    struct place place;
    scoped_json json_t *path = absolute(link->plain);
    if (place_find(sandbox, &(struct actor){0}, path, true, &place, &(struct failure){0}) < 0)
        return;
    const char *plain = place.plain;
    const char *name;
    struct stat info;
    scoped_fd int parent = workspace_open_parent(workspace_top(), plain, &name);
    if (parent < 0 || fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return;
    json_object_update_new(described,
                           value_pack("{sosssIsI}", "target_path", absolute(plain), "target_type",
                                      type_name(info.st_mode), "target_mode", (json_int_t)(info.st_mode & 07777),
                                      "target_size", (json_int_t)info.st_size));
    add_attributes(described, parent, name);
}

json_t *entry_describe_in_detail(const struct describer *describer, const struct entry *entry) {
    json_t *names = describer->names;
    const struct stat *info = entry->info;
    json_t *described = entry_describe(entry);
    json_object_update_new(described,
                           value_pack("{sIsosIsOsOsIsI}", "size", (json_int_t)info->st_size, "absolute_path",
                                      absolute(entry->plain), "mode", (json_int_t)(info->st_mode & 07777), "owner",
                                      name_of(info->st_uid, false, names), "group", name_of(info->st_gid, true, names),
                                      "uid", (json_int_t)info->st_uid, "gid", (json_int_t)info->st_gid));
    if (S_ISLNK(info->st_mode))
        add_target(describer->sandbox, described, entry);
    else
        add_attributes(described, entry->parent_fd, entry->name);
    return described;
}

json_t *entry_look_up(const struct describer *describer, const char *shown, const char *plain) {
    struct stat info;
    struct entry entry = {.shown = *shown ? shown : ".", .plain = plain, .info = &info};
    scoped_fd int parent = entry.parent_fd = workspace_open_parent(workspace_top(), plain, &entry.name);
    if (parent < 0 || fstatat(parent, entry.name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return NULL;
    return entry_describe_in_detail(describer, &entry);
}
