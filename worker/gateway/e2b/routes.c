/* Decides whether a request is for E2B's API, and for which sandbox, and checks a sandbox's tokens. The control plane
 * is told by its paths, and takes the gateway's keys. A sandbox is named by a wildcard host, or by two headers. */
#include "worker/gateway/e2b/routes.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/text.h"
#include "common/base/utf8.h"
#include "common/wire/connect.h"

#define TABLE(items)                                                                                                   \
    { items, COUNT_OF(items) }

static void route_not_offered(struct request *request) {
    static const struct {
        const char *word, *message;
    } features[] = {
        {"/templates",
         "template builds: use an image that the fleet allows as the template, or an alias of --e2b-templates"},
        {"/volume", "volumes: copy files in and out, or pause the sandbox to keep them"},
        {"/secrets", "secrets: the operator can add one to a sandbox's requests with --upstreams-file"},
        {"/snapshots", "snapshots: fork the sandbox, and pause the copy"},
        {"/network", "changes to a sandbox's network: give the rules when you create it"},
        {"/metrics", "a sandbox's metrics"},
        {"/paused-retention", "a retention for each sandbox: a paused one is kept for the fleet's --checkpoint-ttl"},
    };
    const char *path = exchange_path(request->exchange);
    size_t i = 0;
    while (i < COUNT_OF(features) && !strstr(path, features[i].word))
        i++;
    exchange_fail(request->exchange, 501, "NotOffered", "sandfleet does not offer %s",
                  i < COUNT_OF(features) ? features[i].message : "this part of E2B's API");
}

static const struct route control_routes[] = {
    {"POST", "/sandboxes", e2b_route_create, false},
    {"POST", "/v2/sandboxes", e2b_route_create, false},
    {"GET", "/v2/sandboxes", e2b_route_list, false},
    {"GET", "/sandboxes/{id}", e2b_route_get, false},
    {"DELETE", "/sandboxes/{id}", e2b_route_kill, false},
    {"POST", "/sandboxes/{id}/timeout", e2b_route_set_timeout, false},
    {"POST", "/sandboxes/{id}/refreshes", e2b_route_refresh, false},
    {"POST", "/sandboxes/{id}/pause", e2b_route_pause, false},
    {"POST", "/sandboxes/{id}/connect", e2b_route_connect, false},
    {"POST", "/v2/sandboxes/{id}/connect", e2b_route_connect, false},
    {"POST", "/sandboxes/{id}/fork", e2b_route_fork, false},
    {"GET", "/templates/aliases/{path}", e2b_route_alias, false},
    {"*", "/{path}", route_not_offered, false},
};

static const struct route envd_routes[] = {
    {"GET", "/health", e2b_route_health, false},
    {"GET", "/files", e2b_route_download, false},
    {"POST", "/files", e2b_route_upload, false},
    {"POST", "/process.Process/Start", e2b_route_start, false},
    {"POST", "/process.Process/Connect", e2b_route_follow, false},
    {"POST", "/process.Process/List", e2b_route_list_processes, false},
    {"POST", "/process.Process/SendSignal", e2b_route_signal, false},
    {"POST", "/process.Process/Update", e2b_route_resize, false},
    {"POST", "/process.Process/CloseStdin", e2b_route_close_stdin, false},
    {"POST", "/process.Process/SendInput", e2b_route_send_input, false},
    {"POST", "/process.Process/StreamInput", e2b_route_stream_input, false},
    {"POST", "/filesystem.Filesystem/Stat", e2b_route_stat, false},
    {"POST", "/filesystem.Filesystem/ListDir", e2b_route_list_folder, false},
    {"POST", "/filesystem.Filesystem/MakeDir", e2b_route_make_folder, false},
    {"POST", "/filesystem.Filesystem/Move", e2b_route_move, false},
    {"POST", "/filesystem.Filesystem/Remove", e2b_route_remove, false},
    {"POST", "/filesystem.Filesystem/WatchDir", e2b_route_watch, false},
    {"POST", "/filesystem.Filesystem/CreateWatcher", e2b_route_create_watcher, false},
    {"POST", "/filesystem.Filesystem/GetWatcherEvents", e2b_route_poll_watcher, false},
    {"POST", "/filesystem.Filesystem/RemoveWatcher", e2b_route_remove_watcher, false},
    {"*", "/{path}", route_not_offered, false},
};

