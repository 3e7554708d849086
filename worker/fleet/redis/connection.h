/* The worker's two connections to Redis, one for scripts and one for mail. Each reconnects by itself, and the first
 * loads the scripts again when it does. call.h and mail.h are built on it. Loop thread only. */
#pragma once

#include <hiredis/hiredis.h>
#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"
#include "common/net/redis_connection.h"
#include "worker/fleet/redis/scripts.h"

struct redis;

struct redis_hooks {
    void (*up)(void *arg);                            /* Each time that scripts can be run again. */
    void (*down)(void *arg, const struct error *err); /* Each failed try. ERROR_INVALID: a setting is wrong. */
    void (*mail)(void *arg, const char *channel, struct bytes message);
};

/* Borrows all but url. ERROR_INVALID for a bad URL, which is never quoted. */
struct redis *redis_open(uv_loop_t *loop, const char *url, const struct text_list *channels,
                         const struct redis_hooks *hooks, void *arg, struct error *err);
/* `tenant` is the index of a namespace in the settings. */
bool redis_is_up(const struct redis *redis, size_t tenant);

/* done runs exactly once, in bounded time, and never before the call returns. After an error the script may have run,
 * or may yet run, unless it is ERROR_FULL. */
void redis_eval(struct redis *redis, size_t tenant, enum script script, const struct bytes *args, size_t count,
                redis_fn *done, void *arg);
void redis_publish(struct redis *redis, size_t tenant, const char *channel, struct bytes message); /* May be lost. */
void redis_close(struct redis *redis); /* Takes redis. Pending calls fail before this returns. */
