#include "worker/fleet/metrics/exposition.h"

#define AT(field) offsetof(struct counters, field)
#define GAUGE(field) offsetof(struct fleet_gauges, field)
#define FOR_TENANTS(fleet, count, each)                                                                                \
    for (const struct tenant *each = fleet_tenant(fleet, 0); (each) < fleet_tenant(fleet, 0) + (count); (each)++)

/* Rows with the same metric name must be adjacent. Only the first of them has the help text. */
static const struct {
    const char *name;
    size_t at;
    const char *help, *label, *value;
} counters[] = {
    {"sandfleet_repeated_results_total", AT(repeats), .help = "Stored results sent again for a repeated id"},
    {"sandfleet_dead_letters_total", AT(dead_letters), .help = "Records sent to the dead letter topic"},
    {"sandfleet_pool_requests_total", AT(pool_hits), .help = "New sandboxes that jobs needed", "outcome", "hit"},
    {"sandfleet_pool_requests_total", AT(pool_misses), .label = "outcome", "miss"},
    {"sandfleet_adoptions_total", AT(adopted_jobs), .help = "Jobs in flight and idle sessions taken over", "kind",
     "job"},
    {"sandfleet_adoptions_total", AT(adopted_sessions), .label = "kind", "session"},
    {"sandfleet_reaped_sessions_total", AT(reaped), .help = "Sessions whose sandbox was ended for idleness"},
    {"sandfleet_suspended_sessions_total", AT(suspended), .help = "Idle durable sessions suspended to make room"},
    {"sandfleet_swept_sandboxes_total", AT(swept), .help = "Sandboxes found that no session owned"},
    {"sandfleet_lost_sandboxes_total", AT(lost), .help = "Sandboxes that a job found gone or unusable"},
    {"sandfleet_failed_checkpoints_total", AT(failed_checkpoints),
     .help = "Checkpoints after a job that were not written"},
    {"sandfleet_fenced_total", AT(fenced), .help = "Times that this worker found its lease over"},
    {"sandfleet_dead_workers_total", AT(dead_workers), .help = "Workers that this one declared dead"},
};

static void write_counters(const struct fleet *fleet, size_t tenants, struct buffer *out) {
    metrics_describe(out, "sandfleet_jobs_total", "counter", "Jobs answered, without repeats");
    FOR_TENANTS (fleet, tenants, tenant)
        for (size_t i = 0; i < COUNTED_STATUSES; i++)
            metrics_sample(out, "sandfleet_jobs_total",
                           LABELS("tenant", tenant->namespace, "status", counted_statuses[i]),
                           (double)tenant->counters.results[i]);
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        if (counters[i].help)
            metrics_describe(out, counters[i].name, "counter", counters[i].help);
        FOR_TENANTS (fleet, tenants, tenant) {
            const uint64_t *count = (const void *)((const char *)&tenant->counters + counters[i].at);
            metrics_sample(out, counters[i].name,
                           LABELS("tenant", tenant->namespace, counters[i].label, counters[i].value), (double)*count);
        }
    }
}

static void write_histograms(const struct fleet *fleet, size_t tenants, struct buffer *out) {
    metrics_describe(out, "sandfleet_job_queue_seconds", "histogram", "From a record's timestamp to its job's start");
    FOR_TENANTS (fleet, tenants, tenant)
        metrics_histogram(out, "sandfleet_job_queue_seconds", LABELS("tenant", tenant->namespace),
                          &tenant->counters.queue);
    metrics_describe(out, "sandfleet_job_run_seconds", "histogram", "A job's time in its sandbox");
    FOR_TENANTS (fleet, tenants, tenant)
        metrics_histogram(out, "sandfleet_job_run_seconds", LABELS("tenant", tenant->namespace), &tenant->counters.run);
}

