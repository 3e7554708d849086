#include "worker/fleet/redis/connection.h"

#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/net/redis/replicas.h"
#include "common/net/redis/reply.h"
#include "worker/fleet/redis/batches.h"
#include "worker/fleet/redis/job_calls.h"

#define MAX_BACKOFF_MS 1000

/* The verdicts that are held until the replicas have the write, because the worker's next action cannot be undone. A
 * reply that makes the worker destroy a sandbox or delete a checkpoint is held too. If a failover loses any other
 * write, the worker only has to ask again. */
static const char *const awaited_verdicts[SCRIPT_COUNT][2] = {
    [SCRIPT_OFFER] = {"run", "result"}, [SCRIPT_FINISH] = {"result"},
    [SCRIPT_CONTROL] = {"result"},      [SCRIPT_CONCURRENT] = {"run", "result"},
    [SCRIPT_PROGRESS] = {"rewound"}, /* Losing a rewind would restore the old answered offsets, and skip jobs. */
    [SCRIPT_DRAIN] = {"counted"},    /* The worker exits next, and its saves must outlive it. */
};

struct call {
    struct route *route;
    enum script script;
    redis_fn *done;
    void *arg;
    redisReply *reply;
    struct error *failure;
    uint64_t round; /* The round of replication that the call waits for, or 0. */
    struct call *prev, *next;
};

/* The connections of one namespace. */
struct route {
    struct redis *redis;
    const char *namespace;
    struct redis_primary *primary;
    struct redis_replicas *replicas;
    struct batches *batches;
    size_t loaded;
    struct call *held; /* Answered or failed, in order, and not yet given to their callers. */
    uv_timer_t deliverer;
    struct redis_connection *mail;
    uv_timer_t mail_redial;
    unsigned mail_failures;
};

struct redis {
    struct redis_servers *servers;
    const struct text_list *channels;
    const struct redis_hooks *hooks;
    void *arg;
    char digests[SCRIPT_COUNT][SCRIPT_DIGEST_SIZE];
    char *warning; /* The last warning logged about the server's settings. */
    size_t open_timers, route_count;
    bool closing;
    struct route routes[];
};

static bool route_is_up(const struct route *route) {
    return !route->redis->closing && route->loaded == SCRIPT_COUNT;
}

bool redis_is_up(const struct redis *redis, size_t tenant) {
    return route_is_up(&redis->routes[tenant]);
}

static bool all_are_up(const struct redis *redis) {
    for (size_t i = 0; i < redis->route_count; i++)
        if (!redis_is_up(redis, i))
            return false;
    return true;
}

const char *redis_why_not_ready(const struct redis *redis) {
    if (!all_are_up(redis))
        return "waiting for Redis";
    for (size_t i = 0; i < redis->route_count; i++)
        if (!redis_replicas_suffice(redis->routes[i].replicas))
            return "waiting for as many replicas of Redis as --redis-min-replicas asks";
    return NULL;
}

/* Replies */

static void finish(struct call *call) {
    call->done(call->arg, call->failure ? NULL : call->reply, call->failure);
    freeReplyObject(call->reply);
    free(call->failure);
    free(call);
}

static void deliver(struct route *route) {
    struct call *last =
        route->held ? route->held->prev : NULL; /* A callback may add a refused call, which must wait. */
    for (bool more = last; more && route->held && !route->held->round;) {
        struct call *call = route->held;
        DL_DELETE(route->held, call);
        more = call != last;
        finish(call);
    }
}

static void on_deliver(uv_timer_t *timer) {
    deliver(timer->data);
}

static void set_failure(struct call *call, const struct error *err) {
    call->failure = memory_zeroed(sizeof *err);
    *call->failure = *err;
}

static void on_round_ended(void *arg, uint64_t round, const struct error *err) {
    struct route *route = arg;
    struct call *call;
    DL_FOREACH (route->held, call) {
        if (!call->round || call->round > round)
            continue;
        call->round = 0;
        if (err)
            set_failure(call, err);
    }
    deliver(route);
}

static void fail_awaited(struct route *route, const struct error *why) {
    struct error unknown = *why;
    unknown.kind = ERROR_TRANSIENT;
    on_round_ended(route, UINT64_MAX, &unknown);
}

static bool needs_replicas(const struct call *call) {
    scoped_json json_t *answer = script_answer(call->reply);
    const char *const *verdicts = awaited_verdicts[call->script];
    for (size_t i = 0; i < COUNT_OF(awaited_verdicts[0]) && verdicts[i]; i++)
        if (value_has_text(answer, "verdict", verdicts[i]))
            return true;
    return value_get(answer, "destroy") || value_get(answer, "retired");
}

static bool renews_lease(const struct call *call) {
    scoped_json json_t *answer = call->script == SCRIPT_HEARTBEAT && call->reply ? script_answer(call->reply) : NULL;
    return value_has_text(answer, "verdict", "alive");
}

