/* The Redis scripts in scripts/, which make every decision that two workers must agree on. A Lua file names what it
 * takes from a shared file in a line such as "-- From prelude.lua: key, now", and that file is put in front of it.
 * Offers and finishes have one script between them, which batch.lua describes. */
#pragma once

#include <stdbool.h>

enum script {
    SCRIPT_HEARTBEAT,
    SCRIPT_OFFER,
    SCRIPT_FINISH,
    SCRIPT_CONTROL,
    SCRIPT_CONCURRENT,
    SCRIPT_SIGNALS,
    SCRIPT_PROGRESS,
    SCRIPT_REGISTER,
    SCRIPT_REAP,
    SCRIPT_SWEEP,
    SCRIPT_DRAIN,
    SCRIPT_PLACE,
    SCRIPT_SUSPEND,
    SCRIPT_SURVEY,
    SCRIPT_RECOVER,
    SCRIPT_FORWARD,
    SCRIPT_EVICT,
    SCRIPT_COUNT,
};

static inline bool script_is_batched(enum script script) {
    return script == SCRIPT_OFFER || script == SCRIPT_FINISH;
}

char *script_source(enum script script); /* The caller frees it. */