static const struct route interpreter_routes[] = {
    {"GET", "/health", e2b_route_health, false},
    {"POST", "/execute", e2b_route_execute, false},
    {"POST", "/contexts", e2b_route_create_context, false},
    {"GET", "/contexts", e2b_route_list_contexts, false},
    {"POST", "/contexts/{id}/restart", e2b_route_restart_context, false},
    {"DELETE", "/contexts/{id}", e2b_route_remove_context, false},
    {"*", "/{path}", route_not_offered, false},
};

static void route_own_port(struct request *request) {
    text_replace(&request->name, request->e2b->id);
    request->port = request->e2b->port;
    route_port(request);
}

static const struct route port_routes[] = {{"*", "{port}", route_own_port, false}};

static bool is_control_path(const char *path) {
    static const char *const roots[] = {"/sandboxes",    "/v2/sandboxes",  "/templates",
                                        "/v2/templates", "/v3/templates",  "/snapshots",
                                        "/volumes",      "/volumecontent", "/secrets"};
    for (size_t i = 0; i < COUNT_OF(roots); i++) {
        const char *rest = text_after(path, roots[i]);
        if (rest && (!*rest || *rest == '/'))
            return true;
    }
    return false;
}

/* Sets the call's port and id if the request is for a sandbox. The port is -1 if a header is not valid. */
static void find_sandbox(const struct exchange *exchange, struct e2b_call *call) {
    const char *host = exchange_header(exchange, "Host"), *id = exchange_header(exchange, "E2b-Sandbox-Id");
    if (host && e2b_host_read(host, &call->port, call->id))
        return;
    if (id || strcmp(exchange_path(exchange), "/files") == 0) {
        const char *port = exchange_header(exchange, "E2b-Sandbox-Port");
        call->port = port ? e2b_port_read(port, strlen(port)) : E2B_ENVD_PORT;
        call->port = call->port ? call->port : -1;
    }
    if (id && e2b_id_is_valid(id))
        memcpy(call->id, id, E2B_ID_SIZE);
}

const struct route_table *e2b_open(struct request *request) {
    static const struct route_table control = TABLE(control_routes), envd = TABLE(envd_routes),
                                    interpreter = TABLE(interpreter_routes), ports = TABLE(port_routes);
    struct exchange *exchange = request->exchange;
    struct e2b_call call = {0};
    find_sandbox(exchange, &call);
    const char *path = exchange_path(exchange), *type = exchange_header(exchange, "Content-Type");
    if (!call.port && !is_control_path(path))
        return NULL;
    if (call.port == E2B_ENVD_PORT && (text_after(path, "/process.") || text_after(path, "/filesystem.")))
        call.protocol = type && text_after(type, CONNECT_STREAM_TYPE) ? E2B_STREAM : E2B_UNARY;
    request->e2b = memory_zeroed(sizeof call);
    *request->e2b = call;
    exchange_set_error_writer(exchange, e2b_write_error);
    return !call.port                          ? &control
           : call.port == E2B_ENVD_PORT        ? &envd
           : call.port == E2B_INTERPRETER_PORT ? &interpreter
                                               : &ports;
}

bool e2b_is_for_sandbox(const struct request *request) {
    return request->e2b && request->e2b->port;
}

/* Knowing the id is enough, as on E2B, where the operator has given ports a domain or the gateway has no keys. */
static bool is_open_to_all(const struct request *request) {
    return e2b_id_is_public(request->e2b->id) &&
           (!request->gateway->keys->count || browser_is_under_ports_origin(request));
}

/* The traffic token is given to a web app's visitors, so it must not allow running code. Calls on contexts still accept
 * it, because the SDKs send no other token with them. */
static bool needs_access_token(const struct request *request) {
    return request->e2b->port == E2B_ENVD_PORT || request->route->handle == e2b_route_execute;
}

