#include "worker/fleet/metrics/counters.h"

const char *const counted_statuses[COUNTED_STATUSES] = {"ok",          "error",      "timeout",  "out_of_memory",
                                                        "cancelled",   "expired",    "rejected", "session_lost",
                                                        "unavailable", "interrupted"};

void counters_add_result(struct counters *counters, const json_t *result, bool repeated) {
    counters->repeats += repeated;
    if (repeated)
        return;
    for (size_t i = 0; i < COUNTED_STATUSES; i++)
        counters->results[i] += value_has_text(result, "status", counted_statuses[i]);
    const json_t *queued_ms = value_get(value_get(result, "metrics"), "queued_ms");
    if (!queued_ms) /* The job never reached a sandbox. */
        return;
    histogram_observe(&counters->queue, json_number_value(queued_ms) / 1000);
    histogram_observe(&counters->run, json_number_value(value_get(result, "execution_time")));
}
