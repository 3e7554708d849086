/* What a worker publishes to Kafka for a record: its reply, or a dead letter if the broker refuses that, and then its
 * audit record. Each is sent again until the broker has it, however long that takes. */
#pragma once

#include "common/wire/job.h"
#include "worker/fleet/capacity/scheduler.h"
#include "worker/fleet/kafka/record.h"

struct reply;

/* All of it is borrowed until `delivered` runs or the reply is abandoned. */
struct reply_order {
    struct tenant *tenant;
    struct scheduler *scheduler;
    const struct record *record;  /* The one that is answered. */
    const char *id, *trace;       /* For the log and the audit record's key. Either may be NULL. */
    void (*delivered)(void *arg); /* The reply is then gone. Never runs before the call that sends it returns. */
    void *arg;
};

/* Takes body. topic is NULL for the namespace's replies topic. */
struct reply *reply_send(const struct reply_order *order, const char *topic, struct buffer body);
struct reply *reply_send_dead_letter(const struct reply_order *order, const char *reason); /* Of the record itself. */
void reply_add_audit(struct reply *reply, struct buffer audit); /* Takes audit, which follows the reply. */
void reply_abandon(struct reply *reply);                        /* Takes reply, or NULL. */

/* Sends an event once, or drops it if the brokers are behind. */
void reply_send_event(const struct tenant *tenant, const struct record *record, const struct job *job,
                      const json_t *event);
