#include "worker/fleet/kafka/replies.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/wire/reply.h"
#include "common/wire/trace.h"
#include "worker/fleet/retry.h"

#define EVENTS_MAX_PENDING_BYTES (8 * MIB)
#define CUT_LETTER_BYTES (16 * KIB)

/* What is being sent. The reply goes first, and alone, so that nothing delays it. */
enum route { ROUTE_REPLY, ROUTE_DEAD, ROUTE_DEAD_CUT, ROUTE_AUDIT };

struct reply {
    struct reply_order order;
    enum route route;
    struct buffer body, audit;
    char *topic;
    char *reason; /* Why it is a dead letter. */
    struct retry retry;
    bool sending, abandoned;
};

static void send_current(void *arg);

static char *topic_of(const struct tenant *tenant, const char *suffix) {
    return text_format("%s.%s", tenant->namespace, suffix);
}

static void free_body(struct reply *reply) {
    scheduler_count(reply->order.scheduler, reply->order.tenant, USAGE_REPLY_BYTES, -(int64_t)reply->body.len);
    buffer_free(&reply->body);
}

void reply_abandon(struct reply *reply) {
    if (!reply)
        return;
    retry_cancel(reply->order.tenant->context->retries, &reply->retry);
    free_body(reply);
    buffer_free(&reply->audit);
    free(reply->topic);
    free(reply->reason);
    reply->abandoned = true;
    if (!reply->sending)
        free(reply);
}

/* Takes reason. */
static void send_as_dead_letter(struct reply *reply, char *reason) {
    const struct reply_order *order = &reply->order;
    const struct record_place *place = &order->record->place;
    log_warn("dead_letter", "{ssss?sisIssss*}", "namespace", order->tenant->namespace, "id", order->id, "partition",
             place->partition, "offset", (json_int_t)place->offset, "reason", reason, TRACE_HEADER, order->trace);
    order->tenant->counters.dead_letters++;
    reply->route = ROUTE_DEAD;
    reply->reason = reason;
    send_current(reply);
}

static void send_again_later(struct reply *reply) {
    retry_later(reply->order.tenant->context->retries, &reply->retry, send_current, reply);
}

static void after_refusal(struct reply *reply, const struct error *err) {
    if (reply->route == ROUTE_REPLY) {
        send_as_dead_letter(reply, text_format("the broker refused the reply: %s", err->message));
    } else if (reply->route == ROUTE_DEAD) {
        reply->route = ROUTE_DEAD_CUT;
        send_current(reply);
    } else { /* There is nowhere else to put it, and it must not be lost. */
        fleet_log_outage(&reply->order.tenant->context->kafka_logged_at_ms, "kafka", err);
        if (reply->route == ROUTE_DEAD_CUT)
            reply->route = ROUTE_DEAD;
        send_again_later(reply);
    }
}

static void on_sent(void *arg, const struct error *err) {
    struct reply *reply = arg;
    reply->sending = false;
    if (reply->abandoned) {
        free(reply);
        return;
    }
    struct reply_order order = reply->order;
    if (err && err->kind == ERROR_INVALID) {
        after_refusal(reply, err);
    } else if (err) {
        send_again_later(reply);
    } else if (reply->route != ROUTE_AUDIT && reply->audit.len) {
        free_body(reply);
        reply->route = ROUTE_AUDIT;
        send_current(reply);
    } else {
        reply_abandon(reply);
        order.delivered(order.arg);
    }
    scheduler_run(order.scheduler);
}

static void produce(struct reply *reply, const struct message *message) {
    const struct fleet_io *io = &reply->order.tenant->context->io;
    assert(!reply->sending);
    reply->sending = true;
    producer_send(io->audit && reply->route == ROUTE_AUDIT ? io->audit : io->producer, message, on_sent, reply);
}

