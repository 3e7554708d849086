#include "common/net/redis/sentinels.h"

#include "common/base/memory.h"
#include "common/net/redis/reply.h"

#define POLL_MS 250
#define POLLS_BETWEEN_DIALS 4
#define POLLS_FOR_STRAGGLERS 2 /* At the start, how long one answer waits for the others. */

struct sentinel {
    struct redis_sentinels *all;
    const struct redis_address *address;
    struct redis_connection *connection;
    unsigned attempt, polls_until_dial;
    bool asking, has_answer;
    struct redis_address named, answer; /* `named` is copied to `answer` once its epoch is known. */
    long long epoch;
    struct error fault;
};

struct redis_sentinels {
    const struct redis_url *url;
    SSL_CTX *tls;
    void (*changed)(void *arg);
    void *arg;
    uv_timer_t timer;
    unsigned polls;
    bool closed;
    struct sentinel each[REDIS_URL_MAX_HOSTS], *end;
};

static void on_closed(void *arg, const struct error *err) {
    struct sentinel *sentinel = arg;
    *sentinel = (struct sentinel){.all = sentinel->all,
                                  .address = sentinel->address,
                                  .attempt = sentinel->attempt + 1,
                                  .polls_until_dial = POLLS_BETWEEN_DIALS,
                                  .fault = *err};
    if (!sentinel->all->closed)
        sentinel->all->changed(sentinel->all->arg);
}

static void give_up(struct sentinel *sentinel, struct error *why) {
    error_wrap(why, "%s:%s", sentinel->address->host, sentinel->address->port);
    redis_connection_close(sentinel->connection, why);
}

/* Whether the command succeeded. If it did not, the connection has ended. */
static bool accept_reply(struct sentinel *sentinel, const redisReply *reply, const struct error *err) {
    if (err || reply->type != REDIS_REPLY_ERROR)
        return !err;
    struct error why;
    redis_read_refusal(reply, &why);
    if (redis_is_error(reply, "NOAUTH"))
        error_set(&why, ERROR_INVALID, "it needs a password, which goes in the query as sentinel_password");
    else if (redis_is_error(reply, "ERR unknown command"))
        error_set(&why, ERROR_INVALID, "it is not a Sentinel");
    give_up(sentinel, &why);
    return false;
}

static void ask(struct sentinel *sentinel, const char *question, redis_fn *done) {
    struct bytes words[] = {redis_word("SENTINEL"), redis_word(question), redis_word(sentinel->all->url->primary_name)};
    sentinel->asking = true;
    redis_connection_send(sentinel->connection, words, COUNT_OF(words), done, sentinel);
}

/* The address in this reply is of no use: the Sentinel that leads a failover changes it only at the very end. */
static void on_state(void *arg, const redisReply *reply, const struct error *err) {
    struct sentinel *sentinel = arg;
    if (!accept_reply(sentinel, reply, err))
        return;
    sentinel->epoch = strtoll(redis_read_member(reply, "config-epoch"), NULL, 10);
    sentinel->answer = sentinel->named;
    sentinel->has_answer = true;
    sentinel->asking = false;
    sentinel->all->changed(sentinel->all->arg);
}

static void on_named(void *arg, const redisReply *reply, const struct error *err) {
    struct sentinel *sentinel = arg;
    if (!accept_reply(sentinel, reply, err))
        return;
    sentinel->asking = false;
    if (!redis_read_address(reply, &sentinel->named)) {
        struct error why;
        error_set(&why, ERROR_TRANSIENT, "it knows no primary by the name in the URL");
        give_up(sentinel, &why);
    } else if (!sentinel->has_answer || !redis_address_equals(&sentinel->named, &sentinel->answer)) {
        ask(sentinel, "MASTER", on_state);
    }
}

static void on_logged_in(void *sentinel, const redisReply *reply, const struct error *err) {
    accept_reply(sentinel, reply, err);
}

static void dial(struct sentinel *sentinel) {
    static const struct redis_connection_hooks hooks = {.closed = on_closed};
    const struct redis_sentinels *all = sentinel->all;
    sentinel->connection =
        redis_connection_open(all->timer.loop, sentinel->address, NULL, all->tls, sentinel->attempt, &hooks, sentinel);
    redis_connection_log_in(sentinel->connection, all->url->sentinel_user, all->url->sentinel_password, on_logged_in,
                            sentinel);
}

static void on_poll(uv_timer_t *timer) {
    struct redis_sentinels *all = timer->data;
    for (struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++) {
        if (!sentinel->connection && !sentinel->polls_until_dial--)
            dial(sentinel);
        if (sentinel->connection && !sentinel->asking)
            ask(sentinel, "GET-MASTER-ADDR-BY-NAME", on_named);
    }
    if (all->polls <= POLLS_FOR_STRAGGLERS && ++all->polls > POLLS_FOR_STRAGGLERS)
        all->changed(all->arg);
}

struct redis_sentinels *redis_sentinels_open(uv_loop_t *loop, const struct redis_url *url, SSL_CTX *tls,
                                             void (*changed)(void *arg), void *arg) {
    struct redis_sentinels *all = memory_zeroed(sizeof *all);
    *all = (struct redis_sentinels){.url = url, .tls = tls, .changed = changed, .arg = arg};
    all->end = all->each + url->address_count;
    for (size_t i = 0; i < url->address_count; i++)
        all->each[i] = (struct sentinel){.all = all, .address = &url->addresses[i]};
    uv_timer_init(loop, &all->timer);
    all->timer.data = all;
    uv_timer_start(&all->timer, on_poll, 0, POLL_MS);
    return all;
}

bool redis_sentinels_are_all_heard(const struct redis_sentinels *all) {
    for (const struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++)
        if (!sentinel->has_answer && !sentinel->fault.kind)
            return false;
    return true;
}

bool redis_sentinels_are_heard(const struct redis_sentinels *all) {
    for (const struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++)
        if (sentinel->has_answer && all->polls > POLLS_FOR_STRAGGLERS)
            return true;
    return redis_sentinels_are_all_heard(all);
}

int redis_sentinels_primary(const struct redis_sentinels *all, struct redis_nomination *best, struct error *err) {
    const struct sentinel *newest = NULL;
    const struct error *fault = &all->each[0].fault;
    bool all_refuse = true;
    for (const struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++) {
        if (sentinel->has_answer && (!newest || sentinel->epoch > newest->epoch))
            newest = sentinel;
        /* A refused login tells the operator more than a Sentinel that is down. */
        if (sentinel->fault.kind == ERROR_INVALID)
            fault = &sentinel->fault;
        else
            all_refuse = false;
    }
    if (!newest)
        return error_set(err, all_refuse ? ERROR_INVALID : ERROR_TRANSIENT, "no Sentinel names the primary: %s",
                         fault->message);
    *best = (struct redis_nomination){newest->answer, newest->epoch, 0, all->url->address_count};
    for (const struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++)
        best->votes += sentinel->has_answer && redis_address_equals(&sentinel->answer, &newest->answer);
    return 0;
}

static void on_timer_closed(uv_handle_t *timer) {
    free(timer->data);
}

void redis_sentinels_close(struct redis_sentinels *all) {
    all->closed = true;
    for (struct sentinel *sentinel = all->each; sentinel < all->end; sentinel++)
        if (sentinel->connection)
            redis_connection_close(sentinel->connection, &(struct error){ERROR_TRANSIENT, "the program is stopping"});
    uv_close((uv_handle_t *)&all->timer, on_timer_closed);
}
