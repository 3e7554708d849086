#include "worker/gateway/mcp/content.h"

#include <string.h>

#include "common/base/utf8.h"

#define LISTED_MAX 500
#define NAMED_MAX 50

/* By an error's name or, failing that, by the status. */
static const struct {
    const char *cause, *text;
} advice[] = {
    {"ModuleNotFoundError", "Call install_package with the package's name, and run the code again."},
    {"LanguageUnavailable", "Use another language."},
    {"FileNotFound", "Call list_files to see what there is."},
    {"InvalidPath", "Name another path. Unless the session is writable, it must be in /workspace, /tmp or ~."},
    {"CommandNotFound", "This tool needs bash, which the session lacks. Use execute_code, or call reset_session."},
    {"ProcessNotFound", "Call list_processes to see what there is."},
    {"ProcessExists", "Choose another name, or end that process with write_process."},
    {"TooManyProcesses", "End a process that you no longer need, with write_process."},
    {"StdinFull", "The process is not reading its input, and nothing was sent."},
    {"StdinClosed", "Call read_process to see its last output."},
    {"OptionConflict", "The session exists already, so choose another session_id."},
    {"PackageNotFound", "Check the name and the version, or do without it."},
    {"PackageConflict", "Ask for another version."},
    {"NotAllowed", "The operator forbids this, so do not try it again: find another way."},
    {"DiskFull", "Delete files that you no longer need."},
    {"timeout", "Do less in one call, or pass a larger timeout_s."},
    {"out_of_memory", "Work in smaller pieces, and delete large variables."},
    {"session_lost", "The session's variables and files are gone, and nothing ran. Call reset_session, and then set "
                     "up again what you need."},
    {"interrupted", "The sandbox vanished meanwhile, so the code may or may not have taken effect. Call "
                    "reset_session, and then set up again what you need."},
    {"unavailable", "Nothing ran, and it was not your fault. Make the same call again in a moment."},
    {"cancelled", "Call again only if it is still wanted."},
    {"rejected", "Nothing ran. Change the arguments, and call again."},
    {"error", "Correct the cause, and call again. What ran before the error has taken effect."},
};

