#include "worker/fleet/redis/batches.h"

#include <assert.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/redis/reply.h"

#define MAX_CALLS 32
#define MAX_WORDS (1 + MAX_CALLS * (SCRIPT_MAX_WORDS - 1))
#define MAX_BYTES MIB
/* The longest that a batch waits for Redis to answer the previous batch. Redis may be distant rather than busy. */
#define MAX_WAIT_MS 1
/* After Redis refuses a batch, calls go singly for this long, so that each gets its own answer. */
#define SINGLY_FOR_MS 5000

struct batch {
    struct batches *all;
    enum script script;
    size_t count, word_count;
    struct buffer bytes; /* Of all the words, until it is sent. */
    size_t lens[MAX_WORDS];
    void *args[MAX_CALLS];
};

struct batches {
    struct redis_primary *primary;
    const char *digests;
    evaluated_fn *done;
    struct batch *held;
    size_t unanswered; /* Batches of offers and finishes that Redis has been sent. */
    int64_t singly_until_ms;
    uv_prepare_t sender;
    uv_timer_t timer;
    unsigned open_handles;
};

struct batches *batches_open(uv_loop_t *loop, struct redis_primary *primary, const char *digests, evaluated_fn *done) {
    struct batches *all = memory_zeroed(sizeof *all);
    *all = (struct batches){.primary = primary, .digests = digests, .done = done, .open_handles = 2};
    uv_prepare_init(loop, &all->sender);
    uv_timer_init(loop, &all->timer);
    all->sender.data = all->timer.data = all;
    return all;
}

static void fail(struct batch *batch, const struct error *err) {
    for (size_t i = 0; i < batch->count; i++)
        batch->all->done(batch->args[i], NULL, err);
    free(batch);
}

static void on_refused(struct batch *batch, const redisReply *reply) {
    struct batches *all = batch->all;
    struct error refusal, ignored;
    bool is_full = batch->count == 1 && strstr(reply->str, "OOM ");
    error_set(&refusal, is_full ? ERROR_FULL : ERROR_TRANSIENT, "%s", reply->str);
    all->singly_until_ms = clock_steady_ms() + SINGLY_FOR_MS;
    if (redis_primary_check(all->primary, reply, &ignored) == 0 && redis_is_error(reply, "NOSCRIPT"))
        redis_primary_drop(all->primary, &refusal); /* A new connection loads the scripts again. */
    fail(batch, &refusal);
}

static void on_turn_over(uv_prepare_t *sender);

static void on_waited(uv_timer_t *timer) {
    batches_send(timer->data);
}

static void send_when_free(struct batches *all) {
    if (all->held && !all->unanswered)
        uv_prepare_start(&all->sender, on_turn_over);
    else if (all->held && !uv_is_active((uv_handle_t *)&all->timer))
        uv_timer_start(&all->timer, on_waited, MAX_WAIT_MS, 0);
}

static void on_reply(void *arg, const redisReply *lent, const struct error *err) {
    struct batch *batch = arg;
    struct batches *all = batch->all;
    all->unanswered -= script_is_batched(batch->script);
    send_when_free(all);
    if (err) {
        fail(batch, err);
    } else if (lent->type == REDIS_REPLY_ERROR) {
        on_refused(batch, lent);
    } else if (script_is_batched(batch->script) && lent->elements != batch->count) {
        fail(batch, &(struct error){ERROR_TRANSIENT, "a script's reply is not in the expected form"});
    } else {
        redis_primary_check(all->primary, lent, &(struct error){0});
        redisReply *reply = redis_connection_take_reply(redis_primary_connection(all->primary));
        redisReply **parts = script_is_batched(batch->script) ? reply->element : &reply;
        for (size_t i = 0; i < batch->count; i++) {
            redisReply *part = parts[i];
            parts[i] = NULL;
            all->done(batch->args[i], part, NULL);
        }
        freeReplyObject(reply);
        free(batch);
    }
}

static void send_batch(struct batch *batch) {
    struct batches *all = batch->all;
    scoped_buffer struct buffer bytes = batch->bytes;
    struct redis_connection *connection = redis_primary_connection(all->primary);
    if (!connection) {
        fail(batch, &(struct error){ERROR_TRANSIENT, "not connected"});
        return;
    }
    struct bytes words[2 + REDIS_KEY_WORDS + MAX_WORDS];
    size_t count = 2 + REDIS_KEY_WORDS;
    words[0] = redis_word("EVALSHA");
    words[1] = redis_word(all->digests + (size_t)batch->script * SCRIPT_DIGEST_SIZE);
    redis_primary_declare_keys(all->primary, words + 2);
    const char *at = bytes.data;
    for (size_t i = 0; i < batch->word_count; at += batch->lens[i++])
        words[count++] = (struct bytes){at, batch->lens[i]};
    all->unanswered += script_is_batched(batch->script);
    redis_connection_send(connection, words, count, on_reply, batch);
}

void batches_send(struct batches *all) {
    uv_prepare_stop(&all->sender);
    uv_timer_stop(&all->timer);
    struct batch *batch = all->held;
    all->held = NULL;
    if (batch)
        send_batch(batch);
}

static void on_turn_over(uv_prepare_t *sender) {
    struct batches *all = sender->data;
    batches_send(all);
    if (redis_primary_connection(all->primary)) /* The connection may already have flushed in this turn of the loop. */
        redis_connection_flush(redis_primary_connection(all->primary));
}

static bool can_join(const struct batch *batch, enum script script, struct bytes shared) {
    return script_is_batched(script) && batch->lens[0] == shared.len &&
           memcmp(batch->bytes.data, shared.data, shared.len) == 0;
}

void batches_add(struct batches *all, const struct script_words *call, void *arg) {
    if (all->held && !can_join(all->held, call->script, call->words[0]))
        batches_send(all);
    size_t first = all->held != NULL; /* A held batch already has the shared first word. */
    if (!all->held) {
        all->held = must(malloc(sizeof *all->held));
        *all->held = (struct batch){.all = all, .script = call->script};
    }
    struct batch *batch = all->held;
    for (size_t i = first; i < call->count; i++) {
        batch->lens[batch->word_count++] = call->words[i].len;
        buffer_append(&batch->bytes, call->words[i].data, call->words[i].len);
    }
    batch->args[batch->count++] = arg;
    if (!script_is_batched(call->script) || batch->count == MAX_CALLS || batch->bytes.len >= MAX_BYTES ||
        clock_steady_ms() < all->singly_until_ms)
        batches_send(all);
    else
        send_when_free(all);
}

static void on_closed(uv_handle_t *handle) {
    struct batches *all = handle->data;
    if (!--all->open_handles)
        free(all);
}

void batches_close(struct batches *all) {
    assert(!all->held);
    uv_close((uv_handle_t *)&all->timer, on_closed);
    uv_close((uv_handle_t *)&all->sender, on_closed);
}
