#include "worker/egress/relay.h"

#include <stdarg.h>
#include <stdio.h>

#include "worker/egress/client_hello.h"

#define REASON_SIZE 1024
#define SCHEME "http://"

typedef void send_fn(void *arg, const char *bytes, size_t len);

static void send_text(const struct relay *relay, send_fn *send, const char *text) {
    send(relay->arg, text, strlen(text));
}

static void send_buffer(const struct relay *relay, send_fn *send, struct buffer *out) {
    if (out->len)
        send(relay->arg, out->data, out->len);
    buffer_free(out);
}

static bool has_method(const struct relay *relay, const char *method) {
    return relay->request.method && strcmp(relay->request.method, method) == 0;
}

static void end_with(struct relay *relay, int status, const char *reason) {
    static const char access_denied[] = {21, 3, 3, 0, 2, 2, 49}; /* A fatal alert of TLS. */
    struct buffer out = {0};
    if (relay->stage == RELAY_HELLO)
        buffer_append(&out, access_denied, sizeof access_denied);
    else if (relay->stage != RELAY_OVER && !relay->answered)
        heads_write_refusal(&out, status, reason, !has_method(relay, "HEAD"));
    relay->stage = RELAY_OVER;
    send_buffer(relay, relay->hooks->to_client, &out);
}

void relay_fail(struct relay *relay, int status, const char *format, ...) {
    char reason[REASON_SIZE];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    end_with(relay, status, reason);
}

void relay_refuse(struct relay *relay, const struct host *host, const char *format, ...) {
    char reason[REASON_SIZE];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    relay->hooks->refused(relay->arg, host, reason);
    relay_fail(relay, 403, "%s:%d is refused: %s", host->name, host->port, reason);
}

/* Of `http://HOST/PATH`. False if the target is anything else. */
static bool read_url(struct relay *relay, struct host *host) {
    const char *target = relay->request.target;
    if (strncasecmp(target, SCHEME, strlen(SCHEME)) != 0)
        return false;
    const char *authority = target + strlen(SCHEME);
    relay->path = authority + strcspn(authority, "/?");
    if (!host_parse(host, authority, (size_t)(relay->path - authority)))
        return false;
    host->port = host->port ? host->port : 80;
    return true;
}

static void check_host(struct relay *relay) {
    const struct relay_rules *rules = relay->rules;
    const struct host *host = &relay->destination.host;
    const struct upstream *upstream = relay->destination.upstream = upstreams_find(rules->upstreams, host->name);
    if (!hosts_cover(rules->hosts, host))
        relay_refuse(relay, host, "it is not among this sandbox's hosts");
    else if (!hosts_cover(rules->allowed, host))
        relay_refuse(relay, host, "this worker's --allowed-hosts does not cover it");
    else if (upstream && !hosts_name(rules->hosts, host))
        relay_refuse(relay, host, "it is an upstream, which hosts must name without a wildcard");
    else if (upstream && host->port != upstream->host.port)
        relay_refuse(relay, host, "this upstream is at " SCHEME "%s/", host->name);
}

/* TRACE would send the secrets back. */
static void check_for_upstream(struct relay *relay) {
    const struct upstream *upstream = relay->destination.upstream;
    const char *method = relay->request.method;
    if (!upstream || relay->stage == RELAY_OVER)
        return;
    if (strcasecmp(method, "TRACE") == 0 || strcasecmp(method, "TRACK") == 0 || strcasecmp(method, "CONNECT") == 0)
        relay_refuse(relay, &upstream->host, "an upstream is not sent TRACE, TRACK or CONNECT");
    else if (*upstream->path && !heads_path_stays_below(relay->path))
        relay_refuse(relay, &upstream->host, "the path could lead out of the upstream's URL");
}

static void take_first_head(struct relay *relay) {
    struct host *host = &relay->destination.host;
    const char *target = relay->request.target;
    bool is_tunnel = has_method(relay, "CONNECT");
    if (is_tunnel ? !host_parse(host, target, strlen(target)) || !host->port : !read_url(relay, host)) {
        relay_fail(relay, 400,
                   "the proxy takes CONNECT HOST:PORT or an " SCHEME " URL, whose host is a name or an IP address in "
                   "its usual form");
        return;
    }
    relay->stage = RELAY_CONNECTING;
    check_host(relay);
    if (!is_tunnel)
        check_for_upstream(relay);
}

