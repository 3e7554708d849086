/* Finds where a topic's partitions begin and end, and how far a consumer group has read. The census works out the lag
 * from them. These calls block, as those of topics.h do. */
#pragma once

#include "common/net/kafka/topics.h"

/* The end is the first offset that a consumer cannot read yet: that of the next record, or the start of a transaction
 * that is still open. Aborted records, and the marker that ends each transaction, take offsets too. */
struct offset_span {
    int64_t first, end;
};

/* One for each partition, for free(). NULL with the errors of topics_count_partitions(). */
struct offset_span *offsets_spans(rd_kafka_t *kafka, const char *topic, int *count, const atomic_bool *abandoned,
                                  struct error *err);
/* The same, but each span begins where the group would go on reading: at its committed offset, or at the start of the
 * log if that offset lies outside it, as after the topic was truncated or made again. It joins no group. */
struct offset_span *offsets_unread(rd_kafka_t *kafka, const char *group, const char *topic, int *count,
                                   const atomic_bool *abandoned, struct error *err);
