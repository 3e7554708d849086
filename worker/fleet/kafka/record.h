/* A Kafka record, as it is read, held, and handed from one worker to another. */
#pragma once

#include "common/base/value.h"
#include "common/net/kafka/producer.h"

#define FINGERPRINT_SIZE 33
#define TASK_OVERHEAD_BYTES ((size_t)1024)

/* Compared as bytes. The timestamp tells most records from one at the same offset of a replaced partition. */
struct record_place {
    int32_t control; /* 1 on the control topic. */
    int32_t partition;
    int64_t offset, time_ms;
};

struct record {
    struct record_place place;
    struct message message; /* Without a topic. */
    bool replaced;          /* Its partition has been replaced since it was read, so its offset means nothing. */
};

/* Names a record by its content too, since a replaced partition has another at the same offset. */
struct anchor {
    int64_t offset; /* -1 for none. */
    char fingerprint[FINGERPRINT_SIZE];
};

size_t record_envelope_bytes(const struct record *record); /* Of the key and the headers. */
size_t record_cost_bytes(const struct record *record);     /* What it takes to hold it, with its task. */
struct record *record_copy(const struct record *record);   /* One block, for free(). */
/* Of its timestamp, key, headers and value. Redis stores these, so the form must not change. */
void record_fingerprint(char out[FINGERPRINT_SIZE], const struct record *record);

const char *record_topic_suffix(const struct record_place *place); /* "jobs" or "control" */
json_t *record_log_name(bool control, int32_t partition);          /* A partition's name in Redis, as in "jobs:3". */

json_t *record_place_to_value(const struct record_place *place);
struct record_place record_place_from_value(const json_t *value);
json_t *record_to_value(const struct record *record);
struct record *record_from_value(const json_t *value); /* As record_copy(); NULL if it is malformed. */