static void begin_http(struct relay *relay) {
    struct buffer head = {0};
    relay->stage = RELAY_HTTP;
    relay->response.answers_head = has_method(relay, "HEAD");
    heads_write_request(&head, &relay->request, relay->path, &relay->destination);
    send_buffer(relay, relay->hooks->to_server, &head);
    if (headers_has_token(&relay->request.headers, "Expect", "100-continue") && !relay->request.is_1_0)
        send_text(relay, relay->hooks->to_client, "HTTP/1.1 100 Continue\r\n\r\n");
}

/* Its Host header is replaced, as any request's is. */
static void take_tunnelled_head(struct relay *relay) {
    relay->path = relay->request.target;
    if (*relay->path != '/' || has_method(relay, "CONNECT"))
        relay_refuse(relay, &relay->destination.host, "a request in a tunnel must be for a path on that host");
    check_for_upstream(relay);
    if (relay->stage != RELAY_OVER)
        begin_http(relay);
}

/* Chunks are gathered in `out`, so that many small ones make one write. An empty piece is the last. */
static void pass_body(const struct relay *relay, send_fn *send, struct buffer *out, struct piece body, bool chunked) {
    if (chunked) {
        buffer_printf(out, "%zx\r\n", body.len);
        buffer_append(out, body.data, body.len);
        buffer_append(out, "\r\n", 2);
    } else if (body.len) {
        send(relay->arg, body.data, body.len);
    }
}

static void read_request(struct relay *relay, struct piece *input) {
    struct http1 *request = &relay->request;
    struct buffer out = {0};
    struct piece body;
    struct error err;
    enum http1_event event;
    request->is_request = true;
    while ((event = http1_read(request, input, &body, &err)) == HTTP1_BODY)
        pass_body(relay, relay->hooks->to_server, &out, body, request->chunked);
    if (event == HTTP1_END)
        pass_body(relay, relay->hooks->to_server, &out, (struct piece){"", 0}, request->chunked);
    send_buffer(relay, relay->hooks->to_server, &out);
    if (event == HTTP1_HEAD)
        (relay->stage == RELAY_REQUEST ? take_first_head : take_tunnelled_head)(relay);
    else if (event == HTTP1_INVALID)
        relay_fail(relay, 400, "the request is not valid: %s", err.message);
}

/* A server on port 80 or 443 often serves many host names. So on those ports the relay must see which name the client
 * asks for, in a TLS hello or an HTTP request. */
static void choose_protocol(struct relay *relay, char first) {
    int port = relay->destination.host.port;
    if (client_hello_may_begin(first) && !relay->destination.upstream)
        relay->stage = RELAY_HELLO;
    else
        relay->stage = port == 80 || port == 443 ? RELAY_TUNNELLED_REQUEST : RELAY_RAW;
    relay->answered = relay->stage == RELAY_RAW;
}

/* False if more of it must come. A client that dials an address sends no name. */
static bool check_hello(struct relay *relay, struct piece input) {
    const struct host *host = &relay->destination.host;
    struct host named;
    enum client_hello hello = client_hello_read(input.data, input.len, &named);
    named.port = host->port;
    if (hello == CLIENT_HELLO_WANTS_MORE)
        return false;
    if (hello == CLIENT_HELLO_INVALID)
        relay_refuse(relay, host, "the tunnel does not begin with a valid TLS hello");
    else if (!*named.name && !host->is_address)
        relay_refuse(relay, host, "the TLS hello has no server name");
    else if (*named.name && strcmp(named.name, host->name) != 0)
        relay_refuse(relay, &named, "it is the TLS server name in a tunnel to %s", host->name);
    else
        relay->stage = RELAY_RAW;
    relay->answered = true;
    return true;
}

