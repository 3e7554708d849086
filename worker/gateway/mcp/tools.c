#include "worker/gateway/mcp/tools.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/embedded.h"
#include "common/base/memory.h"
#include "common/client/client.h"

#define READ_BYTES (64 * KIB)
#define READ_WAIT_S 2
#define TERMINAL_ROWS 50
#define TERMINAL_COLUMNS 200

/* An edit is one job, so that no other call comes between its read and its write. It uses only bash's builtins, and
 * writes in place, which keeps the file's mode, owner and links. Its arguments are the path, the old text, the new
 * text, and "one" or "all". bash's time grows with the size times the matches, so "all" has a lower limit. */
static const char edit_script[] =
    "LC_ALL=C path=$1 old=$2 new=$3\n"
    "refuse() { printf '%s: %s. Nothing was changed.\\n' \"$path\" \"$1\" >&2; exit 1; }\n"
    "[[ $path == '~/'* ]] && path=$HOME/${path:2}\n"
    "[[ -f $path ]] || refuse 'there is no such file'\n"
    "[[ -r $path && -w $path ]] || refuse 'the file cannot be written'\n"
    "IFS= read -r -d '' -n 2097153 text <\"$path\" && refuse 'the file is not text, or is over 2 MiB'\n"
    "[[ $text == *\"$old\"* ]] || refuse 'old_text does not occur; read the file, and copy the text exactly'\n"
    "if [[ $4 == all ]]; then\n"
    "    ((${#text} <= 262144)) || refuse 'replace_all takes files of up to 256 KiB; use sed with run_command'\n"
    "elif [[ $text == *\"$old\"*\"$old\"* ]]; then\n"
    "    refuse 'old_text occurs more than once; add context, or set replace_all'\n"
    "fi\n"
    "rest=${text//\"$old\"/}\n"
    "count=$(((${#text} - ${#rest}) / ${#old}))\n"
    "edited=${text//\"$old\"/\"$new\"}\n"
    "if ! printf %s \"$edited\" >\"$path\"; then\n"
    "    printf %s \"$text\" >\"$path\" && refuse 'the new text does not fit'\n"
    "    exit 1\n"
    "fi\n"
    "echo \"Replacements made: $count.\"\n";

EMBEDDED(mcp_tools_json);

json_t *mcp_tools_list(void) {
    return must(json_loads(mcp_tools_json, 0, NULL));
}

static bool has_type(const json_t *value, const json_t *schema) {
    return value_has_text(schema, "type", "string")    ? value_is_text(value)
           : value_has_text(schema, "type", "boolean") ? json_is_boolean(value)
           : value_has_text(schema, "type", "array")   ? json_is_array(value)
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

/* For the tools whose arguments are the job's own fields. */
static json_t *job_with(const char *op, json_t *arguments) {
    json_t *job = value_pack("{ss}", "op", op);
    json_object_update(job, arguments);
    json_object_del(job, "session_id");
    if (value_has_text(job, "path", ""))
        json_object_set_new(job, "path", json_string("."));
    return job;
}

static json_t *install_package(json_t *arguments, struct error *err) {
    return value_pack("{sss[O]}", "op", "install", "packages", value_get(arguments, "package_name"));
}

static json_t *read_file(json_t *arguments, struct error *err) {
    json_t *job = job_with("read_file", arguments);
    if (!names_image(value_get_text(job, "path")))
        json_object_set_new(job, "length", json_integer(READ_BYTES));
    return job;
}

static json_t *write_file(json_t *arguments, struct error *err) {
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

static json_t *edit_file(json_t *arguments, struct error *err) {
    if (value_has_text(arguments, "old_text", "")) {
        error_set(err, ERROR_INVALID, "old_text must not be empty; to make a file, call write_file");
        return NULL;
    }
    return value_pack("{sss[ssssOOOs]s[]}", "op", "command", "argv", "bash", "-c", edit_script, "edit_file",
                      value_get(arguments, "path"), value_get(arguments, "old_text"), value_get(arguments, "new_text"),
                      value_get_flag(arguments, "replace_all") ? "all" : "one", "collect");
}

static json_t *run_command(json_t *arguments, struct error *err) {
    json_t *job = job_with("command", arguments);
    json_object_del(job, "command");
    json_object_update_new(job,
                           value_pack("{s[ssO]s[]}", "argv", "bash", "-c", value_get(arguments, "command"), "collect"));
    return job;
}

/* stderr joins stdout, so that the model has one offset to keep. */
static json_t *start_process(json_t *arguments, struct error *err) {
    json_t *job = job_with("spawn", arguments);
    json_object_del(job, "command");
    json_object_del(job, "terminal");
    json_object_set_new(
        job, "argv",
        value_pack("[ssssO]", "bash", "-c", "exec bash -c \"$1\" 2>&1", "bash", value_get(arguments, "command")));
    if (value_get_flag(arguments, "terminal"))
        json_object_update_new(job, value_pack("{s{sisi}s{ss}}", "terminal", "rows", TERMINAL_ROWS, "columns",
                                               TERMINAL_COLUMNS, "env", "TERM", "dumb"));
    return job;
}

static json_t *read_process(json_t *arguments, struct error *err) {
    json_t *job =
        value_pack("{sssOsO*sI}", "op", "process", "process", value_get(arguments, "process"), "stdout_offset",
                   value_get(arguments, "offset"), "stderr_offset", (json_int_t)PROCESS_PAST_ALL_OUTPUT);
    json_t *wait_s = value_get(arguments, "wait_s");
    json_object_set_new(job, "wait_s", wait_s ? json_incref(wait_s) : json_integer(READ_WAIT_S));
    return job;
}

static json_t *write_process(json_t *arguments, struct error *err) {
    json_t *job = job_with("process", arguments);
    json_object_set_new(job, "stdout_offset", json_integer(PROCESS_PAST_ALL_OUTPUT));
    json_object_set_new(job, "stderr_offset", json_integer(PROCESS_PAST_ALL_OUTPUT));
    return job;
}

static json_t *open_session(json_t *arguments, struct error *err) {
    json_t *sandbox = must(arguments ? json_copy(arguments) : json_object());
    json_object_del(sandbox, "session_id");
    return value_pack("{ssso}", "op", "open", "sandbox", sandbox);
}

/* Each tool of tools.json either builds its job, or passes its arguments to an op as they are. */
static const struct {
    const char *name, *op;
    json_t *(*build)(json_t *arguments, struct error *err);
} jobs[] = {
    {"execute_code", .op = "execute"},          {"install_package", .build = install_package},
    {"list_files", .op = "list_files"},         {"read_file", .build = read_file},
    {"write_file", .build = write_file},        {"edit_file", .build = edit_file},
    {"run_command", .build = run_command},      {"start_process", .build = start_process},
    {"read_process", .build = read_process},    {"write_process", .build = write_process},
    {"list_processes", .op = "list_processes"}, {"open_session", .build = open_session},
    {"reset_session", .op = "reset"},
};

static json_t *job_of(const char *name, json_t *arguments, struct error *err) {
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        if (strcmp(jobs[i].name, name) == 0)
            return jobs[i].build ? jobs[i].build(arguments, err) : job_with(jobs[i].op, arguments);
    abort(); /* tools.json has a tool that the table lacks. */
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
