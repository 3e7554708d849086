/* Holds routine.lua to offer.lua and finish.lua. A call that it has answered is put to those as well, on a copy of the
 * keys from before it, and must get the same answer and leave the same keys. */
#include "tests/simulation/sim.h"

#define SEEDS_PER_CHECKED 4 /* Copying the keys takes longer than all the rest of a call. */

static const char copy_keys[] = "redis.call('SELECT', " ROUTINE_COPY ") redis.call('FLUSHDB') redis.call('SELECT', 0) "
                                "for _, key in ipairs(redis.call('KEYS', '*')) do "
                                "  redis.call('COPY', key, key, 'DB', " ROUTINE_COPY ") end";

static const char find_difference[] =
    "local function describe(db, key) "
    "  redis.call('SELECT', db) "
    "  local kind, parts = redis.call('TYPE', key).ok, {} "
    "  if kind == 'hash' then "
    "    local flat = redis.call('HGETALL', key) "
    "    for i = 1, #flat, 2 do table.insert(parts, flat[i] .. '=' .. flat[i + 1]) end "
    "    table.sort(parts) "
    "  elseif kind == 'set' then parts = redis.call('SORT', key, 'ALPHA') "
    "  elseif kind == 'zset' then parts = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES') "
    "  elseif kind == 'list' then parts = redis.call('LRANGE', key, 0, -1) "
    "  else parts = { redis.call('GET', key) or 'absent' } end "
    "  return table.concat(parts, '\\n'), redis.call('TTL', key) "
    "end "
    "for _, db in ipairs({ 0, " ROUTINE_COPY " }) do "
    "  redis.call('SELECT', db) "
    "  for _, key in ipairs(redis.call('KEYS', '*')) do "
    "    local ours, our_ttl = describe(0, key) "
    "    local theirs, their_ttl = describe(" ROUTINE_COPY ", key) "
    "    if ours ~= theirs or math.abs(our_ttl - their_ttl) > 600 then return key end "
    "  end "
    "end";

bool routine_check_begin(void) {
    if (sim.seed % SEEDS_PER_CHECKED || sim.redis_full)
        return false;
    redis_model_command("EVAL %s 0", copy_keys);
    return true;
}

/* Leaves out what claim.c assumes of a field that is absent. */
static json_t *without_defaults(const json_t *answer) {
    scoped_json json_t *defaults = value_pack("{siss}", "attempt", 1, "found", "kept");
    json_t *rest = must(json_object()), *value;
    const char *name;
    json_object_foreach ((json_t *)answer, name, value)
        if (!json_is_false(value) && !json_equal(value, json_object_get(defaults, name)))
            json_object_set(rest, name, value);
    return rest;
}

void routine_check_end(const json_t *routine_answer, const json_t *full_answer) {
    scoped_json json_t *expected = without_defaults(full_answer);
    const redisReply *key = redis_model_command("EVAL %s 0", find_difference);
    if (!json_equal(routine_answer, expected))
        sim_violation("a routine call differs from the full rules in its answer");
    else if (key->type == REDIS_REPLY_STRING)
        sim_violation("a routine call differs from the full rules in %s", key->str);
}
