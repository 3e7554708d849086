#include "common/net/kafka/producer.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/missing_topics.h"
#include "common/net/kafka/topics.h"

/* librdkafka remembers every missing topic and asks after it each second, so start afresh after this many. */
#define MISSING_TOPIC_LIMIT 256

struct send {
    done_fn *done;
    void *arg;
    size_t bytes;
    struct error *failure; /* NULL if it was delivered. */
    struct send *prev, *next;
};

/* It has a Kafka client of its own, on a pool thread, so it can outlive the producer. */
struct ensure {
    uv_work_t work;
    struct producer *producer;
    rd_kafka_conf_t *conf;
    struct topics_plan plan;
    atomic_bool abandoned;
    int outcome;
    struct error err;
    done_fn *done;
    void *arg;
    struct ensure *prev, *next;
};

/* Delivery reports only move a send from `in_flight` to `ended`. Callers hear of it outside librdkafka's callback,
 * where they are free to send or to close. */
struct producer {
    uv_loop_t *loop;
    const struct settings *settings;
    rd_kafka_t *kafka;
    rd_kafka_queue_t *queue;
    struct kafka_watch *watch;
    struct send *in_flight, *ended;
    struct ensure *ensures;
    size_t pending_bytes;
    struct missing_topics missing;
    unsigned denied_topics; /* How many topics this Kafka client has been told do not exist. */
    char *held_topic;       /* The topic of the last send in `ended` that was denied for now, or NULL. */
    bool batching, serving, closed;
};

/* A record that was already queued for a partition gets UNKNOWN_PARTITION when its topic is denied. */
static bool is_missing_topic(rd_kafka_resp_err_t code) {
    return code == RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC || code == RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION ||
           code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
}

static enum error_kind classify(rd_kafka_resp_err_t code) {
    switch (code) {
    case RD_KAFKA_RESP_ERR__INVALID_ARG:
    case RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION:
    case RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE:
    case RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE:
    case RD_KAFKA_RESP_ERR_INVALID_RECORD:
    case RD_KAFKA_RESP_ERR_POLICY_VIOLATION:
    case RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED:
    case RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED:
        return ERROR_INVALID;
    case RD_KAFKA_RESP_ERR__QUEUE_FULL:
        return ERROR_FULL;
    default:
        return ERROR_TRANSIENT;
    }
}

/* librdkafka keeps a denial for only about a second before it asks again, so each one is fresh from a broker. */
static void explain_denial(struct producer *producer, const char *topic, struct error *err) {
    enum topic_verdict verdict = missing_topics_denied(&producer->missing, topic, clock_steady_ms());
    error_set(err, verdict == TOPIC_MISSING ? ERROR_INVALID : ERROR_TRANSIENT, "send to %s: the topic does not exist",
              topic);
    if (verdict == TOPIC_FIRST_DENIED)
        log_warn("dependency_error", "{ssss}", "dependency", "kafka", "error", err->message);
    producer->denied_topics += verdict != TOPIC_STILL_DENIED;
    if (verdict != TOPIC_MISSING)
        text_replace(&producer->held_topic, topic);
}

static void send_end(struct producer *producer, struct send *send, const char *topic, rd_kafka_resp_err_t code) {
    send->failure = code ? memory_zeroed(sizeof *send->failure) : NULL;
    if (is_missing_topic(code))
        explain_denial(producer, topic, send->failure);
    else if (code)
        error_set(send->failure, classify(code), "send to %s: %s", topic, rd_kafka_err2str(code));
    else
        missing_topics_found(&producer->missing, topic);
    DL_DELETE(producer->in_flight, send);
    DL_APPEND(producer->ended, send);
}

static void on_delivery(rd_kafka_t *kafka, const rd_kafka_message_t *message, void *producer) {
    send_end(producer, message->_private, rd_kafka_topic_name(message->rkt), message->err);
}

static void report_ended(struct producer *producer, size_t limit) {
    for (; producer->ended && limit; limit--) {
        struct send *send = producer->ended;
        DL_DELETE(producer->ended, send);
        if (!producer->ended)
            text_replace(&producer->held_topic, NULL);
        assert(producer->pending_bytes >= send->bytes);
        producer->pending_bytes -= send->bytes;
        if (send->done)
            send->done(send->arg, send->failure);
        free(send->failure);
        free(send);
    }
}

