#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "common/wire/json_stream.h"
#include "worker/replay/import/importers.h"

#define UNKNOWN_FORMAT "this is not a recording, a notebook, an OpenAI or Anthropic transcript, or an ATIF trajectory"

void import_problem(struct import *import, int64_t line, const char *format, ...) {
    import->has_problem = true;
    if (import->tentative && !import->recognised)
        return;
    char message[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);
    import->hooks->problem(import->hooks->arg, import->file, line, message);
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

void import_emit(struct import *import, json_t *run) {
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
    if (!recording && !notebook && !is_atif(value))
        return messages_import(import, value);
    transcript_finish(import);
    import->recognised = true;
    if (recording)
        recording_add_line(import, value);
    else if (notebook)
        notebook_import(import, value);
    else
        atif_import(import, value);
    return true;
}

static void import_value(struct import *import, json_t *value, uint64_t array) {
    struct transcript *transcript = &import->transcript;
    bool continues = transcript->steps && transcript->loose && transcript->array == array;
    if (messages_is_one(value) && !json_is_object(value_get(value, "job"))) {
        if (!continues) {
            transcript_open(import, NULL, NULL);
            transcript->loose = true;
            transcript->array = array;
        }
        messages_add(import, value);
    } else if (import_whole(import, value)) {
        return;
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
    scoped_json json_t *value = item->values <= RUN_MAX_VALUES ? import_decode(text, &failure) : NULL;
    import->line = item->line;
    if (value) {
        import_value(import, value, item->array);
        return;
    }
    if (item->values > RUN_MAX_VALUES)
        import_problem(import, item->line, "this holds more than %d values, which is the limit", RUN_MAX_VALUES);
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

struct import *import_open(const char *file, bool tentative, const struct import_hooks *hooks) {
    struct import *import = memory_zeroed(sizeof *import);
    *import = (struct import){.file = file,
                              .hooks = hooks,
                              .tentative = tentative,
                              .stream = json_stream_open(RUN_MAX_BYTES),
                              .broken_sessions = must(json_object())};
    return import;
}

bool import_feed(struct import *import, const void *bytes, size_t len) {
    json_stream_feed(import->stream, bytes, len);
    return drain(import);
}

bool import_close(struct import *import) {
    json_stream_end(import->stream);
    drain(import);
    transcript_finish(import);
    recording_finish(import);
    bool recognised = import->recognised;
    if (!recognised && !import->has_problem)
        import_problem(import, import->line, import->line ? UNKNOWN_FORMAT : "the file holds no runs");
    json_stream_close(import->stream);
    json_decref(import->broken_sessions);
    free(import);
    return recognised;
}
