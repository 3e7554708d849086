#include "common/net/redis/replicas.h"

#include <stdio.h>

#include "common/base/memory.h"
#include "common/net/redis/reply.h"

#define CHECK_INTERVAL_MS 1000
#define BRIEF_WAIT_MS "1000"
#define REQUIRED_WAIT_MS "3000" /* Less than the silence that ends a connection. */

/* WAIT covers only what came before its own connection's last write, so each round writes something. The first DEL
 * lets a full Redis take the SET, and the second keeps the key from ever being seen. */
static const char marker[] = "redis.call('DEL', KEYS[2]) redis.call('SET', KEYS[2], '') redis.call('DEL', KEYS[2])";

struct redis_replicas {
    struct redis_primary *primary;
    int minimum;
    const struct redis_replicas_hooks *hooks;
    void *arg;
    uv_timer_t timer;
    struct redis_connection *connection;
    uint64_t begun, wanted; /* Rounds. */
    struct error refusal;   /* Of a command of this round. */
    bool started, admitted, waiting, counting;
    bool countable; /* INFO is allowed. */
    bool connected; /* INFO shows a replica. */
    bool answering; /* No round has failed since the last that succeeded. */
    bool ever_connected, reported_missing;
};

static void on_timer(uv_timer_t *timer);

static void report(struct redis_replicas *replicas, const struct error *missing) {
    if (replicas->reported_missing == (missing != NULL))
        return;
    replicas->reported_missing = missing;
    replicas->hooks->missing(replicas->arg, missing);
}

static void end_round(struct redis_replicas *replicas, const struct error *missing) {
    replicas->waiting = false;
    replicas->answering = !missing;
    if (replicas->wanted > replicas->begun)
        uv_timer_start(&replicas->timer, on_timer, 0, CHECK_INTERVAL_MS);
    report(replicas, missing);
    if (missing && !replicas->minimum) /* Callers that wait for the next round are released too. */
        replicas->hooks->round_ended(replicas->arg, replicas->begun + 1, NULL);
    else
        replicas->hooks->round_ended(replicas->arg, replicas->begun, missing);
}

static void on_step(void *arg, const redisReply *reply, const struct error *err) {
    struct redis_replicas *replicas = arg;
    struct error why;
    if (err)
        return;
    replicas->admitted = replicas->admitted || reply->type != REDIS_REPLY_ERROR;
    if (reply->type == REDIS_REPLY_ERROR && redis_primary_check(replicas->primary, reply, &why) == 0 &&
        !replicas->refusal.kind)
        redis_read_refusal(reply, &replicas->refusal);
}

static void on_waited(void *arg, const redisReply *reply, const struct error *err) {
    struct redis_replicas *replicas = arg;
    on_step(replicas, reply, err);
    if (err || !replicas->started)
        return;
    struct error why = {0};
    if (replicas->refusal.kind)
        error_set(&why, ERROR_TRANSIENT, "cannot wait for replicas: %s", replicas->refusal.message);
    else if (reply->integer < replicas->minimum)
        error_set(&why, ERROR_TRANSIENT, "--redis-min-replicas is %d, and %lld answered in " REQUIRED_WAIT_MS " ms",
                  replicas->minimum, reply->integer);
    else if (reply->integer < 1)
        error_set(&why, ERROR_TRANSIENT, "no replica answered in " BRIEF_WAIT_MS " ms");
    end_round(replicas, why.kind ? &why : NULL);
}

static void on_closed(void *arg, const struct error *err) {
    struct redis_replicas *replicas = arg;
    replicas->connection = NULL;
    if (!replicas->started)
        return;
    if (replicas->admitted) { /* The primary may have died, and then what it answered last must not be acted on. */
        redis_primary_drop(replicas->primary, err);
        return;
    }
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "cannot wait for replicas: %s", err->message);
    end_round(replicas, &why);
}