static rd_kafka_t *make_client(struct producer *producer, struct error *err) {
    rd_kafka_conf_t *conf = kafka_configure(producer->settings, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return NULL;
    rd_kafka_conf_set_opaque(conf, producer);
    rd_kafka_conf_set_dr_msg_cb(conf, on_delivery);
    (void)rd_kafka_conf_set(conf, "delivery.report.only.error", "false", NULL, 0);
    producer->missing.grace_ms = kafka_get_number(conf, "topic.metadata.propagation.max.ms");
    if (producer->batching)
        (void)rd_kafka_conf_set(conf, "linger.ms", "200", NULL, 0);
    return kafka_open(RD_KAFKA_PRODUCER, conf, err);
}

static bool serve(void *arg);

static void attach(struct producer *producer, rd_kafka_t *kafka) {
    producer->kafka = kafka;
    producer->queue = rd_kafka_queue_get_main(kafka);
    producer->watch = kafka_watch_open(producer->loop, producer->queue, serve, producer);
    producer->denied_topics = 0;
}

static void detach(struct producer *producer) {
    kafka_watch_close(producer->watch);
    rd_kafka_poll(producer->kafka, 0);
    rd_kafka_queue_destroy(producer->queue);
    kafka_close(producer->kafka);
    while (producer->in_flight)
        send_end(producer, producer->in_flight, "Kafka", RD_KAFKA_RESP_ERR__PURGE_QUEUE);
}

/* After a fatal error, such as a gap in the idempotent sequence, a client refuses everything for ever. */
static void renew_if_needed(struct producer *producer) {
    char reason[256];
    bool fatal = rd_kafka_fatal_error(producer->kafka, reason, sizeof reason) != RD_KAFKA_RESP_ERR_NO_ERROR;
    if (!fatal && (producer->in_flight || producer->denied_topics < MISSING_TOPIC_LIMIT))
        return;
    struct error err;
    rd_kafka_t *fresh = make_client(producer, &err);
    if (!fresh)
        return; /* The watch's timer tries again. */
    if (fatal)
        log_warn("producer_renewed", "{ssss}", "dependency", "kafka", "error", reason);
    detach(producer);
    attach(producer, fresh);
}

static void producer_free(struct producer *producer) {
    assert(!producer->in_flight && !producer->ended && !producer->held_topic);
    missing_topics_free(&producer->missing);
    free(producer);
}

static bool serve(void *arg) {
    struct producer *producer = arg;
    rd_kafka_poll(producer->kafka, 0);
    renew_if_needed(producer);
    /* Only those ended so far: a caller that resends what is refused at once must not hold the loop. */
    size_t count;
    struct send *send;
    DL_COUNT(producer->ended, send, count);
    producer->serving = true;
    report_ended(producer, count);
    producer->serving = false;
    if (producer->closed)
        producer_free(producer);
    return false;
}

static struct producer *open_producer(uv_loop_t *loop, const struct settings *settings, bool batching,
                                      struct error *err) {
    struct producer *producer = memory_zeroed(sizeof *producer);
    *producer = (struct producer){.loop = loop, .settings = settings, .batching = batching};
    rd_kafka_t *kafka = make_client(producer, err);
    if (!kafka) {
        free(producer);
        return NULL;
    }
    attach(producer, kafka);
    return producer;
}

struct producer *producer_open(uv_loop_t *loop, const struct settings *settings, struct error *err) {
    return open_producer(loop, settings, false, err);
}

struct producer *producer_open_batching(uv_loop_t *loop, const struct settings *settings, struct error *err) {
    return open_producer(loop, settings, true, err);
}

static rd_kafka_resp_err_t produce(struct producer *producer, const struct message *message, struct send *send) {
    /* If the topic has just come back, this record must not overtake a denied one that its caller will send again. */
    if (missing_topics_has(&producer->missing, message->topic) && rd_kafka_poll(producer->kafka, 0) > 0)
        kafka_watch_wake(producer->watch);
    if (producer->held_topic && strcmp(producer->held_topic, message->topic) == 0)
        return RD_KAFKA_RESP_ERR__RETRY;
    /* Unlike a bare name, a new handle asks for the topic's leaders at once rather than within a second. */
    rd_kafka_topic_t *topic = rd_kafka_topic_new(producer->kafka, message->topic, NULL);
    if (!topic)
        return RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION;
    rd_kafka_headers_t *headers = rd_kafka_headers_new(message->header_count);
    for (size_t i = 0; i < message->header_count; i++) {
        const struct header *header = &message->headers[i];
        rd_kafka_header_add(headers, header->name, -1, header->value, header->value ? (ssize_t)header->len : 0);
    }
    rd_kafka_resp_err_t code = rd_kafka_producev(
        producer->kafka, RD_KAFKA_V_RKT(topic), RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY),
        RD_KAFKA_V_KEY(message->key, message->key_len), RD_KAFKA_V_VALUE((void *)message->value, message->value_len),
        RD_KAFKA_V_HEADERS(headers), RD_KAFKA_V_OPAQUE(send), RD_KAFKA_V_END);
    if (code)
        rd_kafka_headers_destroy(headers);
    rd_kafka_topic_destroy(topic);
    return code;
}

