/* Looks up and creates Kafka topics. librdkafka can only do so by blocking, so never call these on the loop thread.
 * Each gives up within a few seconds, and sooner once *abandoned is set. */
#pragma once

#include <librdkafka/rdkafka.h>
#include <stdatomic.h>

#include "common/base/error.h"
#include "common/base/settings.h"

#define TOPIC_SUFFIXES 5

extern const char *const topic_suffixes[TOPIC_SUFFIXES]; /* Of a namespace's own topics, with jobs first. */

/* The topic's partition count. ERROR_GONE if it does not exist, and ERROR_INVALID if it may not be used. */
int topics_count_partitions(rd_kafka_t *kafka, const char *topic, const atomic_bool *abandoned, struct error *err);

struct topics_plan {
    struct text_list names;
    int partitions, replication; /* A replication below 1 is the brokers' default. */
};

/* Creates those that are missing, and succeeds once all exist. */
int topics_ensure(rd_kafka_t *kafka, const struct topics_plan *plan, const atomic_bool *abandoned, struct error *err);
