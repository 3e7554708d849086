/* Sends records to Kafka, for the worker and for the clients. It wraps an idempotent librdkafka producer, replaces that
 * after a fatal error, and sorts each failure into one that is final and one that may be sent again. Loop thread
 * only. */
#pragma once

#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"
#include "common/net/kafka/message.h"

struct producer;

/* How long a record may be held, so that many share a request. */
enum producer_timing {
    SEND_AT_ONCE,
    SEND_PACED, /* As pace.h says. */
    SEND_LATE,  /* For up to 200 ms, since nobody waits for it. */
};

/* Borrows both. Connects in the background. */
struct producer *producer_open(uv_loop_t *loop, const struct settings *settings, enum producer_timing timing,
                               struct error *err);
/* Copies the message, and keeps trying while the brokers are down; the caller bounds what is in flight. done may be
 * NULL. ERROR_INVALID means refused for good (no such topic, too large, not authorised); any other may be resent.
 * An unknown topic is ERROR_TRANSIENT until resends have shown that it stays so: see missing_topics.h. */
void producer_send(struct producer *producer, const struct message *message, done_fn *done, void *arg);
size_t producer_pending_bytes(const struct producer *producer);
/* Creates those that are missing, with the settings' partitions and replication. Succeeds once all exist, even if
 * creating is not authorised. One try of a few seconds: the caller repeats it. */
void producer_ensure_topics(struct producer *producer, const struct text_list *topics, done_fn *done, void *arg);
/* Takes the producer. Whatever is pending ends with ERROR_TRANSIENT before this returns. */
void producer_close(struct producer *producer);