static void produce_dead_letter(struct reply *reply, struct message message) {
    const struct tenant *tenant = reply->order.tenant;
    const struct record_place *place = &reply->order.record->place;
    scoped_text char *topic = topic_of(tenant, "dead"), *origin = topic_of(tenant, record_topic_suffix(place));
    scoped_text char *partition = text_format("%d", place->partition), *offset = text_format("%" PRId64, place->offset);
    scoped_text char *size = text_format("%zu", message.value_len);
    bool cut = reply->route == ROUTE_DEAD_CUT;
    const char *added[][2] = {{"sandfleet-reason", reply->reason},  {"sandfleet-topic", origin},
                              {"sandfleet-partition", partition},   {"sandfleet-offset", offset},
                              {"sandfleet-reply-to", reply->topic}, {"sandfleet-cut-from", cut ? size : NULL}};
    if (cut) {
        message.header_count = 0;
        message.key_len = message.key_len < KIB ? message.key_len : KIB;
        message.value_len = message.value_len < CUT_LETTER_BYTES ? message.value_len : CUT_LETTER_BYTES;
    }
    struct header *headers = memory_zeroed((message.header_count + COUNT_OF(added)) * sizeof *headers);
    for (size_t i = 0; i < message.header_count; i++)
        headers[i] = message.headers[i];
    for (size_t i = 0; i < COUNT_OF(added); i++)
        if (added[i][1])
            headers[message.header_count++] = (struct header){added[i][0], added[i][1], strlen(added[i][1])};
    message.headers = headers;
    message.topic = topic;
    produce(reply, &message);
    free(headers);
}

static void produce_audit(struct reply *reply) {
    scoped_text char *topic = topic_of(reply->order.tenant, "audit");
    produce(reply, &(struct message){.topic = topic,
                                     .key = reply->order.id,
                                     .key_len = strlen(reply->order.id),
                                     .value = reply->audit.data,
                                     .value_len = reply->audit.len});
}

static void send_current(void *arg) {
    struct reply *reply = arg;
    struct message message = reply->order.record->message; /* A reply has its record's key and headers. */
    message.topic = reply->topic;
    if (reply->body.len) {
        message.value = reply->body.data;
        message.value_len = reply->body.len;
    }
    switch (reply->route) {
    case ROUTE_REPLY:
        produce(reply, &message);
        break;
    case ROUTE_AUDIT:
        produce_audit(reply);
        break;
    case ROUTE_DEAD:
    case ROUTE_DEAD_CUT:
        produce_dead_letter(reply, message);
        break;
    }
}

struct reply *reply_send(const struct reply_order *order, const char *topic, struct buffer body) {
    struct reply *reply = memory_zeroed(sizeof *reply);
    *reply = (struct reply){
        .order = *order, .body = body, .topic = topic ? text_copy(topic) : topic_of(order->tenant, "replies")};
    scheduler_count(order->scheduler, order->tenant, USAGE_REPLY_BYTES, (int64_t)body.len);
    send_current(reply);
    return reply;
}

struct reply *reply_send_dead_letter(const struct reply_order *order, const char *reason) {
    struct reply *reply = memory_zeroed(sizeof *reply);
    reply->order = *order;
    send_as_dead_letter(reply, text_copy(reason));
    return reply;
}

void reply_add_audit(struct reply *reply, struct buffer audit) {
    assert(reply->route == ROUTE_REPLY && reply->order.id);
    reply->audit = audit;
}

void reply_send_event(const struct tenant *tenant, const struct record *record, const struct job *job,
                      const json_t *event) {
    struct producer *producer = tenant->context->io.producer;
    if (producer_pending_bytes(producer) > EVENTS_MAX_PENDING_BYTES)
        return;
    scoped_buffer struct buffer encoded = {0};
    reply_encode_event(job, event, &encoded);
    scoped_text char *topic = topic_of(tenant, "replies");
    struct message message = record->message;
    message.topic = job->reply_to ? job->reply_to : topic;
    message.value = encoded.data;
    message.value_len = encoded.len;
    producer_send(producer, &message, NULL, NULL);
}
