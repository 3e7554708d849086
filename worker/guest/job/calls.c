#include "worker/guest/job/calls.h"

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/frame.h"
#include "worker/guest/process/headroom.h"

#define CALL_MAX_BYTES (512 * KIB)
#define CALL_MAX_DEPTH 92
/* The frame adds a few items of its own, and the worker must be able to decode it. */
#define CALL_MAX_ITEMS (CODEC_MAX_ITEMS - 100)
#define MAX_UNREAD_BYTES (64 * MIB) /* Of answers that the kernel has yet to take. */

/* Takes answer. */
static void answer_kernel(struct job *job, json_t *answer) {
    struct error ignored; /* Sending can fail only for a cell. */
    size_t unread = job->kernel->unsent.len;
    if (unread < MIB || (unread < MAX_UNREAD_BYTES && headroom_take(unread)))
        kernel_send(job->kernel, answer, &ignored);
    json_decref(answer);
}

static json_t *new_answer(const struct job *job, int64_t call) {
    return value_pack("{sssIsI}", "type", "answer", "count", (json_int_t)job->count, "call", (json_int_t)call);
}

static size_t count_items(json_t *value) {
    size_t count = 1, index;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item)
        count += count_items(item);
    json_object_foreach (value, key, item)
        count += count_items(item);
    return count;
}

static bool fits(json_t *frame, struct buffer *text) {
    codec_encode(ENCODING_JSON, frame, text);
    return text->len <= CALL_MAX_BYTES && !result_is_deeper(frame, CALL_MAX_DEPTH) &&
           count_items(frame) <= CALL_MAX_ITEMS;
}

bool calls_fit(json_t *frame) {
    scoped_buffer struct buffer text = {0};
    return fits(frame, &text);
}

static const char *reason_to_refuse(const struct job *job, json_t *message) {
    scoped_buffer struct buffer text = {0};
    if (json_object_size(job->calls) >= GUEST_MAX_OPEN_CALLS)
        return "a job may have at most 64 calls open at once";
    if (!fits(message, &text) || !value_get(message, "name"))
        return "a call's arguments may take at most 512 KiB, 199900 items and 90 levels";
    if (json_object_size(job->calls) && !headroom_take(result_decoded_bytes(text.data, text.len)))
        return "the sandbox has no memory for another open call";
    const json_t *tools = value_get(job->body, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_equal(json_array_get(tools, i), value_get(message, "name")))
            return NULL;
    return "that is not among this job's tools";
}

void calls_take_message(struct job *job, json_t *message) {
    if (!value_has_text(message, "type", "tool_call"))
        return;
    int64_t call = value_get_int(message, "call", 0);
    scoped_text char *key = text_format("%lld", (long long)call);
    if (value_get(job->calls, key)) /* Sending repeats would get round the limit on open calls. */
        return;
    const char *refusal = reason_to_refuse(job, message);
    if (refusal) {
        json_t *answer = new_answer(job, call);
        json_object_set_new(answer, "error", json_string(refusal));
        answer_kernel(job, answer);
        return;
    }
    json_object_set_new(message, "call", json_string(key));
    if (job->streaming && job->emit) { /* What it printed before the call is seen before it. */
        kernel_drain_output(job->kernel);
        events_flush(&job->events, job->result.output, job->now_ms, false);
    }
    json_object_set_new(message, "seq", json_integer(++job->events.seq));
    if (!job->calls)
        job->calls = must(json_object());
    json_object_set(job->calls, key, message);
    job_emit(job, message);
}

void calls_take_answer(struct job *job, const json_t *frame) {
    const char *key = value_get_text(frame, "call");
    if (!key || !value_get(job->calls, key))
        return;
    json_object_del(job->calls, key);
    json_t *answer = new_answer(job, strtoll(key, NULL, 10));
    const char *field = value_get(frame, "error") ? "error" : "value";
    json_object_set(answer, field, value_get(frame, field) ? value_get(frame, field) : json_null());
    if (job->kernel->language->rounds_integers) {
        kernel_drain_output(job->kernel);
        result_warn_of_rounding(&job->result, value_get(frame, "value"));
    }
    answer_kernel(job, answer);
}

void calls_repeat(struct job *job) {
    const char *key;
    json_t *call;
    json_object_foreach (job->calls, key, call)
        job_emit(job, call);
}

void calls_close(struct job *job) {
    json_decref(job->calls);
    job->calls = NULL;
}
