#include "worker/cli/commands/run/job.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text_file.h"
#include "common/wire/job.h"

static const char *inline_code(const struct run_flags *flags, const char *file) {
    const char *variable = getenv("PYTHON_CODE");
    return flags->code || file || !variable || !*variable ? flags->code : variable;
}

bool run_job_is_inline(const struct run_flags *flags, const char *file) {
    return inline_code(flags, file) != NULL;
}

/* From `#!/bin/sh -e` or `#!/usr/bin/env node`. */
static const char *language_of_script(const char *code) {
    static const char *const programs[][2] = {
        {"sh", "bash"}, {"bash", "bash"}, {"Rscript", "r"}, {"node", "javascript"}, {"nodejs", "javascript"},
    };
    if (strncmp(code, "#!", 2) != 0)
        return NULL;
    for (const char *at = code + 2; *at && *at != '\n';) {
        size_t len = strcspn(at, "/ \t\r\n");
        for (size_t i = 0; at[len] != '/' && i < COUNT_OF(programs); i++)
            if (len == strlen(programs[i][0]) && memcmp(at, programs[i][0], len) == 0)
                return programs[i][1];
        at += len ? len : 1;
    }
    return NULL;
}

static bool has_ending(const char *file, const char *ending) {
    const char *dot = file ? strrchr(file, '.') : NULL;
    return dot && strcasecmp(dot, ending) == 0;
}

static const char *language_of(const char *file, const json_t *job) {
    static const char *const endings[][2] = {
        {".sh", "bash"},       {".bash", "bash"},      {".r", "r"},
        {".js", "javascript"}, {".mjs", "javascript"}, {".cjs", "javascript"},
    };
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (has_ending(file, endings[i][0]))
            return endings[i][1];
    return language_of_script(json_string_value(value_get(job, "code")));
}

static int set_from_file(json_t *job, const char *field, const char *path, struct error *err) {
    scoped_buffer struct buffer text = {0};
    if (text_file_read(path, RECORD_MAX_BYTES, &text, err) < 0)
        return -1;
    return json_object_set_new(job, field, value_text(text.data, text.len));
}

static int set_code(json_t *job, const struct run_flags *flags, const char *file, struct error *err) {
    if (flags->code && file)
        return error_set(err, ERROR_INVALID, "give the code with -c or in a file, not both");
    /* Refuse notebooks and job files: JSON is often valid Python, so running them would do nothing and succeed. */
    if (has_ending(file, ".ipynb"))
        return error_set(err, ERROR_INVALID, "%s is a notebook: use `sandfleet replay`", file);
    if (has_ending(file, ".json") || has_ending(file, ".jsonl"))
        return error_set(err, ERROR_INVALID, "%s is not code: for jobs, use `sandfleet submit`", file);
    if (inline_code(flags, file))
        return flag_set_text(job, "code", inline_code(flags, file), err);
    bool may_read = file || !isatty(STDIN_FILENO);
    if (may_read && set_from_file(job, "code", file ? file : "-", err) < 0)
        return -1;
    if (!file && !json_string_length(value_get(job, "code")))
        return error_set(err, ERROR_INVALID, "there is no code to run: give -c CODE, a file, stdin or PYTHON_CODE");
    return 0;
}

static int set_event(json_t *job, const char *event, struct error *err) {
    scoped_buffer struct buffer text = {0};
    if (*event != '@')
        buffer_append(&text, event, strlen(event));
    else if (text_file_read(event + 1, RECORD_MAX_BYTES, &text, err) < 0)
        return error_wrap(err, "--event");
    json_t *value = codec_decode(ENCODING_JSON, text.data ? text.data : "", text.len, err);
    return value ? json_object_set_new(job, "event", value) : error_wrap(err, "--event");
}

static int count_stdin_readers(const struct run_flags *flags, const char *file) {
    return (!inline_code(flags, file) && (!file || strcmp(file, "-") == 0)) +
           (flags->stdin_file && strcmp(flags->stdin_file, "-") == 0) +
           (flags->event && strcmp(flags->event, "@-") == 0);
}

static int set_cell(json_t *job, const struct run_flags *flags, const struct text_list *arguments, struct error *err) {
    const char *file = arguments->count ? arguments->items[0] : NULL;
    if (arguments->count > 1)
        return error_set(err, ERROR_INVALID, "there is one argument too many; to run a program, give --exec");
    if (flags->place.cwd || flags->place.run_as)
        return error_set(err, ERROR_INVALID, "--cwd and --run-as are for a program, so they need --exec");
    if (count_stdin_readers(flags, file) > 1)
        return error_set(err, ERROR_INVALID, "only one of the code, --stdin and --event can come from stdin");
    if (flags->event || flags->handler)
        json_object_set_new(job, "op", json_string(op_name(OP_INVOKE)));
    if (set_code(job, flags, file, err) < 0 ||
        flag_set_text(job, "language", flags->language ? flags->language : language_of(file, job), err) < 0 ||
        flag_set_text(job, "interpreter", flags->interpreter, err) < 0 ||
        flag_set_text(job, "handler", flags->handler, err) < 0)
        return -1;
    return flags->event ? set_event(job, flags->event, err) : 0;
}

static int set_program(json_t *job, const struct run_flags *flags, const struct text_list *argv, struct error *err) {
    if (!argv->count || flags->code || flags->language || flags->interpreter || flags->event || flags->handler)
        return error_set(err, ERROR_INVALID, "--exec takes a program after --, and no code, language or handler");
    json_object_set_new(job, "op", json_string(op_name(OP_COMMAND)));
    return flag_set_list(job, "argv", argv, err);
}

static void set_seconds(json_t *job, const char *field, int64_t ms) {
    if (ms)
        json_object_set_new(job, field, json_real((double)ms / 1000));
}

json_t *run_job_make(const struct run_flags *flags, const struct text_list *arguments, struct error *err) {
    char id[33];
    random_hex(id, sizeof id - 1);
    scoped_json json_t *job = value_pack("{ss}", "id", id);
    set_seconds(job, "timeout_s", flags->timeout_ms);
    set_seconds(job, "cpu_timeout_s", flags->cpu_timeout_ms);
    if (flags->stream)
        json_object_set_new(job, "stream", json_true());
    if ((flags->exec ? set_program : set_cell)(job, flags, arguments, err) < 0 ||
        session_flags_apply(&flags->place, job, err) < 0 || flag_set_list(job, "collect", &flags->collect, err) < 0 ||
        flag_set_text(job, "stdin_path", flags->stdin_path, err) < 0 ||
        (flags->stdin_file && set_from_file(job, "stdin", flags->stdin_file, err) < 0))
        return NULL;
    if (flags->collect.count == 1 && !*flags->collect.items[0])
        json_array_clear(value_get(job, "collect"));
    return json_incref(job);
}
