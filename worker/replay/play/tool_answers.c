#include "worker/replay/play/tool_answers.h"

#include "common/base/memory.h"
#include "common/wire/codec.h"

#define MAX_UNRECORDED_CALLS 100

void tool_answers_open(struct tool_answers *answers, json_t *recorded_calls) {
    *answers = (struct tool_answers){must(json_array()), must(json_array()), must(json_object()),
                                     json_array_size(recorded_calls) + MAX_UNRECORDED_CALLS};
    json_array_extend(answers->unused, recorded_calls);
}

static bool same_arguments(const struct rules *rules, const json_t *call, const json_t *event, const char *key) {
    const json_t *a = value_get(call, key), *b = value_get(event, key);
    return a ? rules_same_value(rules, a, b) : !json_array_size(b) && !json_object_size(b);
}

/* The first with the same arguments; or else the first of that tool, so that the run can go on. */
static json_t *take_recorded(struct tool_answers *answers, const struct rules *rules, const json_t *event) {
    size_t found = SIZE_MAX, index;
    json_t *call;
    json_array_foreach (answers->unused, index, call) {
        if (!json_equal(value_get(call, "name"), value_get(event, "name")))
            continue;
        bool same = same_arguments(rules, call, event, "args") && same_arguments(rules, call, event, "kwargs");
        found = same || found == SIZE_MAX ? index : found;
        if (same)
            break;
    }
    call = json_incref(json_array_get(answers->unused, found));
    json_array_remove(answers->unused, found);
    return call ? call : value_pack("{ss}", "error", "the recording has no answer to this call");
}

json_t *tool_answers_find(struct tool_answers *answers, const struct rules *rules, json_t *event) {
    scoped_buffer struct buffer id = {0};
    codec_encode(ENCODING_JSON, value_get(event, "call") ? value_get(event, "call") : json_null(), &id);
    scoped_json json_t *call = json_incref(json_object_get(answers->given, id.data));
    if (!call) {
        call = take_recorded(answers, rules, event);
        if (json_array_size(answers->made) < answers->max_calls) {
            json_array_append(answers->made, event);
            json_object_set(answers->given, id.data, call);
        }
    }
    const char *key = value_get(call, "error") ? "error" : "value";
    return json_object_get(call, key) ? value_pack("{sO}", key, json_object_get(call, key)) : NULL;
}

void tool_answers_close(struct tool_answers *answers) {
    json_decref(answers->unused);
    json_decref(answers->made);
    json_decref(answers->given);
    *answers = (struct tool_answers){0};
}
