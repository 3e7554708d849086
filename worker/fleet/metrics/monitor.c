#include "worker/fleet/metrics/monitor.h"

#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/metrics.h"
#include "common/base/outages.h"
#include "common/base/text.h"
#include "common/net/httpd/httpd.h"
#include "common/net/tunnel.h"
#include "common/view/census.h"
#include "worker/fleet/forward/forwards.h"
#include "worker/fleet/metrics/exposition.h"

#define OWN_CONNECTIONS 64 /* In addition to the connections of forwarded ports. */
#define CENSUS_PATIENCE_MS 2000
#define CENSUS_FRESH_MS 500 /* However often it is scraped, Kafka and Redis are asked no more often than this. */

struct scrape {
    struct exchange *exchange;
    struct scrape *prev, *next;
};

struct monitor {
    const struct monitor_hooks *hooks;
    void *arg;
    struct httpd *httpd;
    struct census *census;  /* NULL on the embedded stack, whose port is only for its gateway. */
    struct scrape *scrapes; /* Waiting for the census. */
    bool counting;
    json_t *counted;
    int64_t counted_at_ms, started_at_ms;
};

static void send_metrics(struct monitor *monitor, struct exchange *exchange) {
    scoped_buffer struct buffer out = {0};
    size_t resident = 0;
    uv_rusage_t usage = {0};
    uv_resident_set_memory(&resident);
    uv_getrusage(&usage);
    metrics_describe(&out, "sandfleet_build_info", "gauge", "The worker's version");
    metrics_sample(&out, "sandfleet_build_info", LABELS("version", SANDFLEET_VERSION), 1);
    metrics_single(&out, "sandfleet_ready", "gauge", "Whether /ready succeeds",
                   !monitor->hooks->why_not_ready(monitor->arg));
    metrics_single(&out, "process_start_time_seconds", "gauge", "When it started",
                   (double)monitor->started_at_ms / 1000);
    metrics_single(&out, "process_resident_memory_bytes", "gauge", "Without the sandboxes", (double)resident);
    metrics_single(&out, "process_cpu_seconds_total", "counter", "Without the sandboxes",
                   (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                       (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6);
    outages_write(&out);
    exposition_write_census(monitor->counted, &out);
    monitor->hooks->write_metrics(monitor->arg, &out);
    exchange_respond(exchange, 200, METRICS_MEDIA_TYPE, out.data, out.len);
}

static void on_counted(void *arg, json_t *namespaces) {
    struct monitor *monitor = arg;
    json_decref(monitor->counted);
    monitor->counted = json_incref(namespaces);
    monitor->counted_at_ms = clock_steady_ms();
    monitor->counting = false;
    for (struct scrape *scrape = monitor->scrapes; scrape; scrape = scrape->next)
        send_metrics(monitor, scrape->exchange);
}

static void serve_metrics(struct monitor *monitor, struct exchange *exchange) {
    if (monitor->counted && clock_steady_ms() - monitor->counted_at_ms < CENSUS_FRESH_MS) {
        send_metrics(monitor, exchange);
        return;
    }
    struct scrape *scrape = memory_zeroed(sizeof *scrape);
    scrape->exchange = exchange;
    DL_APPEND(monitor->scrapes, scrape);
    if (!monitor->counting)
        census_take(monitor->census, CENSUS_PATIENCE_MS, on_counted, monitor);
    monitor->counting = true;
}

static void send_json(struct exchange *exchange, const char *text) {
    exchange_respond(exchange, 200, "application/json", text, strlen(text));
}

static void on_request(void *arg, struct exchange *exchange) {
    struct monitor *monitor = arg;
    const char *path = exchange_path(exchange), *method = exchange_method(exchange);
    const char *why_not_ready = monitor->hooks->why_not_ready(monitor->arg);
    struct forwards *forwards = monitor->hooks->forwards(monitor->arg);
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0) {
        exchange_add_header(exchange, "Allow", "GET, HEAD");
        exchange_fail(exchange, 405, "MethodNotAllowed", "a worker takes only GET; jobs go to Kafka or to a gateway");
    } else if (strcmp(path, "/health") == 0 && monitor->hooks->has_failed(monitor->arg)) {
        exchange_fail(exchange, 503, "Failed", "the worker cannot go on; its log says why");
    } else if (strcmp(path, "/health") == 0) {
        send_json(exchange, "{\"status\":\"ok\",\"version\":\"" SANDFLEET_VERSION "\"}");
    } else if (text_after(path, TUNNEL_PATH) && forwards) {
        forwards_take_request(forwards, exchange);
    } else if (strcmp(path, "/metrics") == 0 && monitor->census) {
        serve_metrics(monitor, exchange);
    } else if (strcmp(path, "/ready") != 0) {
        exchange_fail(exchange, 404, "NotFound", "a worker serves /health, /ready and /metrics");
    } else if (why_not_ready) {
        exchange_fail(exchange, 503, "NotReady", "%s", why_not_ready);
    } else {
        send_json(exchange, "{\"status\":\"ready\"}");
    }
}

static void on_ended(void *arg, struct exchange *exchange, int status) {
    struct monitor *monitor = arg;
    struct scrape *scrape;
    DL_SEARCH_SCALAR(monitor->scrapes, scrape, exchange, exchange);
    if (scrape)
        DL_DELETE(monitor->scrapes, scrape);
    else
        forwards_end_request(exchange);
    free(scrape);
}

struct monitor *monitor_open(uv_loop_t *loop, const struct settings *settings, const struct monitor_hooks *hooks,
                             void *arg, struct error *err) {
    struct monitor *monitor = memory_zeroed(sizeof *monitor);
    *monitor = (struct monitor){.hooks = hooks, .arg = arg, .started_at_ms = clock_wall_ms()};
    struct httpd_options options = {.listen = settings->listen,
                                    .max_connections = OWN_CONNECTIONS + forwards_capacity(),
                                    .request = on_request,
                                    .ended = on_ended,
                                    .arg = monitor};
    if (!(monitor->httpd = httpd_open(loop, &options, err)) ||
        (!settings->embedded && !(monitor->census = census_open(loop, settings, err)))) {
        monitor_close(monitor);
        return NULL;
    }
    scoped_text char *url = text_format("http://%s", httpd_address(monitor->httpd));
    log_info("listening", "{ss}", "url", url);
    return monitor;
}

const char *monitor_address(const struct monitor *monitor) {
    return httpd_address(monitor->httpd);
}

void monitor_close(struct monitor *monitor) {
    if (monitor->httpd)
        httpd_close(monitor->httpd);
    if (monitor->census)
        census_close(monitor->census);
    json_decref(monitor->counted);
    free(monitor);
}
