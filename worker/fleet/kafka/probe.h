/* Fetches records by their offsets, for intake_probe(). It has a Kafka client of its own, because the group's consumer
 * would answer only after its long poll, and a thread, because starting and stopping a fetch block. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"
#include "worker/fleet/kafka/record.h"

struct probe;

struct probe_order {
    int32_t partition;
    const int64_t *offsets; /* Of the records to return, rising. */
    size_t count;
    size_t max_bytes; /* It returns no more once they cost this much. */
    /* An offset at or after all of `offsets`. Its record is fetched last: if that record is unchanged, the earlier
     * records were unchanged too. */
    int64_t anchor;
};

/* Lent for the call. */
struct probe_answer {
    struct record *const *records; /* For the first `count` offsets: the record, or NULL if there is none. */
    size_t count;
    const char *fingerprint; /* Of the record at the anchor, and empty if the partition has none there. */
};

/* ERROR_GONE means that retention has removed all up to the anchor. After any other error nothing is known. */
typedef void probed_fn(void *arg, const struct probe_answer *answer, const struct error *err);

/* Borrows loop and settings. Connects when asked, and then asks the broker for fetch_bytes at a time. */
struct probe *probe_open(uv_loop_t *loop, const struct settings *settings, size_t fetch_bytes);
/* Copies topic and order. One at a time for each partition. done runs once, in bounded time, and never before this
 * returns. */
void probe_fetch(struct probe *probe, const char *topic, const struct probe_order *order, probed_fn *done, void *arg);
/* Asks how many partitions the topic has, on the same terms. done gets less than 1 if that is not known. */
void probe_count(struct probe *probe, const char *topic, void (*done)(void *arg, int partitions), void *arg);
void probe_close(struct probe *probe); /* Takes probe. What is pending fails before this returns. */
