/* The reading half of client.h. It finds out whether topics exist, and reads reply topics from their ends, in no
 * consumer group. Loop thread only.
 *
 * It also notices when replies may have been deleted before it read them: a topic vanishes, loses partitions, no longer
 * holds the offset being read, or has a new first record. It does not recover by itself; the client replaces it. */
#pragma once

#include <librdkafka/rdkafka.h>
#include <uv.h>

#include "common/base/settings.h"

#define INBOX_MAX_TOPICS 256

/* Any of them may close the inbox. */
struct inbox_hooks {
    void (*record)(void *arg, const rd_kafka_message_t *record);
    /* A look-up has ended. Without err, the topic is now ready. */
    void (*looked_up)(void *arg, const char *topic, const struct error *err);
    /* Records may have been missed. Only on the embedded stack can the inbox be trusted to read later ones. */
    void (*missed)(void *arg);
    /* A refresh has found that Kafka answers, but that a broker of the topic is down. */
    void (*impaired)(void *arg);
};

struct inbox;

/* Borrows all. */
struct inbox *inbox_open(uv_loop_t *loop, const struct settings *settings, const struct inbox_hooks *hooks, void *arg,
                         struct error *err);
/* 1 if the topic exists and, with `read`, nothing written to it from now on can be missed. 0 if that is not known yet:
 * looked_up follows. -1 if there are too many topics. */
int inbox_prepare(struct inbox *inbox, const char *name, bool read, struct error *err);
/* Starts to read any partitions that the topics have gained, and checks that no topic has been made again. */
void inbox_refresh(struct inbox *inbox);
void inbox_close(struct inbox *inbox); /* No hook runs after this. */
