#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "common/base/text.h"
#include "common/wire/job.h"
#include "common/wire/json_stream.h"
#include "worker/replay/import/importers.h"

#define UNKNOWN_FORMAT "this is not a recording, a notebook, a transcript, an agent's log or an ATIF trajectory"

const struct import_limits import_usual_limits = {
    .text_bytes = 12 * MIB,                           /* Room for the longest output that is compared, in base64. */
    .files_bytes = JOB_FILES_MAX_BYTES / 3 * 4 + MIB, /* In base64, with their paths. */
    .value = {256 * MIB, 4000000},
    .run = {512 * MIB, 8000000},
};

void import_problem(struct import *import, int64_t line, const char *format, ...) {
    import->has_problem = true;
    if (import->tentative && !import->recognised)
        return;
    char message[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);
    import->hooks->problem(import->hooks->arg, import->following ? import->following : import->file, line, message);
}

json_t *import_new_run(const struct import *import, const json_t *name, const char *format, int64_t line,
                       json_t *steps) {
    const char *slash = strrchr(import->file, '/'), *base = slash ? slash + 1 : import->file;
    scoped_text char *label = json_is_integer(name)      ? text_format("%lld", json_integer_value(name))
                              : slice_of_value(name).len ? text_format("%.200s", json_string_value(name))
                              : line > 1                 ? text_format("%s:%lld", base, (long long)line)
                                                         : text_copy(base);
    return value_pack("{sososIsssO}", "name", value_text(label, strlen(label)), "file",
                      value_text(import->file, strlen(import->file)), "line", (json_int_t)line, "format", format,
                      "steps", steps);
}

void import_take_sandbox(json_t *run, const json_t *stated) {
    scoped_json json_t *sandbox = value_pack("{sO*sO*sO*}", "image", value_get(stated, "image"), "writable",
                                             value_get(stated, "writable"), "workdir", value_get(stated, "workdir"));
    if (json_object_size(sandbox))
        json_object_set(run, "sandbox", sandbox);
}

bool import_grow_run(struct import *import, int64_t line, struct import_size *run, struct import_size more) {
    struct import_size most = import->hooks->limits->run;
    *run = (struct import_size){run->bytes + more.bytes, run->values + more.values};
    if (run->bytes <= most.bytes && run->values <= most.values)
        return true;
    import_problem(import, line, "the run that begins here is larger than the limit of %zu MiB or %zu values",
                   most.bytes / MIB, most.values);
    return false;
}

/* A job's files do not count, since the player can pass them through the store. But a job with a file that was cut must
 * not be sent. */
static bool is_too_large(json_t *job) {
    json_t *file;
    size_t index;
    json_array_foreach (value_get(job, "files"), index, file)
        if (slice_ends(slice_of_value(value_get(file, value_get(file, "text") ? "text" : "data")), LIMITER_TEXT_MARK))
            return true;
    scoped_json json_t *rest = must(json_copy(job));
    scoped_buffer struct buffer encoded = {0};
    json_object_del(rest, "files");
    codec_encode(ENCODING_JSON, rest, &encoded);
    return encoded.len > RECORD_MAX_BYTES;
}

void import_emit(struct import *import, json_t *run) {
    json_t *step;
    size_t index;
    json_array_foreach (value_get(run, "steps"), index, step) {
        if (!value_get(step, "job") || !is_too_large(value_get(step, "job")))
            continue;
        /* A set-up step was already reported in the run from which this one was forked. */
        if (!value_get_flag(step, "setup"))
            import_problem(import, value_get_int(run, "line", 0), "%s: its job is larger than the limit of %zu KiB",
                           value_get_text(step, "place"), RECORD_MAX_BYTES / KIB);
        json_object_del(step, "job");
        json_object_del(step, "result");
        step_skip(step, "its job is too large");
    }
    import->hooks->run(import->hooks->arg, run);
    json_decref(run);
}

/* 0 unless the text begins with the escape of a high (1) or a low (2) surrogate. */
static int surrogate_half(struct slice text) {
    if (text.len < 6 || !slice_starts(text, "\\u") || tolower((unsigned char)text.at[2]) != 'd')
        return 0;
    int digit = tolower((unsigned char)text.at[3]);
    return digit >= 'c' ? 2 : digit >= '8';
}

