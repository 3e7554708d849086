/* The worker's connections to Redis. Each namespace has one for scripts and one for mail, to the server that holds it
 * (common/net/redis/primary.h). They reconnect by themselves, and the first loads the scripts again when it does.
 * call.h and mail.h are built on it. Loop thread only.
 *
 * A reply that the worker would act on for good, such as a claim or a result, is held until the replicas have it
 * (common/net/redis/replicas.h). A namespace's scripts run in order and are answered in order, except that the
 * renewal of a lease passes the replies that are held. */
#pragma once

#include <hiredis/hiredis.h>
#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"
#include "common/net/redis/connection.h"
#include "worker/fleet/redis/scripts.h"

#define SCRIPT_MAX_WORDS 4

struct redis;

struct script_words {
    enum script script;
    struct bytes words[SCRIPT_MAX_WORDS]; /* Its ARGV. For a batched script, the first is what a batch shares. */
    size_t count;
};

struct redis_hooks {
    void (*up)(void *arg);                            /* Each time that all namespaces can run scripts again. */
    void (*down)(void *arg, const struct error *err); /* Each failed try. ERROR_INVALID: a setting is wrong. */
    void (*mail)(void *arg, const char *channel, struct bytes message);
};

/* Borrows all. A channel's name begins with "NAMESPACE:". ERROR_INVALID for a bad URL, which is never quoted. */
struct redis *redis_open(uv_loop_t *loop, const struct settings *settings, const struct text_list *channels,
                         const struct redis_hooks *hooks, void *arg, struct error *err);
/* `tenant` is the index of a namespace in the settings. */
bool redis_is_up(const struct redis *redis, size_t tenant);
const char *redis_why_not_ready(const struct redis *redis); /* NULL if jobs of every namespace can start. */

/* done runs exactly once, in bounded time, and never before the call returns. After an error the script may have run,
 * or may yet run, unless it is ERROR_FULL. */
void redis_eval(struct redis *redis, size_t tenant, const struct script_words *words, redis_fn *done, void *arg);
void redis_publish(struct redis *redis, size_t tenant, const char *channel, struct bytes message); /* May be lost. */
void redis_close(struct redis *redis); /* Takes redis. Pending calls fail before this returns. */