static bool is_image(const json_t *artifact) {
    static const char *const types[] = {"image/png", "image/jpeg", "image/gif", "image/webp"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (value_has_text(artifact, "media_type", types[i]))
            return value_get_int(artifact, "size", 0) > 0;
    return false;
}

struct allowance {
    int64_t images, bytes;
};

/* Call it for each artifact in turn. */
static bool may_show(struct allowance *used, const json_t *artifact) {
    int64_t size = value_get_int(artifact, "size", 0);
    if (!is_image(artifact) || used->images == MCP_IMAGES_MAX || size > (int64_t)MCP_IMAGES_MAX_BYTES - used->bytes)
        return false;
    used->images++;
    used->bytes += size;
    return true;
}

json_t *mcp_content_missing_image(const json_t *result) {
    struct allowance used = {0};
    size_t i;
    json_t *artifact;
    json_array_foreach (value_get(result, "artifacts"), i, artifact)
        if (may_show(&used, artifact) && !value_get(artifact, "data") && value_get_text(artifact, "uri"))
            return artifact;
    return NULL;
}

static const char *text_of(const json_t *map, const char *field) {
    const char *text = value_get_text(map, field);
    return text ? text : "";
}

static void start_line(struct buffer *out) {
    if (out->len && out->data[out->len - 1] != '\n')
        buffer_append(out, "\n", 1);
}

static void add_section(struct buffer *out, const char *heading, const json_t *text) {
    size_t len;
    const char *bytes = value_bytes(text, &len);
    if (!len)
        return;
    start_line(out);
    buffer_printf(out, "%s", heading);
    buffer_append(out, bytes, len);
}

static void add_remark(struct buffer *out, const char *text) {
    start_line(out);
    buffer_printf(out, "[%s]", text);
}

static void add_artifacts(struct buffer *out, json_t *images, const json_t *result) {
    struct allowance used = {0};
    const json_t *artifacts = value_get(result, "artifacts");
    size_t i;
    json_t *artifact;
    json_array_foreach (artifacts, i, artifact) {
        bool shown = may_show(&used, artifact) && value_get(artifact, "data");
        if (shown)
            json_array_append_new(images, value_pack("{sssOsO}", "type", "image", "data", value_get(artifact, "data"),
                                                     "mimeType", value_get(artifact, "media_type")));
        if (i >= NAMED_MAX)
            continue;
        start_line(out);
        buffer_printf(out, "[%s: %s, %lld bytes%s]", is_image(artifact) ? "image" : "file", text_of(artifact, "path"),
                      (long long)value_get_int(artifact, "size", 0),
                      is_image(artifact) && !shown ? "; not shown: the limit is 8 images of 600 KiB together" : "");
    }
    if (json_array_size(artifacts) > NAMED_MAX || value_get(result, "artifacts_ref") ||
        value_get(result, "artifacts_omitted"))
        add_remark(out, "More files were written: call list_files to see them.");
}

static void add_listing(struct buffer *out, const json_t *result) {
    const json_t *entries = value_get(result, "value");
    for (size_t i = 0; i < json_array_size(entries) && i < LISTED_MAX; i++) {
        const json_t *entry = json_array_get(entries, i);
        if (value_has_text(entry, "type", "file"))
            buffer_printf(out, "%s (%lld bytes)\n", text_of(entry, "path"), (long long)value_get_int(entry, "size", 0));
        else
            buffer_printf(out, "%s (%s)\n", text_of(entry, "path"), text_of(entry, "type"));
    }
    if (json_array_size(entries) > LISTED_MAX || value_get(result, "value_ref"))
        add_remark(out, "There are too many to show. List one folder, or search with execute_code.");
}

static void add_installed(struct buffer *out, const json_t *result) {
    size_t i;
    json_t *wheel;
    json_array_foreach (value_get(result, "value"), i, wheel)
        buffer_printf(out, "Installed %s %s\n", text_of(wheel, "name"), text_of(wheel, "version"));
}

/* False if it cannot be shown. */
static bool add_file(struct buffer *out, const json_t *job, const json_t *artifact) {
    size_t len;
    const char *bytes = value_bytes(value_get(artifact, "data"), &len);
    bool more = (int64_t)len == value_get_int(job, "length", -1);
    len -= more ? utf8_unfinished_suffix(bytes, len) : 0;
    if (!bytes || memchr(bytes, 0, len) || !utf8_is_valid(bytes, len)) {
        add_remark(out, "This is not UTF-8 text. Read it with execute_code.");
        return false;
    }
    buffer_append(out, bytes, len);
    if (more)
        buffer_printf(out, "\n[To read on, call read_file with offset=%lld.]",
                      (long long)value_get_int(job, "offset", 0) + (long long)len);
    return true;
}

static void add_process_state(struct buffer *out, const json_t *process) {
    if (value_get_flag(process, "running"))
        buffer_printf(out, "running");
    else
        buffer_printf(out, "ended, with exit code %lld", (long long)value_get_int(process, "exit_code", 0));
}

static void add_process_output(struct buffer *out, const json_t *result) {
    const json_t *value = value_get(result, "value");
    if (value_get_int(value, "stdout_dropped", 0))
        buffer_printf(out, "[%lld earlier bytes were dropped.]", (long long)value_get_int(value, "stdout_dropped", 0));
    add_section(out, "", value_get(result, "stdout"));
    start_line(out);
    buffer_printf(out, "[The process %s ", value_get_flag(value, "running") ? "is" : "has");
    add_process_state(out, value);
    if (value_get_flag(value, "running") || value_get_flag(value, "more"))
        buffer_printf(out, ". %s, call read_process with offset=%lld",
                      value_get_flag(value, "more") ? "For the rest of its output" : "For new output",
                      (long long)value_get_int(value, "stdout_offset", 0));
    buffer_printf(out, ".]");
}

static void add_processes(struct buffer *out, const json_t *result) {
    size_t i, j;
    json_t *process, *argument;
    json_array_foreach (value_get(result, "value"), i, process) {
        buffer_printf(out, "%s (", text_of(process, "process"));
        add_process_state(out, process);
        buffer_printf(out, "):");
        json_array_foreach (value_get(process, "argv"), j, argument)
            buffer_printf(out, " %s", value_is_text(argument) ? json_string_value(argument) : "");
        buffer_printf(out, "\n");
    }
}

static void add_state(struct buffer *out, const json_t *result) {
    if (value_get_flag(result, "interpreter_lost"))
        add_remark(out, "The interpreter was restarted: its variables are gone, and the files remain.");
    if (value_has_text(result, "session_state", "restarted"))
        add_remark(out, "The session had been lost, and is now empty.");
    size_t i;
    json_t *name;
    json_array_foreach (value_get(result, "refused_hosts"), i, name) {
        if (!i)
            add_remark(out, "The sandbox was refused these hosts:");
        buffer_printf(out, " %s", value_is_text(name) ? json_string_value(name) : "");
    }
    if (!json_array_size(value_get(result, "lost")))
        return;
    add_remark(out, "The session was restored from a checkpoint without these variables and processes:");
    json_array_foreach (value_get(result, "lost"), i, name)
        buffer_printf(out, " %s", value_is_text(name) ? json_string_value(name) : "");
}

static void add_failure(struct buffer *out, const json_t *result, bool is_command) {
    const json_t *error = value_get(result, "error");
    add_section(out, "", value_get(error, "traceback"));
    start_line(out);
    if (is_command && value_has_text(error, "name", "NonZeroExit")) {
        buffer_printf(out, "[exit code %lld]", (long long)value_get_int(result, "exit_code", 0));
        return;
    }
    buffer_printf(out, "[%s] %s: %s\n", text_of(result, "status"), text_of(error, "name"), text_of(error, "message"));
    if (value_has_text(error, "name", "NameError") && value_has_text(result, "session_state", "new"))
        buffer_printf(out, "This session is new, so it has nothing from earlier calls. ");
    for (size_t i = 0; i < COUNT_OF(advice); i++) {
        if (value_has_text(error, "name", advice[i].cause) || value_has_text(result, "status", advice[i].cause)) {
            buffer_printf(out, "%s", advice[i].text);
            return;
        }
    }
}

static json_t *assemble(const struct buffer *text, json_t *images, bool failed) {
    json_t *content = value_pack("[{ssso}]", "type", "text", "text", value_text(text->data, text->len));
    json_array_extend(content, images);
    return value_pack("{sosb}", "content", content, "isError", failed);
}

static bool is_for(const json_t *job, const char *tool) {
    return value_has_text(job, "tool", tool);
}

static const char *note_for_no_output(const json_t *job) {
    if (is_for(job, "read_file") || is_for(job, "list_files"))
        return "It is empty.";
    if (is_for(job, "list_processes"))
        return "There are none.";
    return is_for(job, "execute_code") || is_for(job, "run_command") ? "Done, with no output." : "Done.";
}

json_t *mcp_content_of(const json_t *job, const json_t *result) {
    scoped_buffer struct buffer text = {0};
    scoped_json json_t *images = must(json_array());
    const json_t *first = json_array_get(value_get(result, "artifacts"), 0);
    bool ok = value_has_text(result, "status", "ok"), shown = true;
    if (ok && is_for(job, "read_file") && !is_image(first)) {
        shown = add_file(&text, job, first);
    } else if (ok && is_for(job, "list_files")) {
        add_listing(&text, result);
    } else if (ok && is_for(job, "read_process")) {
        add_process_output(&text, result);
    } else if (ok && is_for(job, "list_processes")) {
        add_processes(&text, result);
    } else if (is_for(job, "start_process") || is_for(job, "write_process")) {
        if (ok)
            add_remark(&text, "Done. Call read_process for its output.");
    } else {
        if (is_for(job, "install_package"))
            add_installed(&text, result);
        add_section(&text, "", value_get(result, "stdout"));
        add_section(&text, "[stderr]\n", value_get(result, "stderr"));
        add_section(&text, text.len ? "[value]\n" : "", value_get(result, "repr"));
        add_artifacts(&text, images, result);
    }
    if (!ok)
        add_failure(&text, result, is_for(job, "run_command") || is_for(job, "edit_file"));
    if (!text.len)
        add_remark(&text, note_for_no_output(job));
    add_state(&text, result);
    return assemble(&text, images, !ok || !shown);
}

json_t *mcp_content_of_error(const struct dispatch_error *error) {
    scoped_buffer struct buffer text = {0};
    buffer_printf(&text, "%s: %s\n%s", error->name, error->message,
                  error->status == 429 || error->status >= 500
                      ? "The service is at fault, not your call. Try once more in a moment, and then tell the user."
                      : "Nothing ran. Change the arguments, and call again.");
    return assemble(&text, NULL, true);
}
