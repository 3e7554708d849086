#include "worker/fleet/redis/connection.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/memory.h"

#define MAX_BACKOFF_MS 1000
#define MAX_SCRIPT_ARGS 3

/* One of the two connections, with what it needs to reconnect. */
struct endpoint {
    struct redis *redis;
    struct redis_connection *connection;
    uv_timer_t redial;
    unsigned failures;
    unsigned attempt; /* Picks one of the host's addresses, and stays the same while that works. */
};

struct call {
    struct redis *redis;
    redis_fn *done;
    void *arg;
    struct call *prev, *next;
};

struct redis {
    struct redis_url url;
    SSL_CTX *tls;
    const struct text_list *channels;
    const struct redis_hooks *hooks;
    void *arg;
    struct endpoint scripts, mail;
    char digests[SCRIPT_COUNT][41];
    size_t loaded;
    struct call *refused; /* Made while down, and failed on the loop's next turn. */
    uv_timer_t refuser;
    unsigned open_timers;
    bool closing;
};

static bool begins(const redisReply *reply, const char *prefix) {
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, prefix, strlen(prefix)) == 0;
}

bool redis_is_up(const struct redis *redis, size_t tenant) {
    return redis->scripts.connection && redis->loaded == SCRIPT_COUNT;
}

static void on_greeted(void *arg, const redisReply *reply, const struct error *err) {
    struct endpoint *endpoint = arg;
    if (err || reply->type != REDIS_REPLY_ERROR)
        return;
    /* Only the first word of an unexpected answer: "unknown command" quotes the password. */
    bool denied = begins(reply, "WRONGPASS") || begins(reply, "NOAUTH") || begins(reply, "NOPERM") ||
                  begins(reply, "ERR AUTH") || begins(reply, "ERR DB index");
    struct error why;
    error_set(&why, denied ? ERROR_INVALID : ERROR_TRANSIENT, "Redis answered: %.*s",
              (int)(denied ? strlen(reply->str) : strcspn(reply->str, "`'")), reply->str);
    redis_connection_close(endpoint->connection, &why);
}

static void on_loaded(void *arg, const redisReply *reply, const struct error *err) {
    struct endpoint *endpoint = arg;
    struct redis *redis = endpoint->redis;
    on_greeted(endpoint, reply, err);
    if (err || reply->type != REDIS_REPLY_STRING)
        return;
    (void)snprintf(redis->digests[redis->loaded++], sizeof redis->digests[0], "%s", reply->str);
    if (redis_is_up(redis, 0))
        redis->hooks->up(redis->arg);
}

/* Unauthenticated, Redis hangs up on a long command, and its reason may be lost with the connection. */
static void on_admitted(void *arg, const redisReply *reply, const struct error *err) {
    struct endpoint *endpoint = arg;
    on_greeted(endpoint, reply, err);
    for (enum script script = 0; !err && endpoint->connection && script < SCRIPT_COUNT; script++) {
        scoped_text char *source = script_source(script);
        struct bytes load[] = {redis_word("SCRIPT"), redis_word("LOAD"), redis_word(source)};
        redis_connection_send(endpoint->connection, load, COUNT_OF(load), on_loaded, endpoint);
    }
}

static void on_subscribed(void *arg, const redisReply *reply, const struct error *err) {
    struct endpoint *endpoint = arg;
    on_greeted(endpoint, reply, err);
    if (!err && reply->type == REDIS_REPLY_ARRAY)
        endpoint->failures = 0;
}

static void on_message(void *arg, const redisReply *message) {
    const struct redis *redis = ((struct endpoint *)arg)->redis;
    const redisReply *channel = message->element[1], *body = message->element[2];
    if (channel->type == REDIS_REPLY_STRING && body->type == REDIS_REPLY_STRING)
        redis->hooks->mail(redis->arg, channel->str, (struct bytes){body->str, body->len});
}

static void on_redial(uv_timer_t *timer);

static void on_closed(void *arg, const struct error *err) {
    struct endpoint *endpoint = arg;
    struct redis *redis = endpoint->redis;
    endpoint->connection = NULL;
    if (redis->closing)
        return;
    endpoint->attempt += endpoint->failures > 0;
    uv_timer_start(&endpoint->redial, on_redial, (uint64_t)backoff_ms(endpoint->failures++, MAX_BACKOFF_MS), 0);
    redis->hooks->down(redis->arg, err);
}

