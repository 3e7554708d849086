#include "worker/fleet/tenant.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/outages.h"

#define OUTAGE_LOG_INTERVAL_MS 5000

struct site_capacity context_site(const struct context *context) {
    return sandboxes_capacity(context->io.sandboxes, context->settings->backend);
}

void fleet_log_outage(int64_t *logged_at_ms, const char *dependency, const struct error *err) {
    outages_count(dependency);
    int64_t now_ms = clock_steady_ms();
    if (*logged_at_ms && now_ms - *logged_at_ms < OUTAGE_LOG_INTERVAL_MS)
        return;
    *logged_at_ms = now_ms;
    log_warn("dependency_error", "{ss?ss}", "dependency", dependency, "error", err->message);
}

struct transfer_order tenant_transfer_order(const struct tenant *tenant, struct link *link, const json_t *options) {
    return (struct transfer_order){.namespace = tenant->namespace,
                                   .link = link,
                                   .disk_mb = value_get_int(options, "disk_mb", 0),
                                   .memory_mb = value_get_int(options, "memory_mb", 0)};
}