static const struct {
    const char *name;
    size_t at;
    double per_unit;
    const char *help;
} gauges[] = {
    {"sandfleet_running_jobs", GAUGE(running_jobs), 1, "Jobs that hold one of this worker's slots"},
    {"sandfleet_free_slots", GAUGE(free_slots), 1, "Jobs that this worker could start now"},
    {"sandfleet_waiting_jobs", GAUGE(waiting_jobs), 1, "Jobs that wait in this worker"},
    {"sandfleet_longest_wait_seconds", GAUGE(longest_wait_ms), 1000,
     "Since the oldest of those that is first in its session was read"},
    {"sandfleet_sandboxes", GAUGE(sandboxes), 1, "Sandboxes that this worker holds or is making"},
    {"sandfleet_free_sandboxes", GAUGE(free_sandboxes), 1, "Sandboxes that it has the room and the memory for"},
    {"sandfleet_backend_healthy", GAUGE(healthy), 1, "Whether its default backend answers"},
    {"sandfleet_pool_sandboxes", GAUGE(spares), 1, "Those of them that are in the pool"},
    {"sandfleet_assigned_partitions", GAUGE(partitions), 1, "Partitions of the jobs topic that this worker reads"},
    {"sandfleet_backlog_bytes", GAUGE(backlog_bytes), 1, "Memory taken by unanswered records"},
    {"sandfleet_deferred_jobs", GAUGE(deferred_jobs), 1, "Jobs that it has read, and keeps only the offsets of"},
};

static void write_gauges(const struct fleet *fleet, size_t tenants, struct buffer *out) {
    struct fleet_gauges *values = memory_zeroed(tenants * sizeof *values);
    for (size_t i = 0; i < tenants; i++)
        values[i] = fleet_gauges(fleet, i);
    for (size_t i = 0; i < COUNT_OF(gauges); i++) {
        metrics_describe(out, gauges[i].name, "gauge", gauges[i].help);
        FOR_TENANTS (fleet, tenants, tenant) {
            const int64_t *value = (const void *)((const char *)&values[tenant->index] + gauges[i].at);
            metrics_sample(out, gauges[i].name, LABELS("tenant", tenant->namespace),
                           (double)*value / gauges[i].per_unit);
        }
    }
    free(values);
}

void exposition_write_own(const struct fleet *fleet, const struct settings *settings, struct buffer *out) {
    metrics_single(out, "sandfleet_running_jobs_limit", "gauge", "--concurrency", (double)settings->concurrency);
    metrics_single(out, "sandfleet_sandboxes_limit", "gauge", "--max-sandboxes", (double)settings->max_sandboxes);
    write_gauges(fleet, settings->namespaces.count, out);
    write_counters(fleet, settings->namespaces.count, out);
    write_histograms(fleet, settings->namespaces.count, out);
}

void exposition_write_census(const json_t *namespaces, struct buffer *out) {
    static const struct {
        const char *name, *field, *help;
    } shared[] = {
        {"sandfleet_fleet_workers", "workers", "Workers whose lease is running"},
        {"sandfleet_fleet_busy_workers", "busy_workers", "Those of them that run a job and do not drain"},
        {"sandfleet_fleet_sessions", "sessions", "Sessions that are live or suspended"},
        {"sandfleet_fleet_sandboxes", "sandboxes", "Sandboxes that a session or a job has"},
        {"sandfleet_fleet_demand_ratio", "demand",
         "Slots or sandboxes in use and waited for, over those that there are"},
        {"sandfleet_fleet_lag_records", "lag", "Job records from each partition's first unanswered one on"},
    };
    size_t index;
    json_t *entry;
    for (size_t i = 0; i < COUNT_OF(shared); i++) {
        metrics_describe(out, shared[i].name, "gauge", shared[i].help);
        json_array_foreach (namespaces, index, entry) {
            const json_t *value = value_get(entry, shared[i].field);
            if (value) /* What is not known is left out. */
                metrics_sample(out, shared[i].name, LABELS("tenant", value_get_text(entry, "namespace")),
                               json_is_array(value) ? (double)json_array_size(value) : json_number_value(value));
        }
    }
    bool kafka = true, redis = true;
    json_array_foreach (namespaces, index, entry) {
        kafka = kafka && !value_get(entry, "kafka_error");
        redis = redis && !value_get(entry, "redis_error");
    }
    metrics_describe(out, "sandfleet_dependency_up", "gauge", "Whether it answered this scrape's questions");
    metrics_sample(out, "sandfleet_dependency_up", LABELS("dependency", "kafka"), kafka);
    metrics_sample(out, "sandfleet_dependency_up", LABELS("dependency", "redis"), redis);
}