static void on_evaluated(void *arg, redisReply *reply, const struct error *err) {
    struct call *call = arg;
    struct route *route = call->route;
    call->reply = reply;
    if (err)
        set_failure(call, err);
    else if (!route_is_up(route)) /* The answer to an earlier call of its batch has ended the connection. */
        set_failure(call, &(struct error){ERROR_TRANSIENT, "not connected"});
    else if (redis_replicas_are_awaited(route->replicas) && needs_replicas(call))
        call->round = redis_replicas_await(route->replicas);
    if (route->held && !call->round && renews_lease(call))
        finish(call);
    else
        DL_APPEND(route->held, call);
    deliver(route);
}

void redis_eval(struct redis *redis, size_t tenant, const struct script_words *words, redis_fn *done, void *arg) {
    struct route *route = &redis->routes[tenant];
    struct call *call = memory_zeroed(sizeof *call);
    *call = (struct call){.route = route, .script = words->script, .done = done, .arg = arg};
    if (!route_is_up(route)) {
        set_failure(call, &(struct error){ERROR_TRANSIENT, "not connected"});
        DL_APPEND(route->held, call);
        uv_timer_start(&route->deliverer, on_deliver, 1, 0);
        return;
    }
    batches_add(route->batches, words, call);
}

/* Mail */

/* Returns the channel's name in Redis, which has the prefix of the namespace's keys, as the scripts expect. NULL if the
 * channel belongs to another namespace. */
static char *name_in_redis(const struct route *route, const char *channel) {
    size_t len = strlen(route->namespace);
    if (strncmp(channel, route->namespace, len) != 0 || channel[len] != ':')
        return NULL;
    return text_format("%s%s", redis_primary_prefix(route->primary), channel + len + 1);
}

void redis_publish(struct redis *redis, size_t tenant, const char *channel, struct bytes message) {
    const struct route *route = &redis->routes[tenant];
    scoped_text char *name = route_is_up(route) ? name_in_redis(route, channel) : NULL;
    if (!name)
        return;
    batches_send(route->batches);
    redis_connection_send(redis_primary_connection(route->primary),
                          (struct bytes[]){redis_word("PUBLISH"), redis_word(name), message}, 3, NULL, NULL);
}

static void on_message(void *arg, const redisReply *message) {
    const struct route *route = arg;
    const redisReply *name = message->element[1], *body = message->element[2];
    const char *colon = name->type == REDIS_REPLY_STRING ? strchr(name->str, ':') : NULL;
    if (!colon || body->type != REDIS_REPLY_STRING)
        return;
    scoped_text char *channel = text_format("%s%s", route->namespace, colon);
    route->redis->hooks->mail(route->redis->arg, channel, (struct bytes){body->str, body->len});
}

static void on_mail_step(void *arg, const redisReply *reply, const struct error *err) {
    struct route *route = arg;
    struct error why;
    if (!err && reply->type == REDIS_REPLY_ERROR) {
        redis_read_refusal(reply, &why);
        redis_connection_close(route->mail, &why);
    } else if (!err && reply->type == REDIS_REPLY_ARRAY) {
        route->mail_failures = 0;
    }
}

static void on_mail_redial(uv_timer_t *timer);

static void on_mail_closed(void *arg, const struct error *err) {
    struct route *route = arg;
    route->mail = NULL;
    if (route->redis->closing || !redis_primary_connection(route->primary))
        return;
    uv_timer_start(&route->mail_redial, on_mail_redial, (uint64_t)backoff_ms(route->mail_failures++, MAX_BACKOFF_MS),
                   0);
    route->redis->hooks->down(route->redis->arg, err);
}

static void on_mail_redial(uv_timer_t *timer) {
    static const struct redis_connection_hooks hooks = {.message = on_message, .closed = on_mail_closed};
    struct route *route = timer->data;
    const struct text_list *channels = route->redis->channels;
    route->mail = redis_primary_connect(route->primary, &hooks, on_mail_step, route);
    for (size_t i = 0; i < channels->count; i++) {
        scoped_text char *name = name_in_redis(route, channels->items[i]);
        if (name)
            redis_connection_send(route->mail, (struct bytes[]){redis_word("SUBSCRIBE"), redis_word(name)}, 2,
                                  on_mail_step, route);
    }
}

/* Connecting */

static void on_loaded(void *arg, const redisReply *reply, const struct error *err) {
    struct route *route = arg;
    struct redis *redis = route->redis;
    struct error why;
    if (!err && reply->type == REDIS_REPLY_ERROR) {
        redis_read_refusal(reply, &why);
        redis_primary_drop(route->primary, &why);
    } else if (!err && reply->type == REDIS_REPLY_STRING) {
        (void)snprintf(redis->digests[route->loaded++], sizeof redis->digests[0], "%s", reply->str);
        if (all_are_up(redis))
            redis->hooks->up(redis->arg);
    }
}

