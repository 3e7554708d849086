/* One namespace's member of the Kafka consumer group. It reads the jobs and control topics into a backlog, and does
 * what the backlog asks: pause, commit, probe and restart. It makes no decisions, so the simulation puts a model in its
 * place.
 */
#pragma once

#include "worker/fleet/kafka/backlog.h"
#include "worker/fleet/kafka/probe.h"

typedef void read_up_to_fn(const char *topic, int32_t partition, int64_t offset);

/* Borrows all. Reads nothing yet. read_up_to, unless NULL, is told of each record. ERROR_INVALID for a bad Kafka
 * option. */
struct intake *intake_open(uv_loop_t *loop, const struct settings *settings, const char *namespace,
                           read_up_to_fn *read_up_to, struct error *err);
void intake_join(struct intake *intake, struct backlog *backlog);
bool intake_has_joined(const struct intake *intake); /* Whether it has had an assignment, even an empty one. */
/* Whether the consumer has an assignment, or lost it so recently that a rebalance may be under way. */
bool intake_is_in_group(const struct intake *intake);

/* None of these calls the backlog before it returns. */
void intake_pause(struct intake *intake, bool control, int32_t partition, bool paused);     /* Only on a change. */
void intake_commit(struct intake *intake, bool control, int32_t partition, int64_t offset); /* The next to read. */
/* Drops what it has fetched of the partition, and goes on from offset, which it also commits. */
void intake_restart(struct intake *intake, bool control, int32_t partition, int64_t offset);
/* Fetches records again, as probe_fetch() does. Orders with offsets never delay those with only an anchor. */
void intake_probe(struct intake *intake, bool control, const struct probe_order *order, probed_fn *done, void *arg);
/* Whether the last fetch showed that the partition has records after this place. */
bool intake_has_more(struct intake *intake, const struct record_place *place);
void intake_leave(struct intake *intake); /* Commits, and lets the group reassign its partitions. Idempotent. */

const struct error *intake_fault(struct intake *intake); /* Why it will never read again, or NULL. */
bool intake_has_left(const struct intake *intake);
void intake_close(struct intake *intake); /* Takes intake, and waits for no broker. */
