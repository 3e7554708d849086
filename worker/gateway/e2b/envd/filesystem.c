/* The calls that inspect, list, make, move and remove files, and the download of one. Each is one file op. */
#include <string.h>
#include <sys/stat.h>

#include "common/base/text.h"
#include "common/wire/job/paths.h"
#include "worker/gateway/e2b/routes.h"

#define DEPTH_MAX 128

static const char *user_of(const struct request *request) {
    return request->e2b->user ? request->e2b->user : E2B_DEFAULT_USER;
}

/* A relative path becomes ~/PATH, since only the guest knows where the home folder is. A job's path may not climb out
 * of ~, so a path that does is joined to /home/USER or /root instead. */
json_t *e2b_path(const struct request *request, const char *path) {
    path = path ? path : "";
    if (*path == '/')
        return must(json_string(path));
    const char *rest = strcmp(path, "~") == 0 || text_after(path, "~/") ? path + 1 : path, *user = user_of(request);
    scoped_text char *at_home = text_format("~/%s", rest);
    json_t *normal = strlen(at_home) <= PATH_MAX_BYTES ? job_path_normalise(at_home, &(struct error){0}) : NULL;
    return normal ? normal : must(json_sprintf("%s/%s/%s", strcmp(user, "root") == 0 ? "" : "/home", user, rest));
}

json_t *e2b_file_job(const struct request *request, const char *op, json_t *path) {
    return value_pack("{sssbssssso*}", "op", op, "concurrent", true, "run_as", "root", "owner", user_of(request),
                      "path", path);
}

json_t *e2b_metadata_of(const json_t *entry) {
    json_t *metadata = must(json_object()), *value;
    const char *name;
    json_object_foreach (value_get(entry, "attributes"), name, value)
        if (text_after(name, E2B_ATTRIBUTE_PREFIX))
            json_object_set(metadata, text_after(name, E2B_ATTRIBUTE_PREFIX), value);
    return metadata;
}

const char *e2b_name_of(const json_t *entry) {
    const char *path = value_get_text(entry, "absolute_path"), *slash = path ? strrchr(path, '/') : NULL;
    return slash && slash[1] ? slash + 1 : path;
}

static json_t *permissions_of(const json_t *entry) {
    char text[] = "-rwxrwxrwx";
    text[0] = value_has_text(entry, "type", "directory") ? 'd' : value_has_text(entry, "type", "symlink") ? 'L' : '-';
    for (int bit = 0; bit < 9; bit++)
        if (!(value_get_int(entry, "mode", 0) >> bit & 1))
            text[9 - bit] = '-';
    return must(json_string(text));
}

/* A link has the type and the mode of its target, if it has one. */
json_t *e2b_entry(const json_t *entry) {
    bool has_target = value_get(entry, "target_type");
    const char *field = has_target ? "target_type" : "type";
    const char *type = value_has_text(entry, field, "file")        ? "FILE_TYPE_FILE"
                       : value_has_text(entry, field, "directory") ? "FILE_TYPE_DIRECTORY"
                       : value_has_text(entry, field, "symlink")   ? "FILE_TYPE_SYMLINK"
                                                                   : NULL;
    return value_pack(
        "{ss*ss*sO* sosIso sO*sO*sO* sO*so* so}", "name", e2b_name_of(entry), "type", type, "path",
        value_get(entry, "absolute_path"), "size", json_sprintf("%lld", (long long)value_get_int(entry, "size", 0)),
        "mode", (json_int_t)(value_get_int(entry, has_target ? "target_mode" : "mode", 0) & ACCESSPERMS), "permissions",
        permissions_of(entry), "owner", value_get(entry, "owner"), "group", value_get(entry, "group"), "modifiedTime",
        value_get(entry, "modified_at"), "symlinkTarget", value_get(entry, has_target ? "target_path" : "target"),
        "isSymlink", value_has_text(entry, "type", "symlink") ? json_true() : NULL, "metadata", e2b_metadata_of(entry));
}

json_t *e2b_file_job_for(struct request *request, const char *op, const char *field) {
    const char *path = value_get_text(request->kept, field);
    if (path ? strlen(path) == json_string_length(value_get(request->kept, field)) : !value_get(request->kept, field))
        return e2b_file_job(request, op, e2b_path(request, path));
    exchange_fail(request->exchange, 400, "BadRequest", "%s: must be text, without a NUL", field);
    return NULL;
}

static void submit_for_path(struct request *request, const char *op, result_fn *on_result) {
    json_t *job = e2b_file_job_for(request, op, "path");
    if (job)
        e2b_submit(request, job, on_result);
}

static void on_entry(struct request *request, const struct client_reply *result) {
    const json_t *entry = value_get(result->body, "value");
    if (json_is_false(value_get(entry, "created")))
        exchange_fail(request->exchange, 409, "Conflict", "the directory already exists");
    else if (!e2b_refuse_failure(request, result))
        e2b_answer(request, value_pack("{so}", "entry", e2b_entry(entry)));
}

static void inspect(struct request *request, json_t *message) {
    submit_for_path(request, "stat_file", on_entry);
}

void e2b_route_stat(struct request *request) {
    e2b_read(request, inspect);
}

static void make_folder(struct request *request, json_t *message) {
    submit_for_path(request, "make_folder", on_entry);
}

void e2b_route_make_folder(struct request *request) {
    e2b_read(request, make_folder);
}

static void move(struct request *request, json_t *message) {
    scoped_json json_t *destination = e2b_file_job_for(request, "move_file", "destination");
    json_t *job = destination ? e2b_file_job_for(request, "move_file", "source") : NULL;
    if (!job)
        return;
    json_object_set(job, "to", value_get(destination, "path"));
    e2b_submit(request, job, on_entry);
}

void e2b_route_move(struct request *request) {
    e2b_read(request, move);
}

static void on_removed(struct request *request, const struct client_reply *result) {
    if (e2b_has_error(result, "FileNotFound") || !e2b_refuse_failure(request, result))
        e2b_answer(request, must(json_object()));
}

static void remove_path(struct request *request, json_t *message) {
    submit_for_path(request, "delete_file", on_removed);
}

void e2b_route_remove(struct request *request) {
    e2b_read(request, remove_path);
}

static void answer_entries(struct request *request, json_t *found) {
    json_t *entries = must(json_array()), *entry;
    size_t i;
    json_array_foreach (found, i, entry)
        json_array_append_new(entries, e2b_entry(entry));
    e2b_answer(request, value_pack("{so}", "entries", entries));
}

static void list_folder(struct request *request, json_t *message) {
    int64_t depth = value_get_int(message, "depth", 0);
    json_t *job = e2b_file_job_for(request, "list_files", "path");
    if (!job)
        return;
    depth = depth == 0 ? 1 : depth < DEPTH_MAX ? depth : DEPTH_MAX;
    json_object_update_new(job, value_pack("{sIsb}", "depth", (json_int_t)depth, "details", true));
    e2b_submit_for_value(request, job, answer_entries);
}

void e2b_route_list_folder(struct request *request) {
    e2b_read(request, list_folder);
}

static void on_read(struct request *request, const struct client_reply *result) {
    if (!e2b_refuse_failure(request, result))
        files_send_artifact(request, json_array_get(value_get(result->body, "artifacts"), 0));
}

static void download(struct request *request) {
    if (request_query_text(request, "path", &request->path))
        e2b_submit(request, e2b_file_job(request, "read_file", e2b_path(request, request->path)), on_read);
}

void e2b_route_download(struct request *request) {
    e2b_check_signature(request, "read", download);
}
