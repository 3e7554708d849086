#include "worker/fleet/redis/call.h"

#include <assert.h>

#include "common/wire/codec.h"
#include "worker/fleet/redis/job_calls.h"
#include "worker/sandbox/sandboxes.h"

struct call {
    struct context *context;
    size_t tenant;
    script_fn *done;
    void *arg;
};

static void on_reply(void *arg, const redisReply *raw, const struct error *err) {
    struct call call = *(struct call *)arg;
    free(arg);
    scoped_json json_t *answer = err ? NULL : script_answer(raw);
    struct error garbled;
    if (!err && !answer) {
        error_set(&garbled, ERROR_TRANSIENT, "a script's reply is not in the expected form");
        err = &garbled;
    }
    if (err && !call.context->stopped && redis_is_up(call.context->io.redis, call.tenant))
        fleet_log_outage(&call.context->redis_logged_at_ms, "redis", err);
    bool has_blobs = !err && !job_call_was_routine(raw);
    struct script_reply reply = {.answer = answer, .blob_count = has_blobs ? raw->elements - 1 : 0, .raw = raw};
    call.done(call.arg, err ? NULL : &reply, err);
}

static json_t *common_args(const struct tenant *tenant) {
    const struct context *context = tenant->context;
    const struct settings *settings = context->settings;
    return value_pack("{sssssIsIsIsO}", "namespace", tenant->namespace, "worker", tenant->member, "lease_ms",
                      (json_int_t)settings->lease_ms, "result_ttl_ms", (json_int_t)settings->result_ttl_ms,
                      "checkpoint_ttl_ms", (json_int_t)settings->checkpoint_ttl_ms, "sites",
                      sandboxes_sites(context->io.sandboxes));
}

void script_call(const struct tenant *tenant, enum script script, json_t *args, const struct bytes *blobs, size_t count,
                 script_fn *done, void *arg) {
    assert(count <= SCRIPT_MAX_BLOBS);
    struct context *context = tenant->context;
    scoped_json json_t *first = common_args(tenant);
    scoped_buffer struct buffer packed = {0};
    scoped_buffer struct buffer job_call = {0};
    struct script_words words = {.script = script, .count = 1};
    if (script_is_batched(script) || script == SCRIPT_CONCURRENT) { /* A job may state other options. */
        json_object_set_new(first, "options", json_string_nocheck(context->default_options_text));
        json_object_set_new(first, "unreachable_ms", json_integer(context->settings->unreachable_timeout_ms));
    }
    if (script_is_batched(script)) {
        job_call_encode(script, args, count, &job_call);
        words.words[words.count++] = (struct bytes){job_call.data, job_call.len};
    } else {
        json_object_update(first, args);
    }
    json_decref(args);
    codec_encode(ENCODING_MSGPACK, first, &packed);
    words.words[0] = (struct bytes){packed.data, packed.len};
    for (size_t i = 0; i < count; i++)
        words.words[words.count++] = blobs[i];
    struct call *call = memory_zeroed(sizeof *call);
    *call = (struct call){.context = context, .tenant = tenant->index, .done = done, .arg = arg};
    redis_eval(context->io.redis, tenant->index, &words, on_reply, call);
}

bool script_can_call(const struct tenant *tenant) {
    return !tenant->context->stopped && redis_is_up(tenant->context->io.redis, tenant->index);
}

bool script_says(const struct script_reply *reply, const char *verdict) {
    return reply && value_has_text(reply->answer, "verdict", verdict);
}

json_t *script_blob(const struct script_reply *reply, size_t index) {
    return script_map_at(reply->raw, index + 1);
}
