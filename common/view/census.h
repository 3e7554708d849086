/* Takes a snapshot of a whole fleet, for `sandfleet status` and the fleet's metrics. It asks Redis for the workers and
 * sessions, and Kafka for the lag, at the same time. It writes nothing. Loop thread only. */
#pragma once

#include "common/base/settings.h"
#include "common/view/view.h"

struct census;

/* Lends an array with a map for each of the settings' namespaces, which may be changed. Each has `namespace`, and:
 * - what view_fleet() gives, or else `redis_error`;
 * - `lag`, the job records from each partition's first unanswered one on, `partition_lag` and `dead_letters`, or else
 *   `kafka_error`. */
typedef void census_fn(void *arg, json_t *namespaces);

/* Borrows both until the loop has run dry. ERROR_INVALID for a bad or missing setting. */
struct census *census_open(uv_loop_t *loop, const struct settings *settings, struct error *err);
/* One at a time. done runs once, within timeout_ms, and never before this returns. It may close the census. */
void census_take(struct census *census, int64_t timeout_ms, census_fn *done, void *arg);
struct view *census_view(const struct census *census); /* Lent, for other questions. */
void census_close(struct census *census);              /* Takes it. No callback follows. */