static size_t mend_in_string(struct buffer *out, struct slice rest) {
    int half = surrogate_half(rest);
    size_t len = half == 1 && surrogate_half(slice_from(rest, 6)) == 2 ? 12
                 : half                                                ? 6
                                                                       : 1U + (*rest.at == '\\' && rest.len > 1);
    buffer_append(out, len == 6 ? "\\ufffd" : rest.at, len);
    return len;
}

static size_t mend_outside_string(struct buffer *out, struct slice rest) {
    struct slice after = rest;
    if (slice_take(&after, "NaN") || slice_take(&after, "Infinity") || slice_take(&after, "-Infinity")) {
        buffer_printf(out, "null");
        return rest.len - after.len;
    }
    size_t len = slice_take_any(&after, DIGITS "+-.eE") ? rest.len - after.len : 1;
    scoped_text char *number = memory_copy(rest.at, len);
    char *end;
    errno = 0;
    (void)strtoll(number, &end, 10);
    const char *quote = !*end && errno == ERANGE ? "\"" : "";
    buffer_printf(out, "%s", quote);
    buffer_append(out, rest.at, len);
    buffer_printf(out, "%s", quote);
    return len;
}

json_t *import_decode(struct slice text, json_error_t *failure) {
    json_t *value = json_loadb(text.at, text.len, JSON_ALLOW_NUL, failure);
    if (value || !text.len)
        return value;
    scoped_buffer struct buffer mended = {0};
    for (bool quoted = false; text.len;) {
        quoted ^= *text.at == '"';
        text = slice_from(text, (quoted ? mend_in_string : mend_outside_string)(&mended, text));
    }
    return json_loadb(mended.data, mended.len, JSON_ALLOW_NUL, failure);
}

static bool is_atif(const json_t *value) {
    return slice_starts(slice_of_value(value_get(value, "schema_version")), "ATIF") ||
           (json_is_object(value_get(value, "agent")) && value_get(value, "steps"));
}

/* Runs of more than one value end when the next value is of another kind. */
static bool import_whole(struct import *import, json_t *value) {
    bool recording = json_is_object(value_get(value, "job"));
    bool notebook = value_get(value, "nbformat") || json_is_array(value_get(value, "cells"));
    if (!recording && !notebook && is_atif(value)) {
        import->recognised = true;
        atif_import(import, value);
        return true;
    }
    if (!recording && !notebook && !swe_agent_is_trajectory(value))
        return messages_import(import, value);
    transcript_finish(import);
    import->recognised = true;
    if (recording)
        recording_add_line(import, value);
    else if (notebook)
        notebook_import(import, value);
    else
        swe_agent_import(import, value);
    return true;
}

/* A line of a program's session log that is no message, but may tell of the session. */
static bool is_session_line(const json_t *value) {
    return (value_get_text(value, "type") || value_get_text(value, "record_type")) && !value_get(value, "messages") &&
           agent_by_marks(value);
}

/* Each Codex log begins with this header, so it separates logs that were concatenated. Before Codex 0.34, the header
 * had no `type`. */
static bool is_session_header(const json_t *value) {
    return value_has_text(value, "type", "session_meta") ||
           (json_object_get(value, "instructions") && value_get(value, "timestamp") && value_get(value, "id") &&
            json_object_size(value) <= 4);
}

