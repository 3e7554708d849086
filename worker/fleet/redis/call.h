/* Calls a Redis script for a namespace. The request is a MessagePack map, and the reply is a map followed by any
 * number of blobs. Each script's first lines say which fields it reads and which verdicts it gives. Offers and
 * finishes look the same to their callers, but travel in the form of job_calls.h. */
#pragma once

#include "worker/fleet/redis/connection.h"
#include "worker/fleet/tenant.h"

#define SCRIPT_MAX_BLOBS (SCRIPT_MAX_WORDS - 2)

/* Lent for the callback. */
struct script_reply {
    json_t *answer;
    size_t blob_count;
    const redisReply *raw;
};

/* Runs as a redis_fn does. Exactly one of reply and err is NULL. */
typedef void script_fn(void *arg, const struct script_reply *reply, const struct error *err);

/* Takes args, and adds the fields that every script needs. */
void script_call(const struct tenant *tenant, enum script script, json_t *args, const struct bytes *blobs, size_t count,
                 script_fn *done, void *arg);
bool script_can_call(const struct tenant *tenant); /* Whether Redis is connected. */

bool script_says(const struct script_reply *reply, const char *verdict); /* False for a NULL reply. */
json_t *script_blob(const struct script_reply *reply, size_t index);     /* Decoded; NULL if it is not a map. */
