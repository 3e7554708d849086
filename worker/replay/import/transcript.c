/* Builds runs from a conversation, for the importers of agents' logs. Each tool call becomes a step, and the answer
 * with the same id becomes that step's result. When the conversation ends, the row of the program that wrote it
 * (agents/agent.h) is applied to the steps. */
#include <string.h>

#include "worker/replay/import/importers.h"

#define IMAGE_MAX_BYTES 512

void transcript_open(struct import *import, const json_t *name, const char *format) {
    transcript_finish(import);
    import->recognised = true;
    import->transcript = (struct transcript){.steps = must(json_array()),
                                             .unanswered = must(json_object()),
                                             .early = must(json_object()),
                                             .facts = must(json_object()),
                                             .name = json_incref((json_t *)name),
                                             .format = format ? format : "openai-chat",
                                             .line = import->line};
}

/* If a log states a fact twice, the first counts. */
static void note_fact(json_t *facts, const char *key, const json_t *value, const char *path) {
    scoped_json json_t *fact = value_get(facts, key) ? NULL : agent_follow_path(value, path);
    size_t len = slice_of_value(fact).len;
    if (strcmp(key, "image") != 0 || (len && len <= IMAGE_MAX_BYTES))
        json_object_set(facts, key, fact);
}

void transcript_observe(struct import *import, const json_t *value) {
    struct transcript *transcript = &import->transcript;
    if (!transcript->agent)
        transcript->agent = agent_by_marks(value);
    note_fact(transcript->facts, "sandbox", value, "sandbox");
    for (const char *const *path = (const char *[]){"image", "docker_image", "image_name", "extra.image", NULL};
         *path && !transcript->loose; path++)
        note_fact(transcript->facts, "image", value, *path);
    if (!transcript->agent)
        return;
    note_fact(transcript->facts, "folder", value, transcript->agent->folder_path);
    note_fact(transcript->facts, "image", value, transcript->agent->image_path);
    note_fact(transcript->facts, "env", value, transcript->agent->env_path);
    note_fact(transcript->facts, "shell_option", value, transcript->agent->shell_option_path);
}

static void report(struct import *import, json_t *step, const char *failure, const char *reason) {
    import_problem(import, value_get_int(step, "line", 0), "%s, call to %.60s: %s", value_get_text(step, "place"),
                   value_get_text(step, "tool"), failure);
    step_skip(step, reason);
}

static void append_under(json_t *lists, const char *id, json_t *item) {
    if (!json_object_get(lists, id))
        json_object_set_new(lists, id, must(json_array()));
    json_array_append(json_object_get(lists, id), item);
}

/* The oldest item under the id, or NULL. */
static json_t *take_under(json_t *lists, const char *id) {
    json_t *list = json_object_get(lists, id), *item = json_incref(json_array_get(list, 0));
    if (json_array_size(list) == 1)
        json_object_del(lists, id);
    else
        json_array_remove(list, 0);
    return item;
}

static void set_result(json_t *step, json_t *result) {
    if (value_get(step, "job") || value_get(step, "poll"))
        json_object_set(step, "result", result);
}

json_t *transcript_call(struct import *import, const char *place, const char *id, const char *tool, json_t *arguments,
                        bool raw) {
    struct transcript *transcript = &import->transcript;
    json_t *step =
        value_pack("{sssosIsI}", "place", place, "tool", tool ? value_text(tool, strlen(tool)) : json_string("a tool"),
                   "line", (json_int_t)import->line, "turn", (json_int_t)transcript->turn);
    json_array_append_new(transcript->steps, step);
    struct error err;
    if (!tool)
        report(import, step, "it has no name", "the call is broken");
    else if (code_tool_read(step, import->hooks->tools, tool, arguments, raw, &err) < 0)
        report(import, step, err.message, "the call is broken");
    /* Once the log is known to run oldest first, an earlier answer cannot be this call's. It belongs to a call from
     * before the log began. */
    scoped_json json_t *early = id && !transcript->oldest_first ? take_under(transcript->early, id) : NULL;
    transcript->newest_first |= early != NULL;
    if (early)
        set_result(step, early);
    else
        append_under(transcript->unanswered, id ? id : "", step);
    return step;
}

