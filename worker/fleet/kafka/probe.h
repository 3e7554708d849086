/* Fetches single records by their offset, for intake_probe(). It has a Kafka client of its own, because the group's
 * consumer would answer only after its long poll, and a thread, because starting and stopping a fetch block. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"
#include "worker/fleet/kafka/record.h"

struct probe;

/* fingerprint is that of the record at the offset, and empty if the partition has none there. ERROR_GONE means that
 * retention has removed all up to it. After any other error nothing is known. */
typedef void probed_fn(void *arg, const char *fingerprint, const struct error *err);

struct probe *probe_open(uv_loop_t *loop, const struct settings *settings); /* Borrows both. Connects when asked. */
/* Copies topic. One at a time for each partition. done runs once, in bounded time, and never before this returns. */
void probe_fetch(struct probe *probe, const char *topic, int32_t partition, int64_t offset, probed_fn *done, void *arg);
void probe_close(struct probe *probe); /* Takes probe. What is pending fails before this returns. */
