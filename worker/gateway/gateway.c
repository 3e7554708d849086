#include <arpa/inet.h>
#include <assert.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/file_limit.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "worker/gateway/request.h"

#define SPARE_FILES 256
#define FILES_FOR_PORT 3 /* The connection to a worker, and the pair that libcurl opens to dial it. */
#define DRAIN_TICK_MS 20
#define DRAIN_CANCEL_MS 5000 /* For the cancels of a drain's end to reach the queue. */

static const struct route routes[] = {
    {"POST", "/v1/jobs", route_submit, false},
    {"GET", "/v1/jobs/{id}", route_poll, false},
    {"POST", "/v1/jobs/{id}/cancel", route_cancel, false},
    {"GET", "/v1/sessions", route_list_sessions, false},
    {"POST", "/v1/sessions", route_create_session, false},
    {"GET", "/v1/sessions/{session}", route_get_session, false},
    {"PATCH", "/v1/sessions/{session}", route_update_session, false},
    {"DELETE", "/v1/sessions/{session}", route_delete_session, false},
    {"POST", "/v1/sessions/{session}/suspend", route_suspend_session, false},
    {"POST", "/v1/sessions/{session}/execute", route_execute, false},
    {"GET", "/v1/sessions/{session}/files", route_list_files, false},
    {"GET", "/v1/sessions/{session}/files/{path}", route_download_file, false},
    {"PUT", "/v1/sessions/{session}/files/{path}", route_upload_file, false},
    {"DELETE", "/v1/sessions/{session}/files/{path}", route_delete_file, false},
    {"POST", "/v1/sessions/{session}/ports", route_link_port, false},
    {"*", "/v1/sessions/{session}/ports/{port}/{path}", route_port, false},
    {"GET", "/v1/artifacts", route_download_artifact, false},
    {"POST", "/v1/artifacts", route_upload_artifact, false},
    {"POST", "/workspace/se/execute_code/{session}", route_execute_code, false},
    {"POST", "/run_code", route_run_code, false},
    {"POST", "/mcp", route_mcp, false},
    {"GET", "/health", route_health, true},
    {"GET", "/ready", route_ready, true},
    {"GET", "/metrics", route_metrics, true},
    {"GET", "/openapi.json", route_description, true},
};
static const struct route_table own_routes = {routes, COUNT_OF(routes)};

struct span {
    const char *text;
    size_t len;
};

static bool matches(const char *pattern, const char *path, struct span parts[2]) {
    parts[0] = parts[1] = (struct span){0};
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *path++)
                return false;
            continue;
        }
        if (text_after(pattern, "{port}"))
            return *path;
        bool rest = strcmp(pattern, "{path}") == 0;
        parts[rest] = (struct span){path, strcspn(path, rest ? "" : "/")};
        if (!parts[rest].len)
            return false;
        path += parts[rest].len;
        pattern = strchr(pattern, '}') + 1;
    }
    return !*path;
}

static bool find_route(struct request *request, const struct route_table *table, struct span parts[2]) {
    struct exchange *exchange = request->exchange;
    const char *method = strcmp(exchange_method(exchange), "HEAD") ? exchange_method(exchange) : "GET";
    scoped_buffer struct buffer allowed = {0};
    for (const struct route *route = table->routes; route < table->routes + table->count; route++) {
        if (!matches(route->pattern, exchange_path(exchange), parts))
            continue;
        if (strcmp(route->method, method) == 0 || *route->method == '*') {
            request->route = route;
            return true;
        }
        buffer_printf(&allowed, "%s%s", allowed.len ? ", " : "", route->method);
    }
    if (allowed.len) {
        exchange_add_header(exchange, "Allow", allowed.data);
        exchange_fail(exchange, 405, "MethodNotAllowed", "this path takes %s", allowed.data);
    } else {
        exchange_fail(exchange, 404, "NotFound", "there is no such route; /openapi.json lists them");
    }
    return false;
}