static bool has_token(const struct request *request, const struct identity *owner) {
    const struct e2b_call *call = request->e2b;
    const char *access = exchange_header(request->exchange, "X-Access-Token");
    const char *traffic = exchange_header(request->exchange, "E2B-Traffic-Access-Token");
    if (needs_access_token(request))
        return e2b_token_matches(access, E2B_ACCESS_TOKEN, owner, call->id);
    return e2b_token_matches(traffic, E2B_TRAFFIC_TOKEN, owner, call->id) ||
           (call->port == E2B_INTERPRETER_PORT ? e2b_token_matches(access, E2B_ACCESS_TOKEN, owner, call->id)
                                               : is_open_to_all(request));
}

/* Calls name the user as Basic credentials with no password, and /files in its query. */
static bool take_user(struct request *request) {
    struct e2b_call *call = request->e2b;
    const char *header = exchange_header(request->exchange, "Authorization");
    const char *encoded = header && call->protocol != E2B_PLAIN ? text_after(header, "Basic ") : NULL;
    scoped_buffer struct buffer decoded = {0};
    if (!encoded && !request_query_text(request, "username", &call->user))
        return false;
    if (encoded && (!base64_decode(&decoded, encoded, strlen(encoded)) || !utf8_is_valid(decoded.data, decoded.len))) {
        exchange_fail(request->exchange, 400, "BadRequest", "Authorization: must be USER: in UTF-8, as base64");
        return false;
    }
    if (decoded.len)
        call->user = memory_copy(decoded.data, strcspn(decoded.data, ":"));
    if (call->user && !*call->user)
        text_replace(&call->user, NULL);
    return true;
}

/* A page at a sandbox's port may call only its own origin. */
static bool is_from_other_origin(const struct request *request) {
    const char *origin = exchange_header(request->exchange, "Origin"),
               *host = exchange_header(request->exchange, "Host");
    const char *scheme = origin ? strstr(origin, "://") : NULL;
    return origin && !(scheme && host && strcasecmp(scheme + 3, host) == 0);
}

static bool is_under_localhost(const char *host) {
    static const char suffix[] = ".localhost";
    size_t len = strcspn(host, ":"), suffix_len = sizeof suffix - 1;
    return len > suffix_len && strncasecmp(host + len - suffix_len, suffix, suffix_len) == 0;
}

/* Without keys, the tokens follow from the id. So under a name that a stranger may control or reach, only what needs no
 * token is served. */
static bool is_at_allowed_host(const struct request *request) {
    const char *host = exchange_header(request->exchange, "Host");
    return request->gateway->keys->count || !host || authority_is_loopback(host) || is_under_localhost(host) ||
           (request->route == port_routes && e2b_id_is_public(request->e2b->id) &&
            browser_is_under_ports_origin(request));
}

bool e2b_authenticate(struct request *request) {
    struct exchange *exchange = request->exchange;
    const struct e2b_call *call = request->e2b;
    struct gateway *gateway = request->gateway;
    const struct identity *owner = *call->id ? e2b_id_owner(call->id, gateway->keys, &gateway->anyone) : NULL;
    bool is_envd = call->port == E2B_ENVD_PORT;
    const char *type = exchange_header(exchange, "Content-Type");
    if (call->port < 0) {
        exchange_fail(exchange, 400, "BadRequest", "E2b-Sandbox-Port: must be a number from 1 to 65535");
    } else if (!is_at_allowed_host(request)) {
        exchange_fail(exchange, 403, "Forbidden",
                      "without API keys, Host must be localhost, a name under it, or its address");
    } else if (is_from_other_origin(request)) {
        exchange_fail(exchange, 403, "Forbidden", "requests from that Origin are not allowed");
    } else if (e2b_is_signed(request)) { /* It has no identity until its route has checked the signature. */
        return take_user(request);
    } else if (!owner || !has_token(request, owner)) {
        exchange_fail(exchange, is_envd ? 401 : 403, "Unauthorized", "this needs the sandbox's %s",
                      needs_access_token(request) ? "X-Access-Token" : "E2B-Traffic-Access-Token");
    } else if (call->protocol == E2B_UNARY && !(type && text_after(type, JSON_TYPE))) {
        exchange_fail(exchange, 415, "BadRequest", "Content-Type: must be " JSON_TYPE " or " CONNECT_STREAM_TYPE);
    } else {
        request->identity = owner;
        return !is_envd || take_user(request);
    }
    return false;
}
