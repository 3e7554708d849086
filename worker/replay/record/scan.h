/* Reads all that a topic holds now, without joining a consumer group, for the recorder. It blocks, so it is only for
 * a command that does nothing else. */
#pragma once

#include "common/net/kafka/kafka.h"

struct scan {
    rd_kafka_t *kafka;
    int64_t wait_ms; /* How long it goes on without a word from the brokers. */
};

typedef void scanned_fn(void *arg, const rd_kafka_message_t *record);

int scan_open(struct scan *scan, const struct settings *settings, int64_t wait_ms, struct error *err);
/* Passes on each record from that time on, a partition at a time. ERROR_GONE if the topic does not exist. */
int scan_topic(struct scan *scan, const char *topic, int64_t since_ms, scanned_fn *scanned, void *arg,
               struct error *err);
void scan_close(struct scan *scan);
