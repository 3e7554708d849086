/* Builds runs from a conversation, for the importers of messages and of ATIF. Each tool call becomes a step, and the
 * answer with the same id becomes that step's result. */
#include <string.h>

#include "worker/replay/import/importers.h"

void transcript_open(struct import *import, const json_t *name, const char *format) {
    transcript_finish(import);
    import->recognised = true;
    import->transcript = (struct transcript){.steps = must(json_array()),
                                             .unanswered = must(json_object()),
                                             .name = json_incref((json_t *)name),
                                             .format = format ? format : "openai-chat",
                                             .line = import->line};
}

static void report(struct import *import, json_t *step, const char *failure, const char *reason) {
    import_problem(import, value_get_int(step, "line", 0), "%s, call to %.60s: %s", value_get_text(step, "place"),
                   value_get_text(step, "tool"), failure);
    json_object_set_new(step, "skip", json_string(reason));
}

json_t *transcript_call(struct import *import, const char *place, const char *id, const char *tool, json_t *arguments,
                        bool raw) {
    struct transcript *transcript = &import->transcript;
    json_t *step =
        value_pack("{sssssI}", "place", place, "tool", tool ? tool : "a tool", "line", (json_int_t)import->line);
    json_array_append_new(transcript->steps, step);
    struct error err;
    if (!tool)
        report(import, step, "it has no name", "the call is broken");
    else if (code_tool_read(step, import->hooks->tools, tool, arguments, raw, &err) < 0)
        report(import, step, err.message, "the call is broken");
    id = id ? id : "";
    if (!json_object_get(transcript->unanswered, id))
        json_object_set_new(transcript->unanswered, id, must(json_array()));
    json_array_append(json_object_get(transcript->unanswered, id), step);
    return step;
}

void transcript_answer(struct import *import, const char *id, json_t *result) {
    json_t *unanswered = import->transcript.unanswered;
    if (!id) /* It is for the oldest call that waits. */
        id = json_object_iter_key(json_object_iter(unanswered));
    json_t *waiting = id ? json_object_get(unanswered, id) : NULL, *step = json_array_get(waiting, 0);
    if (value_get(step, "job"))
        json_object_set(step, "result", result);
    json_decref(result);
    if (json_array_size(waiting) == 1)
        json_object_del(unanswered, id);
    else
        json_array_remove(waiting, 0);
}

void transcript_count_value(struct import *import) {
    struct transcript *transcript = &import->transcript;
    if (!transcript->steps)
        return;
    if (!transcript->too_large)
        transcript->too_large = !import_grow_run(import, transcript->line, &transcript->size, import->size);
    if (transcript->too_large) { /* It stays open, so that the rest of its messages are not taken for a new run. */
        json_array_clear(transcript->steps);
        json_object_clear(transcript->unanswered);
    }
}

static bool shows_values(const json_t *steps) {
    for (size_t i = 0; i < json_array_size(steps); i++) {
        struct slice output = slice_of_value(value_get(value_get(json_array_get(steps, i), "result"), "output"));
        if (slice_find(output, "Out[") || slice_find(output, "Cell In["))
            return true;
    }
    return false;
}

static void finish_step(struct import *import, json_t *step, bool echoes) {
    json_t *result = value_get(step, "result");
    if (!value_get(step, "skip") && !result)
        report(import, step, "it has no answer", "the call has no answer");
    else if (result && !json_object_size(result))
        json_object_set_new(step, "skip", json_string("its output was not recorded"));
    else if (result && echoes)
        json_object_set_new(result, "echoes", json_true());
    json_object_del(step, "line");
}

/* Calls that name different sessions do not share their state, so each session is a run. */
static void emit_runs(struct import *import) {
    struct transcript *transcript = &import->transcript;
    scoped_json json_t *sessions = must(json_object());
    const char *session = NULL;
    bool echoes = shows_values(transcript->steps);
    json_t *step, *steps;
    size_t index;
    json_array_foreach (transcript->steps, index, step)
        session = session ? session : value_get_text(step, "session");
    session = session ? session : "";
    json_object_set_new(sessions, session, must(json_array()));
    json_array_foreach (transcript->steps, index, step) {
        finish_step(import, step, echoes);
        session = value_get_text(step, "session") ? value_get_text(step, "session") : session;
        if (!json_object_get(sessions, session))
            json_object_set_new(sessions, session, must(json_array()));
        json_array_append(json_object_get(sessions, session), step);
    }
    json_object_foreach (sessions, session, steps) {
        json_t *run = import_new_run(import, transcript->name, transcript->format, transcript->line, steps);
        if (json_object_size(sessions) > 1)
            json_object_set_new(run, "name", value_pack("s++", value_get_text(run, "name"), "/", session));
        import_emit(import, run);
    }
}

void transcript_finish(struct import *import) {
    struct transcript *transcript = &import->transcript;
    if (transcript->steps && !transcript->too_large)
        emit_runs(import);
    json_decref(transcript->steps);
    json_decref(transcript->unanswered);
    json_decref(transcript->name);
    *transcript = (struct transcript){0};
}
