#include "worker/fleet/redis/batches.h"

#include <assert.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/redis/reply.h"

#define MAX_CALLS 32
#define MAX_BYTES MIB
#define SINGLY_FOR_MS 5000 /* After Redis has refused a batch, so that each call gets its own answer. */

/* Finishes go first, since they free what offers ask for. */
static const enum script batched[] = {SCRIPT_FINISH, SCRIPT_OFFER};

struct batch {
    struct batches *all;
    enum script script;
    size_t count;
    struct buffer bytes; /* Of all the arguments, until it is sent. */
    struct {
        void *arg;
        size_t lens[SCRIPT_MAX_ARGS];
    } calls[];
};

struct batches {
    struct redis_primary *primary;
    const char *digests;
    evaluated_fn *done;
    struct batch *held[COUNT_OF(batched)];
    int64_t singly_until_ms;
    uv_prepare_t sender;
};

struct batches *batches_open(uv_loop_t *loop, struct redis_primary *primary, const char *digests, evaluated_fn *done) {
    struct batches *all = memory_zeroed(sizeof *all);
    *all = (struct batches){.primary = primary, .digests = digests, .done = done};
    uv_prepare_init(loop, &all->sender);
    all->sender.data = all;
    return all;
}

static void fail(struct batch *batch, const struct error *err) {
    for (size_t i = 0; i < batch->count; i++)
        batch->all->done(batch->calls[i].arg, NULL, err);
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

static void on_reply(void *arg, const redisReply *lent, const struct error *err) {
    struct batch *batch = arg;
    struct batches *all = batch->all;
    if (err) {
        fail(batch, err);
    } else if (lent->type == REDIS_REPLY_ERROR) {
        on_refused(batch, lent);
    } else if (batch->count > 1 && lent->elements != batch->count) {
        fail(batch, &(struct error){ERROR_TRANSIENT, "a script's reply is not in the expected form"});
    } else {
        redis_primary_check(all->primary, lent, &(struct error){0});
        redisReply *reply = redis_connection_take_reply(redis_primary_connection(all->primary));
        redisReply **parts = batch->count > 1 ? reply->element : &reply;
        for (size_t i = 0; i < batch->count; i++) {
            redisReply *part = parts[i];
            parts[i] = NULL;
            all->done(batch->calls[i].arg, part, NULL);
        }
        freeReplyObject(reply);
        free(batch);
    }
}

static void send_batch(struct batch *batch) {
    const struct batches *all = batch->all;
    scoped_buffer struct buffer bytes = batch->bytes;
    struct redis_connection *connection = redis_primary_connection(all->primary);
    if (!connection) {
        fail(batch, &(struct error){ERROR_TRANSIENT, "not connected"});
        return;
    }
    struct bytes words[2 + REDIS_KEY_WORDS + MAX_CALLS * SCRIPT_MAX_ARGS];
    size_t count = 2 + REDIS_KEY_WORDS;
    words[0] = redis_word("EVALSHA");
    words[1] = redis_word(all->digests + (size_t)batch->script * SCRIPT_DIGEST_SIZE);
    redis_primary_declare_keys(all->primary, words + 2);
    const char *at = bytes.data;
    for (size_t i = 0; i < batch->count; i++) {
        for (size_t k = 0; k < SCRIPT_MAX_ARGS; at += batch->calls[i].lens[k++])
            if (batch->count > 1 || batch->calls[i].lens[k])
                words[count++] = (struct bytes){at, batch->calls[i].lens[k]};
    }
    redis_connection_send(connection, words, count, on_reply, batch);
}

void batches_send(struct batches *all) {
    uv_prepare_stop(&all->sender);
    for (size_t i = 0; i < COUNT_OF(batched); i++) {
        struct batch *batch = all->held[i];
        all->held[i] = NULL;
        if (batch)
            send_batch(batch);
    }
}

static void on_turn_over(uv_prepare_t *sender) {
    struct batches *all = sender->data;
    batches_send(all);
    if (redis_primary_connection(all->primary)) /* Its own turn to write may have passed. */
        redis_connection_flush(redis_primary_connection(all->primary));
}

static struct batch *batch_open(struct batches *all, enum script script, size_t room) {
    struct batch *batch = must(malloc(sizeof *batch + room * sizeof batch->calls[0]));
    *batch = (struct batch){.all = all, .script = script};
    return batch;
}

static void append(struct batch *batch, const struct bytes *args, size_t count, void *arg) {
    assert(count <= SCRIPT_MAX_ARGS);
    for (size_t i = 0; i < SCRIPT_MAX_ARGS; i++) {
        batch->calls[batch->count].lens[i] = i < count ? args[i].len : 0;
        if (i < count)
            buffer_append(&batch->bytes, args[i].data, args[i].len);
    }
    batch->calls[batch->count++].arg = arg;
}

void batches_add(struct batches *all, enum script script, const struct bytes *args, size_t count, void *arg) {
    for (size_t i = 0; i < COUNT_OF(batched); i++) {
        if (batched[i] != script || clock_steady_ms() < all->singly_until_ms)
            continue;
        if (!all->held[i])
            all->held[i] = batch_open(all, script, MAX_CALLS);
        append(all->held[i], args, count, arg);
        uv_prepare_start(&all->sender, on_turn_over);
        if (all->held[i]->count == MAX_CALLS || all->held[i]->bytes.len >= MAX_BYTES)
            batches_send(all);
        return;
    }
    batches_send(all);
    struct batch *single = batch_open(all, script, 1);
    append(single, args, count, arg);
    send_batch(single);
}

static void on_closed(uv_handle_t *sender) {
    free(sender->data);
}

void batches_close(struct batches *all) {
    assert(!uv_is_active((uv_handle_t *)&all->sender));
    uv_close((uv_handle_t *)&all->sender, on_closed);
}