static void import_value(struct import *import, json_t *value, uint64_t array) {
    struct transcript *transcript = &import->transcript;
    bool continues = transcript->steps && transcript->loose && transcript->array == array;
    bool is_message = messages_is_one(value) && !json_is_object(value_get(value, "job"));
    if (is_message || is_session_line(value) || is_session_header(value)) {
        if (!continues || (is_session_header(value) && json_array_size(transcript->steps))) {
            transcript_open(import, NULL, NULL);
            transcript->loose = true;
            transcript->array = array;
        }
        transcript_observe(import, value);
        if (is_message)
            messages_add(import, value);
    } else if (import_whole(import, value)) {
        return;
    } else if (value_has_text(value, "object", "list") && json_array_size(value_get(value, "data"))) {
        import_value(import, value_get(value, "data"), array);
    } else if (json_array_size(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            import_value(import, json_array_get(value, i), UINT64_MAX);
    } else if (!value_get_text(value, "type") || !(continues || !import->recognised)) {
        /* Agents' session logs have lines of many other types, before their messages and among them. */
        import_problem(import, import->line, UNKNOWN_FORMAT);
    }
}

static void import_item(struct import *import, const struct json_item *item) {
    struct slice text = {item->bytes, item->len};
    json_error_t failure;
    size_t max_values = import->hooks->limits->value.values;
    bool files_cut = slice_find(text, LIMITER_FILES_MARK);
    scoped_json json_t *value = !files_cut && item->values <= max_values ? import_decode(text, &failure) : NULL;
    import->size = (struct import_size){item->len, item->values};
    import->line = item->line;
    if (value) {
        import_value(import, value, item->array);
        transcript_count_value(import);
        return;
    }
    if (files_cut)
        import_problem(import, item->line, "its files are larger than the limit of %zu MiB", JOB_FILES_MAX_BYTES / MIB);
    else if (item->values > max_values)
        import_problem(import, item->line, "this holds more than %zu values, which is the limit", max_values);
    else if (json_error_code(&failure) == json_error_invalid_utf8)
        import_problem(import, item->line + failure.line - 1, "this is not UTF-8; save the file as UTF-8");
    else
        import_problem(import, item->line + failure.line - 1, "invalid JSON at column %d: %s", failure.column,
                       failure.text);
    recording_note_broken(import, text);
}

static bool drain(struct import *import) {
    while (!import->tentative || import->recognised || !import->has_problem) {
        struct json_item item;
        struct error err;
        enum json_stream_step step = json_stream_next(import->stream, &item, &err);
        if (step == JSON_STREAM_MORE || step == JSON_STREAM_END)
            return true;
        if (step == JSON_STREAM_ITEM) {
            import_item(import, &item);
        } else {
            import_problem(import, item.line, "%s", err.message);
            import->line = item.line;
            recording_note_broken(import, (struct slice){item.bytes, item.len});
        }
    }
    return false;
}

static void begin_stream(struct import *import) {
    const struct import_limits *limits = import->hooks->limits;
    import->limiter = (struct limiter){.max_text_bytes = limits->text_bytes, .max_files_bytes = limits->files_bytes};
    import->stream = json_stream_open(limits->value.bytes);
}

struct import *import_open(const char *file, bool tentative, const struct import_hooks *hooks) {
    struct import *import = memory_zeroed(sizeof *import);
    *import =
        (struct import){.file = file, .hooks = hooks, .tentative = tentative, .broken_sessions = must(json_object())};
    begin_stream(import);
    return import;
}

bool import_feed(struct import *import, const void *bytes, size_t len) {
    scoped_buffer struct buffer kept = {0};
    limiter_feed(&import->limiter, bytes, len, &kept);
    json_stream_feed(import->stream, kept.data, kept.len);
    return drain(import);
}

static void end_stream(struct import *import) {
    scoped_buffer struct buffer kept = {0};
    limiter_end(&import->limiter, &kept);
    json_stream_feed(import->stream, kept.data, kept.len);
    json_stream_end(import->stream);
    drain(import);
    json_stream_close(import->stream);
    import->stream = NULL;
}

const char *import_next_file(struct import *import) {
    end_stream(import);
    const char *name = json_string_value(import->transcript.continuation);
    if (!name || import->transcript.continued)
        return NULL;
    name = text_after(name, "./") ? text_after(name, "./") : name;
    if (!text_is_plain_path(name)) {
        import_problem(import, import->line, "its continuation must be in its folder, and %.200s is not", name);
        return NULL;
    }
    const char *last = import->following ? import->following : import->file, *slash = strrchr(last, '/');
    scoped_text char *path = text_format("%.*s%s", slash ? (int)(slash - last + 1) : 0, last, name);
    text_replace(&import->following, path);
    import->transcript.continued = true;
    begin_stream(import);
    return import->following;
}

bool import_close(struct import *import) {
    if (import->stream)
        end_stream(import);
    transcript_finish(import);
    recording_finish(import);
    bool recognised = import->recognised;
    if (!recognised && !import->has_problem)
        import_problem(import, import->line, import->line ? UNKNOWN_FORMAT : "the file holds no runs");
    free(import->following);
    json_decref(import->broken_sessions);
    free(import);
    return recognised;
}
