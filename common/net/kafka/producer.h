/* Sends records to Kafka, for the worker and for the clients. It wraps an idempotent librdkafka producer, replaces that
 * after a fatal error, and sorts each failure into one that is final and one that may be sent again. Loop thread
 * only. */
#pragma once

#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"

struct header {
    const char *name;
    const void *value; /* NULL for a null one. */
    size_t len;
};

struct message {
    const char *topic;
    const void *key, *value; /* The key may be NULL. */
    size_t key_len, value_len;
    const struct header *headers;
    size_t header_count;
};

struct producer;

/* Borrows both. Connects in the background. */
struct producer *producer_open(uv_loop_t *loop, const struct settings *settings, struct error *err);
/* The same, for records that nobody waits for: it holds each for up to 200 ms, so that many share a request. */
struct producer *producer_open_batching(uv_loop_t *loop, const struct settings *settings, struct error *err);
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
