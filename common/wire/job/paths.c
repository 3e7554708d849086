#include "common/wire/job/paths.h"

#include <string.h>

#include "common/base/memory.h"

#define PART_MAX_BYTES 255

static bool is_inside(const char *path, const char *folder) {
    size_t len = strlen(folder);
    return strncmp(path, folder, len) == 0 && (!path[len] || path[len] == '/');
}

json_t *job_path_normalise(const char *text, struct error *err) {
    bool absolute = *text == '/', at_home = is_inside(text, "~");
    char path[PATH_MAX_BYTES + 3] = "~"; /* Each part follows a slash, and the first byte is for a prefix. */
    size_t end = 1, len;
    for (const char *at = text + at_home; *at; at += len + (at[len] == '/')) {
        len = strcspn(at, "/");
        bool up = len == 2 && at[0] == '.' && at[1] == '.';
        if (len > PART_MAX_BYTES) {
            error_set(err, ERROR_INVALID, "must have no part over %d bytes", PART_MAX_BYTES);
            return NULL;
        }
        if (up && end == 1) {
            error_set(err, ERROR_INVALID, "must stay inside the folder that it starts from, which \"%.200s\" leaves",
                      text);
            return NULL;
        }
        if (up) {
            end = (size_t)((char *)memrchr(path, '/', end) - path);
        } else if (len > 1 || (len == 1 && *at != '.')) {
            path[end++] = '/';
            memcpy(path + end, at, len);
            end += len;
        }
    }
    path[end] = 0;
    if (at_home)
        return value_text(path, end);
    if (end == 1)
        return value_text(absolute ? "/" : ".", 1);
    *path = '.';
    size_t start = absolute ? 1 : is_inside(path + 2, "~") ? 0 : 2;
    return value_text(path + start, end - start);
}

static size_t path_count(const json_t *body) {
    return value_get(body, "path") ? 1 : json_array_size(value_get(body, "files"));
}

static const char *path_at(const json_t *body, size_t index) {
    const json_t *file = json_array_get(value_get(body, "files"), index);
    return value_get_text(file ? file : body, "path");
}

/* Takes a reference to the map, and copies it only to change it. */
static json_t *with_relative_path(json_t *map) {
    const char *path = value_get_text(map, "path");
    if (!path || !is_inside(path, WORKSPACE))
        return json_incref(map);
    scoped_text char *relative = text_format(".%s", path + strlen(WORKSPACE));
    json_t *copy = must(json_copy(map));
    json_object_set_new(copy, "path", job_path_normalise(relative, &(struct error){0}));
    return copy;
}

json_t *job_paths_made_relative(json_t *body) {
    if (!value_get(body, "files"))
        return with_relative_path(body);
    json_t *copy = must(json_copy(body)), *files = must(json_array()), *file;
    size_t index;
    json_array_foreach (value_get(body, "files"), index, file)
        json_array_append_new(files, with_relative_path(file));
    json_object_set_new(copy, "files", files);
    return copy;
}

bool job_paths_leave_workspace(const json_t *body) {
    for (size_t i = 0; i < path_count(body); i++) {
        const char *path = path_at(body, i);
        if (*path == '/' ? !is_inside(path, WORKSPACE) : is_inside(path, "~"))
            return true;
    }
    return false;
}

int job_paths_check_default_roots(const json_t *body, struct error *err) {
    for (size_t i = 0; i < path_count(body); i++) {
        const char *path = path_at(body, i);
        if (*path != '/' || is_inside(path, WORKSPACE) || is_inside(path, "/tmp") || is_inside(path, "/mnt/data"))
            continue;
        error_set(err, ERROR_INVALID,
                  "must stay inside " WORKSPACE ", /tmp or ~ unless sandbox.writable is true, and \"%.200s\" does not",
                  path);
        return value_get(body, "path") ? error_wrap(err, "path") : error_wrap(err, "files[%zu].path", i);
    }
    return 0;
}