/* Takes from the front of the input. False if the rest must wait. */
static bool take_from_client(struct relay *relay, struct piece *input) {
    switch (relay->stage) {
    case RELAY_CONNECTING:
        return false;
    case RELAY_TUNNEL:
        choose_protocol(relay, *input->data);
        return true;
    case RELAY_HELLO:
        return check_hello(relay, *input);
    case RELAY_REQUEST:
    case RELAY_TUNNELLED_REQUEST:
        read_request(relay, input);
        return true;
    case RELAY_HTTP:
        if (relay->request.part != HTTP1_DONE)
            read_request(relay, input);
        else if (heads_ask_for_websocket(&relay->request) && !relay->answered)
            return false;
        else /* A client that pipelines sends these requests again on a new connection. */
            input->len = 0;
        return true;
    case RELAY_RAW:
        relay->hooks->to_server(relay->arg, input->data, input->len);
        break;
    case RELAY_OVER:
        break;
    }
    input->len = 0;
    return true;
}

void relay_from_client(struct relay *relay, const char *bytes, size_t len) {
    struct buffer *held = &relay->held;
    bool was_holding = held->len;
    if (was_holding)
        buffer_append(held, bytes, len);
    struct piece input = was_holding ? (struct piece){held->data, held->len} : (struct piece){bytes, len};
    while (input.len && take_from_client(relay, &input))
        continue;
    if (!input.len)
        buffer_free(held);
    else if (was_holding)
        buffer_consume(held, held->len - input.len);
    else
        buffer_append(held, input.data, input.len);
}

void relay_connected(struct relay *relay) {
    if (has_method(relay, "CONNECT")) {
        http1_free(&relay->request);
        relay->stage = RELAY_TUNNEL;
        send_text(relay, relay->hooks->to_client, "HTTP/1.1 200 Connection established\r\n\r\n");
    } else {
        begin_http(relay);
    }
    relay_from_client(relay, "", 0);
}

static bool answers_in_chunks(const struct relay *relay) {
    return relay->response.chunked && !relay->request.is_1_0;
}

static void take_response_head(struct relay *relay) {
    struct buffer head = {0};
    bool upgrades = relay->response.status == 101;
    if (upgrades && (!heads_ask_for_websocket(&relay->request) || relay->request.part != HTTP1_DONE ||
                     !headers_has_token(&relay->response.headers, "Upgrade", "websocket"))) {
        relay_fail(relay, 502, "the server switched to a protocol that was not asked for");
        return;
    }
    heads_write_response(&head, &relay->response, answers_in_chunks(relay) && !upgrades, &relay->destination);
    send_buffer(relay, relay->hooks->to_client, &head);
    relay->answered = true;
    relay->stage = upgrades ? RELAY_RAW : relay->response.part == HTTP1_DONE ? RELAY_OVER : RELAY_HTTP;
    relay_from_client(relay, "", 0);
}

static void read_response(struct relay *relay, struct piece *input) {
    struct buffer out = {0};
    struct piece body;
    struct error err;
    enum http1_event event;
    while ((event = http1_read(&relay->response, input, &body, &err)) == HTTP1_BODY)
        pass_body(relay, relay->hooks->to_client, &out, body, answers_in_chunks(relay));
    if (event == HTTP1_END) {
        pass_body(relay, relay->hooks->to_client, &out, (struct piece){"", 0}, answers_in_chunks(relay));
        relay->stage = RELAY_OVER;
    }
    send_buffer(relay, relay->hooks->to_client, &out);
    if (event == HTTP1_HEAD)
        take_response_head(relay);
    else if (event == HTTP1_INVALID)
        relay_fail(relay, 502, "the server's response is not valid: %s", err.message);
}

/* In a tunnel the server may speak first. */
void relay_from_server(struct relay *relay, const char *bytes, size_t len) {
    struct piece input = {bytes, len};
    while (input.len && relay->stage == RELAY_HTTP)
        read_response(relay, &input);
    if (input.len && relay->stage != RELAY_OVER)
        relay->hooks->to_client(relay->arg, input.data, input.len);
}

void relay_server_ended(struct relay *relay) {
    if (relay->stage == RELAY_HTTP)
        relay_fail(relay, 502, "the server closed the connection without a response");
    relay->stage = RELAY_OVER;
}

bool relay_needs_client(const struct relay *relay) {
    if (relay->stage == RELAY_HTTP)
        return relay->request.part != HTTP1_DONE;
    return relay->stage != RELAY_CONNECTING && relay->stage != RELAY_RAW && relay->stage != RELAY_OVER;
}

void relay_free(struct relay *relay) {
    buffer_free(&relay->held);
    http1_free(&relay->request);
    http1_free(&relay->response);
}
