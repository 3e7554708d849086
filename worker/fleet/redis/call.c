#include "worker/fleet/redis/call.h"

#include <assert.h>

#include "common/wire/codec.h"
#include "worker/sandbox/sandboxes.h"

struct call {
    struct context *context;
    size_t tenant;
    script_fn *done;
    void *arg;
};

static json_t *decode_map(const redisReply *reply, size_t index) {
    if (reply->type != REDIS_REPLY_ARRAY || index >= reply->elements ||
        reply->element[index]->type != REDIS_REPLY_STRING)
        return NULL;
    const redisReply *item = reply->element[index];
    scoped_json json_t *value = codec_decode(ENCODING_MSGPACK, item->str, item->len, &(struct error){0});
    return json_is_object(value) ? json_incref(value) : NULL;
}

static void on_reply(void *arg, const redisReply *raw, const struct error *err) {
    struct call call = *(struct call *)arg;
    free(arg);
    scoped_json json_t *answer = err ? NULL : decode_map(raw, 0);
    struct error garbled;
    if (!err && !answer) {
        error_set(&garbled, ERROR_TRANSIENT, "a script's reply is not in the expected form");
        err = &garbled;
    }
    if (err && !call.context->stopped && redis_is_up(call.context->io.redis, call.tenant))
        fleet_log_outage(&call.context->redis_logged_at_ms, "redis", err);
    struct script_reply reply = {.answer = answer, .blob_count = err ? 0 : raw->elements - 1, .raw = raw};
    call.done(call.arg, err ? NULL : &reply, err);
}

void script_call(const struct tenant *tenant, enum script script, json_t *args, const struct bytes *blobs, size_t count,
                 script_fn *done, void *arg) {
    assert(count <= SCRIPT_MAX_BLOBS);
    struct context *context = tenant->context;
    const struct settings *settings = context->settings;
    json_object_update_new(args, value_pack("{sssssIsIsIsO}", "namespace", tenant->namespace, "worker", tenant->member,
                                            "lease_ms", (json_int_t)settings->lease_ms, "result_ttl_ms",
                                            (json_int_t)settings->result_ttl_ms, "checkpoint_ttl_ms",
                                            (json_int_t)settings->checkpoint_ttl_ms, "sites",
                                            sandboxes_sites(context->io.sandboxes)));
    scoped_buffer struct buffer packed = {0};
    codec_encode(ENCODING_MSGPACK, args, &packed);
    json_decref(args);
    struct bytes all[1 + SCRIPT_MAX_BLOBS] = {{packed.data, packed.len}};
    for (size_t i = 0; i < count; i++)
        all[1 + i] = blobs[i];
    struct call *call = memory_zeroed(sizeof *call);
    *call = (struct call){.context = context, .tenant = tenant->index, .done = done, .arg = arg};
    redis_eval(context->io.redis, tenant->index, script, all, 1 + count, on_reply, call);
}

bool script_can_call(const struct tenant *tenant) {
    return !tenant->context->stopped && redis_is_up(tenant->context->io.redis, tenant->index);
}

bool script_says(const struct script_reply *reply, const char *verdict) {
    return reply && value_has_text(reply->answer, "verdict", verdict);
}

json_t *script_blob(const struct script_reply *reply, size_t index) {
    return decode_map(reply->raw, index + 1);
}