static void on_redial(uv_timer_t *timer) {
    static const struct redis_connection_hooks hooks = {.message = on_message, .closed = on_closed};
    struct endpoint *endpoint = timer->data;
    struct redis *redis = endpoint->redis;
    endpoint->connection =
        redis_connection_open(timer->loop, &redis->url, redis->tls, endpoint->attempt, &hooks, endpoint);
    redis_connection_log_in(endpoint->connection, on_greeted, endpoint);
    if (endpoint == &redis->mail) {
        for (size_t i = 0; i < redis->channels->count; i++) {
            struct bytes subscribe[] = {redis_word("SUBSCRIBE"), redis_word(redis->channels->items[i])};
            redis_connection_send(endpoint->connection, subscribe, COUNT_OF(subscribe), on_subscribed, endpoint);
        }
        return;
    }
    redis->loaded = 0;
    redis_connection_send(endpoint->connection, (struct bytes[]){redis_word("PING")}, 1, on_admitted, endpoint);
}

static void open_endpoint(uv_loop_t *loop, struct redis *redis, struct endpoint *endpoint) {
    endpoint->redis = redis;
    uv_timer_init(loop, &endpoint->redial);
    endpoint->redial.data = endpoint;
    on_redial(&endpoint->redial);
}

static void free_redis(struct redis *redis) {
    SSL_CTX_free(redis->tls);
    redis_url_clear(&redis->url);
    free(redis);
}

struct redis *redis_open(uv_loop_t *loop, const char *url, const struct text_list *channels,
                         const struct redis_hooks *hooks, void *arg, struct error *err) {
    struct redis *redis = memory_zeroed(sizeof *redis);
    *redis = (struct redis){.channels = channels, .hooks = hooks, .arg = arg, .open_timers = 3};
    if (redis_url_parse(&redis->url, url, err) < 0 ||
        (redis->url.tls && !(redis->tls = redis_tls_context(&redis->url, err)))) {
        error_wrap(err, "--redis");
        free_redis(redis);
        return NULL;
    }
    uv_timer_init(loop, &redis->refuser);
    redis->refuser.data = &redis->scripts;
    open_endpoint(loop, redis, &redis->scripts);
    open_endpoint(loop, redis, &redis->mail);
    return redis;
}

static void on_evaluated(void *arg, const redisReply *reply, const struct error *err) {
    struct call call = *(struct call *)arg;
    free(arg);
    struct endpoint *endpoint = &call.redis->scripts;
    struct error refusal;
    if (!err && reply->type == REDIS_REPLY_ERROR) {
        error_set(&refusal, strstr(reply->str, "OOM ") ? ERROR_FULL : ERROR_TRANSIENT, "%s", reply->str);
        err = &refusal;
        /* A new connection loads the scripts again, and may lead to the new primary. */
        if (begins(reply, "NOSCRIPT") || strstr(reply->str, "READONLY"))
            redis_connection_close(endpoint->connection, err);
    } else if (!err) {
        endpoint->failures = 0;
    }
    call.done(call.arg, err ? NULL : reply, err);
}

static void on_refuse(uv_timer_t *timer) {
    struct redis *redis = ((struct endpoint *)timer->data)->redis;
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "not connected");
    struct call *calls = redis->refused, *call, *next;
    redis->refused = NULL;
    DL_FOREACH_SAFE (calls, call, next)
        on_evaluated(call, NULL, &err);
}

void redis_eval(struct redis *redis, size_t tenant, enum script script, const struct bytes *args, size_t count,
                redis_fn *done, void *arg) {
    struct call *call = memory_zeroed(sizeof *call);
    *call = (struct call){.redis = redis, .done = done, .arg = arg};
    if (!redis_is_up(redis, 0)) {
        DL_APPEND(redis->refused, call);
        uv_timer_start(&redis->refuser, on_refuse, 1, 0);
        return;
    }
    struct bytes words[3 + MAX_SCRIPT_ARGS] = {redis_word("EVALSHA"), redis_word(redis->digests[script]),
                                               redis_word("0")};
    assert(count <= MAX_SCRIPT_ARGS);
    memcpy(words + 3, args, count * sizeof *args);
    redis_connection_send(redis->scripts.connection, words, 3 + count, on_evaluated, call);
}

void redis_publish(struct redis *redis, size_t tenant, const char *channel, struct bytes message) {
    struct bytes words[] = {redis_word("PUBLISH"), redis_word(channel), message};
    if (redis_is_up(redis, 0))
        redis_connection_send(redis->scripts.connection, words, COUNT_OF(words), NULL, NULL);
}

static void on_timer_closed(uv_handle_t *timer) {
    struct redis *redis = ((struct endpoint *)timer->data)->redis;
    if (!--redis->open_timers)
        free_redis(redis);
}

void redis_close(struct redis *redis) {
    redis->closing = true;
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "the worker is stopping");
    struct endpoint *endpoints[] = {&redis->scripts, &redis->mail};
    for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
        if (endpoints[i]->connection)
            redis_connection_close(endpoints[i]->connection, &why);
        uv_close((uv_handle_t *)&endpoints[i]->redial, on_timer_closed);
    }
    while (redis->refused)
        on_refuse(&redis->refuser);
    uv_close((uv_handle_t *)&redis->refuser, on_timer_closed);
}