static void begin_round(struct redis_replicas *replicas) {
    static const struct redis_connection_hooks hooks = {.closed = on_closed};
    if (!replicas->connection) {
        replicas->admitted = false;
        replicas->connection = redis_primary_connect(replicas->primary, &hooks, on_step, replicas);
    }
    replicas->begun++;
    replicas->waiting = true;
    replicas->refusal.kind = 0;
    char count[12];
    (void)snprintf(count, sizeof count, "%d", replicas->minimum ? replicas->minimum : 1);
    struct bytes write[2 + REDIS_KEY_WORDS] = {redis_word("EVAL"), redis_word(marker)};
    redis_primary_declare_keys(replicas->primary, write + 2);
    struct bytes wait[] = {redis_word("WAIT"), redis_word(count),
                           redis_word(replicas->minimum ? REQUIRED_WAIT_MS : BRIEF_WAIT_MS)};
    redis_connection_send(replicas->connection, write, COUNT_OF(write), on_step, replicas);
    redis_connection_send(replicas->connection, wait, COUNT_OF(wait), on_waited, replicas);
}

static void on_counted(void *arg, const redisReply *reply, const struct error *err) {
    struct redis_replicas *replicas = arg;
    if (err)
        return;
    replicas->counting = false;
    replicas->countable = !redis_is_error(reply, "NOPERM") && !redis_is_error(reply, "ERR");
    scoped_json json_t *info = redis_read_info(reply);
    if (!info)
        return;
    replicas->connected = redis_info_replicas(info) > 0;
    replicas->ever_connected = replicas->ever_connected || replicas->connected;
    if (replicas->ever_connected && !replicas->connected)
        report(replicas, &(struct error){ERROR_TRANSIENT, "no replica is connected"});
    else if (replicas->connected && !replicas->waiting && (replicas->reported_missing || !replicas->connection))
        begin_round(replicas);
}

static void count_replicas(struct redis_replicas *replicas) {
    replicas->counting = true;
    redis_connection_send(redis_primary_connection(replicas->primary),
                          (struct bytes[]){redis_word("INFO"), redis_word("replication")}, 2, on_counted, replicas);
}

/* It runs every second, and at once if a round is wanted. While rounds succeed, there is no need to count. */
static void on_timer(uv_timer_t *timer) {
    struct redis_replicas *replicas = timer->data;
    bool wanted = replicas->wanted > replicas->begun;
    if (!replicas->waiting && (wanted || replicas->minimum))
        begin_round(replicas);
    if (!wanted && !replicas->minimum && replicas->countable && !replicas->counting)
        count_replicas(replicas);
}

struct redis_replicas *redis_replicas_open(uv_loop_t *loop, struct redis_primary *primary, int minimum,
                                           const struct redis_replicas_hooks *hooks, void *arg) {
    struct redis_replicas *replicas = memory_zeroed(sizeof *replicas);
    *replicas = (struct redis_replicas){.primary = primary, .minimum = minimum, .hooks = hooks, .arg = arg};
    uv_timer_init(loop, &replicas->timer);
    replicas->timer.data = replicas;
    return replicas;
}

void redis_replicas_start(struct redis_replicas *replicas) {
    replicas->started = true;
    replicas->waiting = replicas->connected = false;
    replicas->answering = !replicas->minimum;
    replicas->wanted = replicas->begun;
    uv_timer_start(&replicas->timer, on_timer, CHECK_INTERVAL_MS, CHECK_INTERVAL_MS);
    if (replicas->minimum)
        begin_round(replicas);
    else
        count_replicas(replicas);
}

void redis_replicas_stop(struct redis_replicas *replicas) {
    replicas->started = false;
    uv_timer_stop(&replicas->timer);
    if (replicas->connection)
        redis_connection_close(replicas->connection, &(struct error){ERROR_TRANSIENT, "the primary is gone"});
}

bool redis_replicas_are_awaited(const struct redis_replicas *replicas) {
    return replicas->minimum || (replicas->connected && replicas->answering);
}

/* The round begins on the loop's next turn, so that the replies of this turn share it. */
uint64_t redis_replicas_await(struct redis_replicas *replicas) {
    if (!replicas->waiting)
        uv_timer_start(&replicas->timer, on_timer, 0, CHECK_INTERVAL_MS);
    return replicas->wanted = replicas->begun + 1;
}

bool redis_replicas_suffice(const struct redis_replicas *replicas) {
    return !replicas->minimum || replicas->answering;
}

static void on_timer_closed(uv_handle_t *timer) {
    free(timer->data);
}

void redis_replicas_close(struct redis_replicas *replicas) {
    redis_replicas_stop(replicas);
    uv_close((uv_handle_t *)&replicas->timer, on_timer_closed);
}