void transcript_answer(struct import *import, const char *id, json_t *result) {
    struct transcript *transcript = &import->transcript;
    /* Without an id, it is for the oldest call that waits. */
    const char *key = id ? id : json_object_iter_key(json_object_iter(transcript->unanswered));
    scoped_json json_t *step = key ? take_under(transcript->unanswered, key) : NULL;
    transcript->oldest_first |= step && value_get_int(step, "turn", 0) != (int64_t)transcript->turn;
    if (step)
        set_result(step, result);
    else if (id)
        append_under(transcript->early, id, result);
    json_decref(result);
}

void transcript_skip_call(struct import *import, const char *id, const char *reason) {
    json_t *step = id ? json_array_get(json_object_get(import->transcript.unanswered, id), 0) : NULL;
    if (value_get(step, "job"))
        step_skip(step, reason);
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
        json_object_clear(transcript->early);
    }
}

/* The calls of one turn keep their order. */
static void reverse_turns(json_t *steps) {
    scoped_json json_t *old = must(json_copy(steps));
    json_array_clear(steps);
    for (size_t end = json_array_size(old), start = end; end; end = start) {
        const json_t *turn = value_get(json_array_get(old, end - 1), "turn");
        while (start && json_equal(value_get(json_array_get(old, start - 1), "turn"), turn))
            start--;
        for (size_t i = start; i < end; i++)
            json_array_append(steps, json_array_get(old, i));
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

/* A program's own log may well end, or be interrupted, before an answer. */
static void finish_step(struct import *import, const struct agent *agent, json_t *step, bool echoes) {
    json_t *result = value_get(step, "job") ? value_get(step, "result") : NULL;
    if (!value_get(step, "skip") && !result && agent->owns_machine)
        step_skip(step, "the call has no answer");
    else if (!value_get(step, "skip") && !result)
        report(import, step, "it has no answer", "the call has no answer");
    else if (result && !json_object_size(result) && !value_get(step, "edit"))
        step_skip(step, "its output was not recorded");
    else if (result && echoes)
        json_object_set_new(result, "echoes", json_true());
    json_object_del(step, "line");
    json_object_del(step, "turn");
}

/* Calls that name different sessions do not share their state, so each session is a run. */
static void emit_runs(struct import *import) {
    struct transcript *transcript = &import->transcript;
    if (transcript->newest_first && !transcript->oldest_first)
        reverse_turns(transcript->steps);
    const struct agent *agent = transcript->agent ? transcript->agent : agent_by_steps(transcript->steps);
    agent_unwrap_steps(agent, transcript->steps);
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
        finish_step(import, agent, step, echoes);
        session = value_get_text(step, "session") ? value_get_text(step, "session") : session;
        append_under(sessions, session, step);
    }
    json_object_foreach (sessions, session, steps) {
        json_t *run = import_new_run(import, transcript->name, transcript->format, transcript->line, steps);
        if (json_object_size(sessions) > 1)
            json_object_set_new(run, "name", value_pack("s++", value_get_text(run, "name"), "/", session));
        agent_shape_run(agent, transcript->facts, run);
        import_take_sandbox(run, value_get(transcript->facts, "sandbox"));
        if (transcript->continuation)
            json_object_set_new(run, "note", json_string("its continuation was not read"));
        import_emit(import, run);
    }
}

void transcript_finish(struct import *import) {
    struct transcript *transcript = &import->transcript;
    if (transcript->steps && !transcript->too_large)
        emit_runs(import);
    json_t *held[] = {transcript->steps,        transcript->unanswered, transcript->early,
                      transcript->facts,        transcript->name,       transcript->prose,
                      transcript->continuation, transcript->previous,   transcript->time};
    for (size_t i = 0; i < COUNT_OF(held); i++)
        json_decref(held[i]);
    free(transcript->prose_place);
    *transcript = (struct transcript){0};
}
