/* Reads a namespace's dead letter topic, for `sandfleet status dead` and its resend. A dead letter is a record that
 * could not be answered, or a result that could not be delivered. These calls block, and join no consumer group. */
#pragma once

#include <librdkafka/rdkafka.h>

#include "common/base/settings.h"
#include "common/net/kafka/producer.h"

/* Lent. Text that the letter lacks is empty. */
struct letter {
    int32_t partition;
    int64_t offset, time_ms;
    struct message message; /* With only the job's own headers, and no topic. */
    char *reason;
    char *topic, *from_partition, *from_offset; /* Where the job's record is. */
    char *reply_to;                             /* Only a result has one. */
    char *cut_from;
};

typedef void letter_fn(void *arg, const struct letter *letter);

/* Visits up to `count` of the last letters of each partition. Returns how many the topic has, or -1. */
int64_t letters_read_last(const struct settings *settings, int64_t count, letter_fn *visit, void *arg,
                          struct error *err);
/* Visits the one at "PARTITION:OFFSET". ERROR_GONE if there is none. */
int letters_read_at(const struct settings *settings, const char *place, letter_fn *visit, void *arg, struct error *err);