bool authority_is_loopback(const char *authority) {
    size_t len =
        *authority == '[' ? strcspn(authority, "]") + (strchr(authority, ']') != NULL) : strcspn(authority, ":");
    const char *port = authority + len;
    if (*port && (*port != ':' || port[1 + strspn(port + 1, "0123456789")]))
        return false;
    scoped_text char *host = memory_copy(authority, len);
    struct in_addr address;
    return !strcasecmp(host, "localhost") || !strcmp(host, "[::1]") ||
           (inet_pton(AF_INET, host, &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

/* A page in the user's browser can reach loopback: across origins, or under its own name by DNS rebinding. */
static bool check_origin(struct request *request) {
    const char *host = exchange_header(request->exchange, "Host");
    const char *origin = exchange_header(request->exchange, "Origin"), *scheme = origin ? strstr(origin, "://") : NULL;
    if (!request->gateway->keys->count && host && !authority_is_loopback(host))
        exchange_fail(request->exchange, 403, "Forbidden", "without API keys, Host must be localhost or its address");
    else if (origin && !(scheme && (authority_is_loopback(scheme + 3) || (host && !strcasecmp(scheme + 3, host)))))
        exchange_fail(request->exchange, 403, "Forbidden", "requests from that Origin are not allowed");
    else
        return true;
    return false;
}

static bool authenticate(struct request *request) {
    struct gateway *gateway = request->gateway;
    if (request->route->public || !gateway->keys->count)
        return true;
    const char *bearer = exchange_header(request->exchange, "Authorization");
    const char *key = bearer && strncasecmp(bearer, "Bearer ", 7) == 0 && !request->e2b
                          ? bearer + 7 + strspn(bearer + 7, " ")
                          : exchange_header(request->exchange, "X-API-Key");
    if ((request->identity = key ? keys_find(gateway->keys, key) : NULL))
        return true;
    exchange_add_header(request->exchange, "WWW-Authenticate", "Bearer");
    exchange_fail(request->exchange, 401, "Unauthorized", "%s",
                  key            ? "the API key is not known"
                  : request->e2b ? "send an API key, as X-API-Key"
                                 : "send an API key, as Authorization: Bearer KEY");
    return false;
}

static bool take_parts(struct request *request, const struct span parts[2]) {
    if ((parts[0].len && !(request->name = httpd_unescape(parts[0].text, parts[0].len))) ||
        (parts[1].len && !(request->path = httpd_unescape(parts[1].text, parts[1].len)))) {
        exchange_fail(request->exchange, 400, "BadRequest", "the path must be UTF-8, without a NUL");
        return false;
    }
    return !request->name || request_check_name(request, "the name in the path", request->name);
}

/* A cancel has no body, and may be what makes room. */
static bool admit(struct request *request) {
    struct limits *limits = &request->gateway->dispatcher->limits;
    exchange_set_share(request->exchange, limits_share(limits, request->identity, LIMIT_BODY_BYTES));
    return (request->route->handle == route_cancel || exchange_check_room(request->exchange)) &&
           request_take_one(request, LIMIT_REQUESTS, &request->connection);
}

/* There the Host header names the session and the port, and a cookie the user. Every path leads to the sandbox. */
static void serve_port_origin(struct request *request) {
    request->route = routes;
    while (request->route->handle != route_port)
        request->route++;
    if (browser_authenticate(request) && admit(request))
        route_port(request);
}

static void on_request(void *arg, struct exchange *exchange) {
    struct gateway *gateway = arg;
    struct request *request = memory_zeroed(sizeof *request);
    *request = (struct request){
        .gateway = gateway, .exchange = exchange, .identity = &gateway->anyone, .began_us = clock_steady_us()};
    uv_timer_init(gateway->dispatcher->loop, &request->timer);
    request->timer.data = request;
    exchange_set_data(exchange, request);
    gateway->requests++;
    const char *trace = exchange_header(exchange, TRACE_HEADER);
    if (trace && trace_read(request->trace, trace, strlen(trace)))
        exchange_add_header(exchange, TRACE_HEADER, request->trace);
    if (browser_is_at_port_origin(request)) {
        serve_port_origin(request);
        return;
    }
    struct span parts[2];
    const struct route_table *e2b_routes = e2b_open(request);
    /* A request to an E2B sandbox has a token instead of an API key, and its own rules for Host and Origin. */
    bool has_token = e2b_is_for_sandbox(request);
    if (!(has_token || check_origin(request)) || !find_route(request, e2b_routes ? e2b_routes : &own_routes, parts) ||
        !(has_token ? e2b_authenticate(request) : authenticate(request)) || !take_parts(request, parts))
        return;
    if (request->route->public || admit(request))
        request->route->handle(request);
}

static void on_request_closed(uv_handle_t *timer) {
    struct request *request = timer->data;
    json_decref(request->kept);
    free(request->name);
    free(request->path);
    free(request->id);
    free(request);
}

static struct route_counts *counts_of(struct gateway *gateway, const struct route *route) {
    const char *method = route ? route->method : "", *pattern = route ? route->pattern : "";
    struct route_counts *counts = gateway->counts;
    while (counts->method && (strcmp(counts->pattern, pattern) != 0 || strcmp(counts->method, method) != 0))
        counts++;
    assert(counts < gateway->counts + ROUTES_MAX - 1);
    counts->method = method;
    counts->pattern = pattern;
    return counts;
}

static void on_ended(void *arg, struct exchange *exchange, int status) {
    struct gateway *gateway = arg;
    struct request *request = exchange_data(exchange);
    e2b_note_end(request);
    code_run_close(request);
    submission_abandon(&request->submission);
    view_abandon(request->query);
    if (request->in_mcp)
        mcp_disconnect(&gateway->mcp, request);
    if (request->download)
        store_download_close(request->download);
    if (request->upload)
        store_upload_close(request->upload);
    proxy_close(request->proxy);
    e2b_close(request->e2b);
    limits_give_back(&request->body);
    limits_give_back(&request->transfer);
    limits_give_back(&request->connection);
    gateway->requests--;

    double seconds = (double)(clock_steady_us() - request->began_us) / 1e6;
    struct route_counts *counts = counts_of(gateway, request->route);
    counts->by_class[status / 100]++;
    histogram_observe(&counts->duration, seconds);
    log_debug("request", "{ss?ss?sssssisfss*}", "method", request->route ? request->route->method : NULL, "route",
              request->route ? request->route->pattern : NULL, "namespace",
              request->identity ? request->identity->namespace : "", "user",
              request->identity ? request->identity->user : "", "status", status, "seconds", seconds, TRACE_HEADER,
              *request->trace ? request->trace : NULL);
    uv_close((uv_handle_t *)&request->timer, on_request_closed);
}

/* Lowers the limits on connections to what the limit on open files allows. */
static void claim_files(struct shared_limit *requests, struct shared_limit *ports) {
    size_t files = (size_t)file_limit_raise();
    size_t wanted = requests->capacity + ports->capacity * FILES_FOR_PORT + SPARE_FILES;
    if (files >= wanted)
        return;
    log_warn("few_files", "{sIsI}", "limit", (json_int_t)files, "wanted", (json_int_t)wanted);
    requests->capacity = MIN(requests->capacity, files * 3 / 4);
    ports->capacity = MIN(ports->capacity, files / 8 / FILES_FOR_PORT);
}

static int start_listening(struct gateway *gateway, struct error *err) {
    const struct settings *settings = gateway->settings;
    if (!settings->tls_cert != !settings->tls_key)
        return error_set(err, ERROR_INVALID, "--tls-cert and --tls-key go together");
    struct limits *limits = &gateway->dispatcher->limits;
    struct shared_limit *requests = &limits->of[LIMIT_REQUESTS];
    claim_files(requests, &limits->of[LIMIT_PORT_CONNECTIONS]);
    struct httpd_options options = {.listen = settings->listen,
                                    .loopback_only = !gateway->keys->count,
                                    .cert_file = settings->tls_cert,
                                    .key_file = settings->tls_key,
                                    .max_connections = requests->capacity,
                                    .share = limits_share(limits, &gateway->anyone, LIMIT_BODY_BYTES),
                                    .request_timeout_ms = settings->request_timeout_ms,
                                    .request = on_request,
                                    .ended = on_ended,
                                    .arg = gateway};
    if (!(gateway->httpd = httpd_open(gateway->dispatcher->loop, &options, err)))
        return err->kind == ERROR_INVALID ? error_wrap(err, "--listen needs --api-keys or --api-keys-file") : -1;
    gateway->url = text_format("http%s://%s", settings->tls_cert ? "s" : "", httpd_address(gateway->httpd));
    return 0;
}

static int add_namespaces(struct gateway *gateway, struct error *err) {
    const struct keys *keys = gateway->keys;
    for (size_t i = 0; i < keys->count; i++) {
        const char *namespace = keys->items[i].identity.namespace;
        if (gateway->settings->embedded && strcmp(namespace, gateway->anyone.namespace) != 0)
            return error_set(err, ERROR_INVALID, "a key is for the namespace %s, and the embedded stack serves only %s",
                             namespace, gateway->anyone.namespace);
        if (dispatcher_add_namespace(gateway->dispatcher, namespace, err) < 0)
            return -1;
        const struct identity *first = &keys->items[0].identity;
        if (strcmp(namespace, first->namespace) != 0 || strcmp(keys->items[i].identity.user, first->user) != 0)
            limits_divide(&gateway->dispatcher->limits);
    }
    return keys->count ? 0 : dispatcher_add_namespace(gateway->dispatcher, gateway->anyone.namespace, err);
}

struct gateway *gateway_open(uv_loop_t *loop, const struct settings *settings, const struct keys *keys, int64_t wait_ms,
                             struct error *err) {
    struct dispatcher *dispatcher = dispatcher_open(loop, settings, wait_ms, err);
    if (!dispatcher)
        return NULL;
    struct gateway *gateway = memory_zeroed(sizeof *gateway);
    gateway->settings = settings;
    gateway->keys = keys;
    gateway->dispatcher = gateway->mcp.dispatcher = dispatcher;
    const char *namespace = settings->namespaces.items[0];
    memcpy(gateway->anyone.namespace, namespace, strlen(namespace) + 1);
    gateway->anyone_in_browser = gateway->anyone;
    random_bytes(gateway->anyone_in_browser.secret, DIGEST_BYTES);
    if (browser_check_settings(settings, err) < 0 || add_namespaces(gateway, err) < 0 ||
        start_listening(gateway, err) < 0) {
        dispatcher_close(dispatcher);
        free(gateway);
        return NULL;
    }
    uv_timer_init(loop, &gateway->drain);
    gateway->drain.data = gateway;
    return gateway;
}

const char *gateway_url(const struct gateway *gateway) {
    return gateway->url;
}

static void on_drain_tick(uv_timer_t *timer) {
    struct gateway *gateway = timer->data;
    mcp_abandon_disconnected(&gateway->mcp);
    if (gateway->e2b_cells && !gateway->has_cancelled_cells && clock_steady_ms() >= gateway->drain_by_ms) {
        gateway->has_cancelled_cells = true;
        gateway->drain_by_ms = clock_steady_ms() + DRAIN_CANCEL_MS;
    }
    if (gateway->has_cancelled_cells)
        e2b_abort_cells(gateway);
    if ((gateway->requests || gateway->dispatcher->submissions) && clock_steady_ms() < gateway->drain_by_ms)
        return;
    dispatcher_stop(gateway->dispatcher);
    httpd_close(gateway->httpd);
    gateway->httpd = NULL;
    mcp_abandon_disconnected(&gateway->mcp); /* Ends the calls that were still fetching images from the store. */
    dispatcher_close(gateway->dispatcher);
    uv_close((uv_handle_t *)timer, NULL);
}

void gateway_drain(struct gateway *gateway, int64_t within_ms) {
    if (!gateway->httpd)
        return;
    gateway->drain_by_ms = clock_steady_ms() + within_ms;
    httpd_stop_listening(gateway->httpd);
    uv_timer_start(&gateway->drain, on_drain_tick, 0, DRAIN_TICK_MS);
}

void gateway_free(struct gateway *gateway) {
    buffer_free(&gateway->description);
    free(gateway->url);
    free(gateway);
}
