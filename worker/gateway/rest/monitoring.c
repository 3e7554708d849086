/* The routes /health, /ready and /metrics, for probes and Prometheus. They need no key, so their answers name no
 * user, namespace or address. */
#include "worker/gateway/request.h"

void route_health(struct request *request) {
    scoped_json json_t *body = value_pack("{ssss}", "status", "ok", "version", SANDFLEET_VERSION);
    request_send(request, 200, body);
}

void route_ready(struct request *request) {
    const struct dispatch_error *error = dispatcher_readiness(request->gateway->dispatcher);
    const char *store_trouble = store_why_not_ready(request->gateway->dispatcher->store);
    scoped_json json_t *body = value_pack("{ss}", "status", "ready");
    if (request->gateway->drain_by_ms)
        exchange_fail(request->exchange, 503, "Draining", "the gateway is stopping");
    else if (store_trouble)
        exchange_fail(request->exchange, 503, "StoreUnavailable", "%s", store_trouble);
    else if (error)
        exchange_fail(request->exchange, error->status, error->name, "%s", error->message);
    else
        request_send(request, 200, body);
}

static void write_routes(const struct gateway *gateway, struct buffer *out, bool durations) {
    static const char *const classes[] = {"left", "1xx", "2xx", "3xx", "4xx", "5xx"};
    for (size_t i = 0; i < ROUTES_MAX && gateway->counts[i].method; i++) {
        const struct route_counts *counts = &gateway->counts[i];
        const char *method = counts->method, *route = counts->pattern;
        if (durations && counts->duration.count)
            metrics_histogram(out, "sandfleet_gateway_request_seconds", LABELS("method", method, "route", route),
                              &counts->duration);
        for (size_t class = 0; !durations && class < COUNT_OF(classes); class ++)
            if (counts->by_class[class])
                metrics_sample(out, "sandfleet_gateway_requests_total",
                               LABELS("method", method, "route", route, "status", classes[class]),
                               (double)counts->by_class[class]);
    }
}

void route_metrics(struct request *request) {
    const struct gateway *gateway = request->gateway;
    scoped_buffer struct buffer out = {0};
    metrics_single(&out, "sandfleet_gateway_waiting_jobs", "gauge", "Jobs whose results are awaited",
                   (double)gateway->dispatcher->submissions);
    metrics_single(&out, "sandfleet_gateway_open_requests", "gauge", "Requests under way, with this one",
                   (double)gateway->requests);
    metrics_single(&out, "sandfleet_gateway_connections", "gauge", "Open connections",
                   (double)httpd_connections(gateway->httpd));
    metrics_single(&out, "sandfleet_gateway_transfers", "gauge", "Files on their way to or from the store",
                   (double)gateway->dispatcher->limits.of[LIMIT_TRANSFERS].used);
    metrics_single(&out, "sandfleet_gateway_port_connections", "gauge", "Open connections to sandboxes' ports",
                   (double)gateway->dispatcher->limits.of[LIMIT_PORT_CONNECTIONS].used);
    metrics_describe(&out, "sandfleet_gateway_requests_total", "counter", "Requests that have ended");
    write_routes(gateway, &out, false);
    metrics_describe(&out, "sandfleet_gateway_request_seconds", "histogram", "From a request's head to its end");
    write_routes(gateway, &out, true);
    exchange_respond(request->exchange, 200, METRICS_MEDIA_TYPE, out.data, out.len);
}
