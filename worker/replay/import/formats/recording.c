/* Imports sandfleet's own recordings (schemas/recording.schema.json). A session's lines need not be next to each
 * other, so they wait in a group file until the input ends. Each session then becomes a run, or several if it was
 * closed or restarted. */
#include <string.h>

#include "common/wire/codec.h"
#include "common/wire/job.h"
#include "worker/replay/import/importers.h"

#define DID_NOT_RUN "expired unavailable session_lost rejected"
#define DELIVERY_FIELDS "id session v continues if_lost user reply_to expires_at meta stream"

/* The run that is being built from a session's lines. A new one begins wherever the session was empty. */
struct session_run {
    struct import *import;
    json_t *run, *sandbox;
    size_t runs_begun;
    struct import_size size;
    bool has_run;
    bool too_large; /* It has been reported, and keeps no steps. */
    json_t *forks;  /* A session's name to where in `parents` the steps that made it are. */
    struct value_file parents;
};

static char *name_of(const json_t *name) {
    return json_is_integer(name) ? text_format("%lld", json_integer_value(name)) : text_copy(slice_of_value(name).at);
}

void recording_add_line(struct import *import, json_t *line) {
    struct error err;
    if (!import->recording.values.stream && value_file_open(&import->recording.values, &err) < 0) {
        import_problem(import, import->line, "%s", err.message);
        return;
    }
    scoped_text char *session = name_of(value_get(value_get(line, "job"), "session"));
    scoped_text char *key = *session ? text_format("s%s", session) : text_format("%zu", import->recording.count);
    json_object_update_new(line, value_pack("{sIsIsI}", "line", (json_int_t)import->line, "bytes",
                                            (json_int_t)import->size.bytes, "values", (json_int_t)import->size.values));
    group_file_add(&import->recording, key, 0, line);
}

/* `record` writes the session first, so that even a line cut short says whose step is missing. */
void recording_note_broken(struct import *import, struct slice line) {
    const char *job = slice_find(line, "\"job\""),
               *open = job ? memchr(job, '{', line.len - (size_t)(job - line.at)) : NULL;
    if (!open)
        return;
    struct slice rest = slice_from(line, (size_t)(open - line.at));
    scoped_json json_t *found = codec_salvage(ENCODING_JSON, rest.at, rest.len, (const char *[]){"session", NULL});
    scoped_text char *session = name_of(value_get(found, "session"));
    if (*session && strlen(session) <= NAME_MAX_BYTES && !json_object_get(import->broken_sessions, session))
        json_object_set_new(import->broken_sessions, session, json_integer(import->line));
}

static void end_run(struct session_run *current) {
    if (current->too_large)
        json_decref(current->run);
    else if (current->run)
        import_emit(current->import, current->run);
    current->run = NULL;
    current->has_run = current->too_large = false;
    current->size = (struct import_size){0};
}

static json_t *inherited_steps(struct session_run *current, const char *session) {
    int64_t offset = value_get_int(current->forks, session, -1);
    json_t *steps = offset < 0 ? NULL : value_file_read(&current->parents, &offset);
    json_object_del(current->forks, session);
    return steps ? steps : must(json_array());
}

static void begin_run(struct session_run *current, const json_t *line) {
    const json_t *job = value_get(line, "job"), *name = value_get(job, value_get(job, "session") ? "session" : "id");
    scoped_text char *session = name_of(name);
    scoped_json json_t *steps = inherited_steps(current, session);
    scoped_text char *text =
        current->runs_begun++ ? text_format("%s (%zu)", session, current->runs_begun) : text_copy(session);
    scoped_json json_t *label = value_text(text, strlen(text));
    current->run = import_new_run(current->import, label, "recording", value_get_int(line, "line", 0), steps);
    if (!value_get(job, "session"))
        json_object_set_new(current->run, "sessionless", json_true());
    if (json_array_size(steps) && !current->sandbox)
        current->sandbox = json_incref(value_get(value_get(json_array_get(steps, 0), "job"), "sandbox"));
    current->has_run = json_array_size(steps) > 0;
}

static void remember_fork(struct session_run *current, const json_t *into) {
    struct error err;
    if (!current->parents.stream && value_file_open(&current->parents, &err) < 0)
        return; /* The copies are then noted as having begun before the recording. */
    scoped_json json_t *steps = must(json_array());
    json_t *step, *name;
    size_t index;
    json_array_foreach (value_get(current->run, "steps"), index, step)
        if (value_get(step, "job"))
            json_array_append_new(steps, value_pack("{sOsO*sb}", "job", value_get(step, "job"), "tool_calls",
                                                    value_get(step, "tool_calls"), "setup", true));
    int64_t offset = value_file_append(&current->parents, steps);
    json_array_foreach (into, index, name) {
        scoped_text char *session = name_of(name);
        json_object_set_new(current->forks, session, json_integer(offset));
    }
}

