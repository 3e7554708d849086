/* Decides when a producer should believe that a topic does not exist. A broker that has just restarted may deny a topic
 * for some seconds, so one "unknown topic" proves nothing. This module adds up how long the brokers have been denying
 * each topic, and the producer gives up on it once that reaches a grace period. No I/O. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MISSING_TOPICS_MAX 4096
#define MISSING_TOPIC_STEP_MS 2000    /* The most that one denial adds. A longer gap is an outage, not evidence. */
#define MISSING_TOPIC_FORGET_MS 60000 /* With no denial for so long, a topic's grace period starts again. */

/* A zeroed struct with grace_ms set is an empty table. */
struct missing_topics {
    struct missing_topic *table;
    int64_t grace_ms;
};

enum topic_verdict {
    TOPIC_FIRST_DENIED,
    TOPIC_STILL_DENIED,
    TOPIC_MISSING, /* The grace period is over, or the table is full. */
};

enum topic_verdict missing_topics_denied(struct missing_topics *missing, const char *name, int64_t now_ms);
void missing_topics_found(struct missing_topics *missing, const char *name); /* A record has reached it. */
bool missing_topics_has(const struct missing_topics *missing, const char *name);
void missing_topics_free(struct missing_topics *missing);
