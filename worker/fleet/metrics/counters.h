/* What a worker has done for one namespace since it started. Any part of the fleet adds to it, and exposition.c
 * reports it. */
#pragma once

#include "common/base/metrics.h"
#include "common/base/value.h"

#define COUNTED_STATUSES 10

extern const char *const counted_statuses[COUNTED_STATUSES];

struct counters {
    uint64_t results[COUNTED_STATUSES], repeats, dead_letters;
    uint64_t pool_hits, pool_misses, adopted_jobs, adopted_sessions;
    uint64_t reaped, suspended, swept, lost, fenced, dead_workers, failed_checkpoints;
    struct histogram queue, run;
};

void counters_add_result(struct counters *counters, const json_t *result, bool repeated);