void producer_send(struct producer *producer, const struct message *message, done_fn *done, void *arg) {
    struct send *send = memory_zeroed(sizeof *send);
    *send = (struct send){.done = done, .arg = arg, .bytes = message->key_len + message->value_len};
    for (size_t i = 0; i < message->header_count; i++)
        send->bytes += strlen(message->headers[i].name) + message->headers[i].len;
    producer->pending_bytes += send->bytes;
    DL_APPEND(producer->in_flight, send);
    rd_kafka_resp_err_t code = producer->closed ? RD_KAFKA_RESP_ERR__DESTROY : produce(producer, message, send);
    if (code)
        send_end(producer, send, message->topic, code);
    if (code && !producer->closed)
        kafka_watch_wake(producer->watch);
}

size_t producer_pending_bytes(const struct producer *producer) {
    return producer->pending_bytes;
}

static void ensure_work(uv_work_t *work) {
    struct ensure *ensure = work->data;
    rd_kafka_t *kafka = ensure->conf ? kafka_open(RD_KAFKA_PRODUCER, ensure->conf, &ensure->err) : NULL;
    ensure->outcome = kafka ? topics_ensure(kafka, &ensure->plan, &ensure->abandoned, &ensure->err) : -1;
    if (kafka)
        kafka_close(kafka);
}

static void ensure_nothing(uv_work_t *work) {}

static void on_ensured(uv_work_t *work, int status) {
    struct ensure *ensure = work->data;
    if (!ensure->abandoned) {
        DL_DELETE(ensure->producer->ensures, ensure);
        ensure->done(ensure->arg, ensure->outcome < 0 ? &ensure->err : NULL);
    }
    text_list_free(&ensure->plan.names);
    free(ensure);
}

void producer_ensure_topics(struct producer *producer, const struct text_list *topics, done_fn *done, void *arg) {
    const struct settings *settings = producer->settings;
    struct ensure *ensure = memory_zeroed(sizeof *ensure);
    *ensure = (struct ensure){.work.data = ensure, .producer = producer, .done = done, .arg = arg};
    DL_APPEND(producer->ensures, ensure);
    if (settings->embedded) { /* That broker cannot be asked to create topics, so the stack has made them. */
        uv_queue_work(producer->loop, &ensure->work, ensure_nothing, on_ensured);
        return;
    }
    ensure->plan.partitions = (int)settings->partitions;
    ensure->plan.replication = (int)settings->replication;
    for (size_t i = 0; i < topics->count; i++)
        text_list_add(&ensure->plan.names, topics->items[i], strlen(topics->items[i]));
    ensure->conf = kafka_configure(settings, RD_KAFKA_PRODUCER, &ensure->err);
    uv_queue_work(producer->loop, &ensure->work, ensure_work, on_ensured);
}

void producer_close(struct producer *producer) {
    producer->closed = true;
    detach(producer);
    struct error closed;
    error_set(&closed, ERROR_TRANSIENT, "the producer was closed");
    while (producer->ensures) {
        struct ensure *ensure = producer->ensures;
        DL_DELETE(producer->ensures, ensure);
        ensure->abandoned = true;
        ensure->done(ensure->arg, &closed);
    }
    report_ended(producer, SIZE_MAX);
    if (!producer->serving)
        producer_free(producer);
}
