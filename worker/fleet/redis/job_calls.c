#include "worker/fleet/redis/job_calls.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"

/* The arguments that a routine call may have in its map. Each either does not affect such a call, or is handled by
 * routine.lua. A call with any other argument goes to offer.lua or finish.lua. */
static const char *const routine_offer[] = {"op",       "record", "slot",      "continues", "restart",
                                            "may_move", "tools",  "may_adopt", "stated",    NULL};
static const char *const routine_finish[] = {"op", "record", "uses_id", "history", "unchanged", NULL};

static bool has_only(const json_t *args, const char *const *names) {
    size_t count = 0;
    for (; *names && count < json_object_size(args); names++)
        count += json_object_get(args, *names) != NULL;
    return count == json_object_size(args);
}

static bool is_routine(enum script script, const json_t *args) {
    if (script == SCRIPT_FINISH)
        return value_get_flag(args, "uses_id") && value_has_text(args, "history", "add") &&
               has_only(args, routine_finish);
    return value_get_flag(args, "slot") && !value_has_text(args, "op", "close") && has_only(args, routine_offer);
}

/* Moves one argument from the map to `out`. An integer is sent as text, since Redis is slow to format numbers. */
static void move_value(json_t *from, const char *name, struct buffer *out) {
    json_t *value = json_object_get(from, name);
    if (json_is_integer(value)) {
        char text[24]; /* MessagePack's short string. */
        int len = snprintf(text + 1, sizeof text - 1, "%" PRId64, (int64_t)json_integer_value(value));
        text[0] = (char)(0xa0 | len);
        buffer_append(out, text, (size_t)len + 1);
    } else {
        codec_encode(ENCODING_MSGPACK, value ? value : json_null(), out);
    }
    if (value)
        json_object_del(from, name);
}

void job_call_encode(enum script script, json_t *args, size_t blob_count, struct buffer *out) {
    static const char *const of_record[] = {"log", "offset", "time"};
    static const char *const of_job[] = {"id",   "session", "hash",        "caption", "claimant",
                                         "user", "epoch",   "patience_ms", "options", "expires_at_ms"};
    codec_encode(ENCODING_MSGPACK, json_boolean(script == SCRIPT_FINISH), out);
    buffer_append(out, &(char){(char)blob_count}, 1); /* MessagePack encodes a small number as that byte. */
    json_t *record = json_object_get(args, "record");
    for (size_t i = 0; i < COUNT_OF(of_record); i++)
        move_value(record, of_record[i], out);
    for (size_t i = 0; i < COUNT_OF(of_job); i++)
        move_value(args, of_job[i], out);
    codec_encode(ENCODING_MSGPACK, json_boolean(is_routine(script, args)), out);
    codec_encode(ENCODING_MSGPACK, args, out);
}

/* The reply to a routine offer is an array: the era, and then these fields of the session. */
enum { GRANT_SANDBOX = 1, GRANT_REF, GRANT_OPTIONS, GRANT_EPOCH, GRANT_COUNT, GRANT_SIZE };

static json_t *routine_grant(const redisReply *reply) {
    redisReply *const *parts = reply->element;
    for (size_t i = GRANT_SANDBOX; i < GRANT_SIZE; i++)
        if (reply->elements != GRANT_SIZE || parts[i]->type != REDIS_REPLY_STRING)
            return NULL;
    return json_pack("{sssIsssssssIsI}", "verdict", "run", "era", (json_int_t)parts[0]->integer, "sandbox",
                     parts[GRANT_SANDBOX]->str, "ref", parts[GRANT_REF]->str, "options", parts[GRANT_OPTIONS]->str,
                     "epoch", (json_int_t)strtoll(parts[GRANT_EPOCH]->str, NULL, 10), "count",
                     (json_int_t)strtoll(parts[GRANT_COUNT]->str, NULL, 10) + 1);
}

json_t *script_map_at(const redisReply *reply, size_t index) {
    if (reply->type != REDIS_REPLY_ARRAY || index >= reply->elements ||
        reply->element[index]->type != REDIS_REPLY_STRING)
        return NULL;
    const redisReply *item = reply->element[index];
    scoped_json json_t *value = codec_decode(ENCODING_MSGPACK, item->str, item->len, &(struct error){0});
    return json_is_object(value) ? json_incref(value) : NULL;
}

bool job_call_was_routine(const redisReply *reply) {
    return reply->type == REDIS_REPLY_INTEGER ||
           (reply->type == REDIS_REPLY_ARRAY && reply->elements && reply->element[0]->type == REDIS_REPLY_INTEGER);
}

json_t *script_answer(const redisReply *reply) {
    if (!job_call_was_routine(reply))
        return script_map_at(reply, 0);
    return reply->type == REDIS_REPLY_INTEGER ? value_pack("{ss}", "verdict", "result") : routine_grant(reply);
}