/* Checks the eviction policy on each new connection, because a promoted replica may be set up differently. */
static void on_memory_info(void *arg, const redisReply *reply, const struct error *err) {
    struct redis *redis = arg;
    scoped_json json_t *info = err ? NULL : redis_read_info(reply);
    struct error why = {ERROR_INVALID, "INFO is refused, so the eviction policy and the replicas are unknown"};
    if (err || (info && !redis_info_may_evict(info, &why)) ||
        (redis->warning && strcmp(redis->warning, why.message) == 0))
        return;
    text_replace(&redis->warning, why.message);
    log_warn("redis_unsafe", "{ssss}", "error", why.message, "remedy",
             info ? "set maxmemory-policy noeviction" : "allow this user +info");
}

static void on_up(void *arg) {
    struct route *route = arg;
    struct redis_connection *connection = redis_primary_connection(route->primary);
    redis_replicas_start(route->replicas);
    redis_connection_send(connection, (struct bytes[]){redis_word("INFO"), redis_word("memory")}, 2, on_memory_info,
                          route->redis);
    on_mail_redial(&route->mail_redial);
    for (enum script script = 0; script < SCRIPT_COUNT; script++) {
        scoped_text char *source = script_source(script);
        struct bytes load[] = {redis_word("SCRIPT"), redis_word("LOAD"), redis_word(source)};
        redis_connection_send(connection, load, COUNT_OF(load), on_loaded, route);
    }
}

static void disconnect(struct route *route, const struct error *why) {
    route->loaded = 0;
    redis_replicas_stop(route->replicas);
    uv_timer_stop(&route->mail_redial);
    if (route->mail)
        redis_connection_close(route->mail, why);
}

static void on_down(void *arg, const struct error *err) {
    struct route *route = arg;
    disconnect(route, err);
    route->redis->hooks->down(route->redis->arg, err);
    fail_awaited(route, err);
}

static void on_replicas_missing(void *arg, const struct error *why) {
    const struct route *route = arg;
    if (why)
        log_warn("replicas_missing", "{ssss}", "namespace", route->namespace, "error", why->message);
    else
        log_info("replicas_back", "{ss}", "namespace", route->namespace);
}

struct redis *redis_open(uv_loop_t *loop, const struct settings *settings, const struct text_list *channels,
                         const struct redis_hooks *hooks, void *arg, struct error *err) {
    static const struct redis_primary_hooks primary_hooks = {.up = on_up, .down = on_down};
    static const struct redis_replicas_hooks replicas_hooks = {on_round_ended, on_replicas_missing};
    struct redis_servers *servers = redis_servers_open(loop, settings->redis, err);
    if (!servers)
        return NULL;
    size_t count = settings->namespaces.count;
    struct redis *redis = memory_zeroed(sizeof *redis + count * sizeof redis->routes[0]);
    *redis = (struct redis){.servers = servers,
                            .channels = channels,
                            .hooks = hooks,
                            .arg = arg,
                            .open_timers = 2 * count,
                            .route_count = count};
    for (struct route *route = redis->routes; route < redis->routes + redis->route_count; route++) {
        route->redis = redis;
        route->namespace = settings->namespaces.items[route - redis->routes];
        route->primary = redis_primary_open(servers, route->namespace, &primary_hooks, route);
        route->replicas =
            redis_replicas_open(loop, route->primary, (int)settings->redis_min_replicas, &replicas_hooks, route);
        route->batches = batches_open(loop, route->primary, redis->digests[0], on_evaluated);
        uv_timer_init(loop, &route->deliverer);
        uv_timer_init(loop, &route->mail_redial);
        route->deliverer.data = route->mail_redial.data = route;
    }
    return redis;
}

static void on_timer_closed(uv_handle_t *timer) {
    struct redis *redis = ((struct route *)timer->data)->redis;
    if (--redis->open_timers)
        return;
    free(redis->warning);
    free(redis);
}

void redis_close(struct redis *redis) {
    static const struct error why = {ERROR_TRANSIENT, "the worker is stopping"};
    redis->closing = true;
    for (struct route *route = redis->routes; route < redis->routes + redis->route_count; route++) {
        batches_send(route->batches);
        disconnect(route, &why);
        fail_awaited(route, &why);
        redis_primary_close(route->primary, &why);
        redis_replicas_close(route->replicas);
        batches_close(route->batches);
    }
    for (bool more = true; more;) { /* A callback may call again, for any namespace. */
        more = false;
        for (struct route *route = redis->routes; route < redis->routes + redis->route_count; route++) {
            more = more || route->held;
            deliver(route);
        }
    }
    for (struct route *route = redis->routes; route < redis->routes + redis->route_count; route++) {
        uv_close((uv_handle_t *)&route->deliverer, on_timer_closed);
        uv_close((uv_handle_t *)&route->mail_redial, on_timer_closed);
    }
    redis_servers_close(redis->servers);
}
