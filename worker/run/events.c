#include "worker/run/events.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/wire/reply.h"
#include "worker/run/result/shape.h"

/* Each is above what an honest guest sends. An event that is dropped here leaves a gap in `seq`. */
#define EVENT_TEXT_MAX_BYTES (100 * KIB)
#define JOB_TEXT_MAX_BYTES ((int64_t)(16 * MIB))
#define EVENT_BURST 200
#define EVENT_INTERVAL_MS 20
#define CALLS_MAX_OPEN_BYTES (4 * MIB)

json_t *events_read_output(struct events *events, const json_t *frame, int64_t now_ms) {
    bool output = value_has_text(frame, "event", "stdout") || value_has_text(frame, "event", "stderr");
    if (!output && !value_has_text(frame, "event", "started") && !value_has_text(frame, "event", "heartbeat"))
        return NULL;
    json_t *text = output ? value_get(frame, "text") : NULL;
    size_t len = json_string_length(text);
    int64_t seq = value_get_int(frame, "seq", 0);
    if (!value_get_flag(events->job->body, "stream") || seq <= events->last_seq || (output && !value_is_text(text)) ||
        len > EVENT_TEXT_MAX_BYTES || events->text_bytes + (int64_t)len > JOB_TEXT_MAX_BYTES ||
        events->passed >= EVENT_BURST + (now_ms - events->started_ms) / EVENT_INTERVAL_MS)
        return NULL;
    events->last_seq = seq;
    events->passed++;
    events->text_bytes += (int64_t)len;
    return value_pack("{sssIsO*}", "type", value_get_text(frame, "event"), "seq", (json_int_t)seq, "text", text);
}

static struct tool_call *find_call(struct events *events, const json_t *call) {
    for (size_t i = 0; i < events->open; i++)
        if (json_equal(json_object_get(events->calls[i].event, "call"), call))
            return &events->calls[i];
    return NULL;
}

static json_t *answer_of(const json_t *body) {
    json_t *error = value_get(body, "error"), *value = value_get(body, "value");
    return value_pack("{sssOsO?}", "type", "answer", "call", json_object_get(body, "call"), error ? "error" : "value",
                      error ? error : value);
}

static size_t find_early(const struct events *events, const json_t *call) {
    size_t at = 0;
    while (at < json_array_size(events->early) &&
           !json_equal(json_object_get(json_array_get(events->early, at), "call"), call))
        at++;
    return at;
}

static bool is_offered(const struct job *job, const json_t *name) {
    json_t *tools = value_get(job->body, "tools"), *tool;
    size_t index;
    json_array_foreach (tools, index, tool)
        if (json_equal(tool, name))
            return true;
    return false;
}

/* NULL if the call may go out. */
static const char *reason_to_refuse(const struct events *events, json_t *event, size_t size) {
    struct shape shape = shape_of(event);
    if (!is_offered(events->job, json_object_get(event, "name")))
        return "this job has no such tool";
    if (value_get_int(event, "seq", 0) < 1 || !json_is_array(json_object_get(event, "args")) ||
        !json_is_object(json_object_get(event, "kwargs")) || shape.tagged || shape.nul_key)
        return "a tool's arguments must be plain data";
    if (size > RESULT_MAX_BYTES || shape.depth > VALUE_MAX_DEPTH || shape.items > VALUE_MAX_ITEMS)
        return "a tool's arguments are too large or too deep for a reply; pass a file's name instead";
    if (events->open == GUEST_MAX_OPEN_CALLS || events->open_bytes + size > CALLS_MAX_OPEN_BYTES)
        return "too many tool calls are waiting for an answer";
    return NULL;
}

json_t *events_read_call(struct events *events, json_t *frame, int64_t now_ms) {
    json_t *call = value_get(frame, "call"), *args = value_get(frame, "args"), *kwargs = value_get(frame, "kwargs");
    if (!value_is_text(call) || !json_string_length(call) || json_string_length(call) > NAME_MAX_BYTES ||
        find_call(events, call))
        return NULL;
    size_t early = find_early(events, call);
    if (early < json_array_size(events->early)) {
        json_t *answer = json_incref(json_array_get(events->early, early));
        json_array_remove(events->early, early);
        return answer;
    }
    scoped_json json_t *event =
        value_pack("{sssIsOsO?soso}", "type", "tool_call", "seq", (json_int_t)value_get_int(frame, "seq", 0), "call",
                   call, "name", value_get(frame, "name"), "args", args ? json_incref(args) : json_array(), "kwargs",
                   kwargs ? json_incref(kwargs) : json_object());
    size_t size = shape_largest_size(event);
    const char *refusal = reason_to_refuse(events, event, size);
    if (refusal)
        return value_pack("{sssOss}", "type", "answer", "call", call, "error", refusal);
    events->calls[events->open++] = (struct tool_call){json_incref(event), size, now_ms};
    events->open_bytes += size;
    /* Allow two extra events: the guest flushes stdout and stderr before each call, regardless of the rate limit. */
    events->passed -= 2;
    return NULL;
}

json_t *events_answer(struct events *events, const json_t *body) {
    const json_t *name = value_get(body, "call");
    struct tool_call *call = find_call(events, name);
    if (call) {
        json_decref(call->event);
        events->open_bytes -= call->size;
        events->open--;
        memmove(call, call + 1, (size_t)(events->calls + events->open - call) * sizeof *call);
        return answer_of(body);
    }
    /* Keep the answer in case its call opens later. Dropping the oldest is safe: its call is sent and answered
     * again. */
    if (name && value_get(events->job->body, "tools") && find_early(events, name) == json_array_size(events->early)) {
        if (!events->early)
            events->early = must(json_array());
        if (json_array_size(events->early) == GUEST_MAX_OPEN_CALLS)
            json_array_remove(events->early, 0);
        json_array_append_new(events->early, answer_of(body));
    }
    return NULL;
}

const json_t *events_next_due(struct events *events, int64_t now_ms) {
    for (size_t i = 0; i < events->open; i++) {
        if (events->calls[i].due_ms <= now_ms) {
            events->calls[i].due_ms = now_ms + CALL_REPEAT_MS;
            return events->calls[i].event;
        }
    }
    return NULL;
}

void events_clear(struct events *events) {
    while (events->open)
        json_decref(events->calls[--events->open].event);
    json_decref(events->early);
    events->early = NULL;
    events->open_bytes = 0;
}
