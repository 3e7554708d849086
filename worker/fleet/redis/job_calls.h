/* How an offer or a finish travels. There are two for every job, and what they cost Redis is mostly the tables and
 * strings that Lua makes of them. So a call is not one map, but a few MessagePack values in a fixed order, and then a
 * map of its other arguments. scripts/routine.lua answers a routine call without reading that map, and with no map of
 * its own. scripts/batch.lua has the order. */
#pragma once

#include <hiredis/hiredis.h>

#include "common/base/buffer.h"
#include "common/base/value.h"
#include "worker/fleet/redis/scripts.h"

/* Appends the encoded call. Removes from args the values that are sent by position. */
void job_call_encode(enum script script, json_t *args, size_t blob_count, struct buffer *out);
bool job_call_was_routine(const redisReply *reply); /* Such a reply has no blobs. */

/* The answer of any script, which is the first part of its reply. NULL if that is not in the expected form. */
json_t *script_answer(const redisReply *reply);
json_t *script_map_at(const redisReply *reply, size_t index); /* Decoded; NULL if that part is not a map. */
