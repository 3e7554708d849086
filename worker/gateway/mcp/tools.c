#include "worker/gateway/mcp/tools.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/embedded.h"
#include "common/base/memory.h"

#define READ_BYTES (64 * KIB)

EMBEDDED(mcp_tools_json);

json_t *mcp_tools_list(void) {
    return must(json_loads(mcp_tools_json, 0, NULL));
}

static bool has_type(const json_t *value, const json_t *schema) {
    return value_has_text(schema, "type", "string")    ? value_is_text(value)
           : value_has_text(schema, "type", "boolean") ? json_is_boolean(value)
                                                       : json_is_number(value);
}

static int refuse_argument(json_t *fields, const char *name, struct error *err) {
    scoped_buffer struct buffer known = {0};
    const char *field;
    json_t *schema;
    json_object_foreach (fields, field, schema)
        buffer_printf(&known, "%s%s", known.len ? ", " : "", field);
    return error_set(err, ERROR_INVALID, "there is no argument %.100s, only %s", name, known.data);
}

static int check_arguments(const json_t *schema, json_t *arguments, struct error *err) {
    json_t *fields = value_get(schema, "properties"), *value;
    const char *name;
    json_object_foreach (arguments, name, value) {
        const json_t *field = value_get(fields, name);
        if (!field)
            return refuse_argument(fields, name, err);
        /* Models often write a session's name as a number, which a job may do too. */
        if (!json_is_null(value) && !has_type(value, field) && !(json_is_integer(value) && !strcmp(name, "session_id")))
            return error_set(err, ERROR_INVALID, "%s must be of type %s", name, value_get_text(field, "type"));
    }
    size_t i;
    json_array_foreach (value_get(schema, "required"), i, value)
        if (!value_get(arguments, json_string_value(value)))
            return error_set(err, ERROR_INVALID, "%s is required", json_string_value(value));
    return 0;
}

static bool names_image(const char *path) {
    static const char *const endings[] = {".png", ".jpg", ".jpeg", ".gif", ".webp"};
    const char *ending = strrchr(path, '.');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcasecmp(ending, endings[i]) == 0)
            return true;
    return false;
}

static json_t *write_job(const json_t *arguments, struct error *err) {
    json_t *content = value_get(arguments, "content"), *path = value_get(arguments, "path");
    if (!value_get(arguments, "encoding") || value_has_text(arguments, "encoding", "utf-8"))
        return value_pack("{sss[{sOsO}]}", "op", "write_files", "files", "path", path, "text", content);
    scoped_buffer struct buffer bytes = {0};
    if (!value_has_text(arguments, "encoding", "base64"))
        error_set(err, ERROR_INVALID, "encoding must be utf-8 or base64");
    else if (!base64_decode(&bytes, json_string_value(content), json_string_length(content)))
        error_set(err, ERROR_INVALID, "content is not base64");
    else
        return value_pack("{sss[{sOso}]}", "op", "write_files", "files", "path", path, "data",
                          value_binary(bytes.data ? bytes.data : "", bytes.len));
    return NULL;
}

/* For the tools whose arguments are the job's own fields. */
static json_t *job_with(const char *op, json_t *arguments) {
    json_t *job = value_pack("{ss}", "op", op);
    json_object_update(job, arguments);
    json_object_del(job, "session_id");
    return job;
}

static json_t *job_of(const char *name, json_t *arguments, struct error *err) {
    if (strcmp(name, "execute_code") == 0)
        return job_with("execute", arguments);
    if (strcmp(name, "install_package") == 0)
        return value_pack("{sss[O]}", "op", "install", "packages", value_get(arguments, "package_name"));
    if (strcmp(name, "write_file") == 0)
        return write_job(arguments, err);
    json_t *job = job_with(strcmp(name, "reset_session") == 0 ? "reset" : name, arguments);
    if (value_has_text(job, "path", ""))
        json_object_set_new(job, "path", json_string("."));
    if (strcmp(name, "read_file") == 0 && !names_image(value_get_text(job, "path")))
        json_object_set_new(job, "length", json_integer(READ_BYTES));
    return job;
}

json_t *mcp_tools_job(const char *name, json_t *arguments, const char *default_session, struct error *err) {
    scoped_json json_t *tools = mcp_tools_list();
    size_t i = 0;
    while (i < json_array_size(tools) && !value_has_text(json_array_get(tools, i), "name", name))
        i++;
    if (i == json_array_size(tools)) {
        error_set(err, ERROR_GONE, "Unknown tool: %.100s", name);
        return NULL;
    }
    if (check_arguments(value_get(json_array_get(tools, i), "inputSchema"), arguments, err) < 0)
        return NULL;
    json_t *job = job_of(name, arguments, err), *session = value_get(arguments, "session_id");
    if (job)
        json_object_set_new(job, "session",
                            session && !value_equals_text(session, "") ? json_incref(session)
                                                                       : json_string(default_session));
    return job;
}