static const char *find_problem(const json_t *line) {
    const json_t *version = value_get(line, "v"), *result = value_get(line, "result");
    json_t *calls = value_get(line, "tool_calls"), *call;
    if (version && json_number_value(version) != RECORDING_VERSION)
        return "this version of sandfleet reads only recordings with \"v\": 1";
    if (result && !json_is_object(result))
        return "`result` must be a map";
    if (calls && !json_is_array(calls))
        return "`tool_calls` must be a list";
    size_t index;
    json_array_foreach (calls, index, call) {
        const json_t *args = value_get(call, "args"), *kwargs = value_get(call, "kwargs");
        if (!value_get_text(call, "name") || (args && !json_is_array(args)) || (kwargs && !json_is_object(kwargs)))
            return "a tool call needs a `name`, a list of `args` and a map of `kwargs`";
        /* A job may well have been stopped while it waited. */
        if (!json_object_get(call, "value") && !value_get(call, "error") && !value_get_flag(line, "unanswered") &&
            !word_is_in(value_get_text(result, "status"), "timeout cancelled interrupted out_of_memory"))
            return "a tool call has no answer: neither `value` nor `error`";
    }
    return NULL;
}

static const char *reason_to_skip(const json_t *job, const json_t *result) {
    const char *status = value_get_text(result, "status");
    if (op_is_for_control(job))
        return "a control job";
    if (word_is_in(status, DID_NOT_RUN) && !word_is_in(value_get_text(value_get(result, "error"), "name"), PATH_ERRORS))
        return "it did not run when it was recorded";
    if (word_is_in(status, "cancelled interrupted"))
        return "it was cut off when it was recorded";
    return value_has_text(job, "op", "fork") ? "a fork, whose copies replay as runs of their own" : NULL;
}

static json_t *job_to_send(struct session_run *current, const json_t *recorded) {
    json_t *job = must(json_object()), *value;
    const char *key;
    json_object_foreach ((json_t *)recorded, key, value)
        if (!word_is_in(key, DELIVERY_FIELDS) && !json_is_null(value))
            json_object_set(job, key, value);
    if (!current->sandbox)
        current->sandbox = json_incref(value_get(job, "sandbox"));
    if (current->sandbox)
        json_object_set(job, "sandbox", current->sandbox);
    if (word_is_in(value_get_text(job, "op"), "spawn watch") && !value_get(job, "process"))
        /* The name defaults to the job's id, and the replayed job has another id. */
        json_object_set(job, "process", value_get(recorded, "id"));
    return job;
}

static void count_line(struct session_run *current, const json_t *line) {
    struct import_size size = {(size_t)value_get_int(line, "bytes", 0), (size_t)value_get_int(line, "values", 0)};
    if (!current->too_large)
        current->too_large =
            !import_grow_run(current->import, value_get_int(current->run, "line", 0), &current->size, size);
    if (current->too_large)
        json_array_clear(value_get(current->run, "steps"));
}

static void add_step(struct session_run *current, const json_t *line) {
    json_t *job = value_get(line, "job"), *result = value_get(line, "result");
    int64_t number = value_get_int(line, "line", 0);
    const char *failure = find_problem(line), *skip = failure ? failure : reason_to_skip(job, result);
    const char *state = value_get_text(result, "session_state");
    if (current->has_run && word_is_in(state, "new restarted") && !value_has_text(job, "op", "reset"))
        end_run(current);
    if (!current->run)
        begin_run(current, line);
    if (!current->has_run && word_is_in(state, "kept restored") && !value_has_text(job, "op", "reset"))
        json_object_set_new(current->run, "note", json_string("its session began before the recording did"));
    if (!skip && value_has_text(job, "op", "spawn") && !value_get(current->run, "note"))
        json_object_set_new(current->run, "note",
                            json_string("input and signals for its spawned programs are not recorded"));
    current->has_run |= !skip || state;

    scoped_text char *place = text_format("line %lld", (long long)number);
    json_t *step = value_pack("{ss}", "place", place);
    if (!skip) {
        json_object_set_new(step, "job", job_to_send(current, job));
        json_object_set(step, "result", result);
        json_object_set(step, "tool_calls", value_get(line, "tool_calls"));
    } else {
        json_object_set(step, "tool", value_get(job, "op"));
    }
    if (!skip && !result && value_get_flag(line, "unanswered"))
        skip = "it had no result yet when it was recorded";
    else if (!skip && !result)
        skip = failure = "the job has no result";
    if (failure)
        import_problem(current->import, number, "%s", failure);
    if (skip)
        step_skip(step, skip);
    json_array_append_new(value_get(current->run, "steps"), step);
    count_line(current, line);

    scoped_text char *session = name_of(value_get(job, "session"));
    if (failure || number > value_get_int(current->import->broken_sessions, session, INT64_MAX))
        json_object_set_new(current->run, "note", json_string("one of its lines could not be read"));
    if (value_has_text(job, "op", "fork") && value_has_text(result, "status", "ok"))
        remember_fork(current, value_get(job, "into"));
    if (!skip && value_has_text(job, "op", "close")) {
        end_run(current);
        json_decrefp(&current->sandbox);
    }
}

void recording_finish(struct import *import) {
    struct session_run current = {.import = import, .forks = must(json_object())};
    bool first;
    for (json_t *line; (line = group_file_next(&import->recording, &first)); json_decref(line)) {
        if (first) {
            end_run(&current);
            json_decrefp(&current.sandbox);
            current.runs_begun = 0;
        }
        add_step(&current, line);
    }
    end_run(&current);
    struct error err;
    if (value_file_check(&import->recording.values, &err) < 0 || value_file_check(&current.parents, &err) < 0)
        import_problem(import, 0, "%s", err.message);
    json_decref(current.sandbox);
    json_decref(current.forks);
    value_file_close(&current.parents);
    group_file_close(&import->recording);
}
