/* The route of a forwarded port. It writes one request to a connection of its own, and relays the response or the
 * WebSocket that follows. Each direction waits for its reader, so a body of any size takes a window of memory. */
#include <string.h>

#include "common/net/http/http1.h"
#include "worker/gateway/ports/connection.h"
#include "worker/gateway/ports/headers.h"
#include "worker/gateway/request.h"

struct proxy {
    struct request *request;
    struct port_request outgoing;
    char *target, *prefix;
    struct port_connection *connection; /* NULL once the response has ended. */
    struct http1 response;
    bool relaying;
    bool client_is_behind; /* It has not taken all that was written. */
};

static struct proxy *proxy_of(const struct exchange *exchange) {
    return ((struct request *)exchange_data(exchange))->proxy;
}

/* error is NULL if the response is whole. */
static void finish(struct proxy *proxy, const struct dispatch_error *error) {
    struct exchange *exchange = proxy->request->exchange;
    if (proxy->relaying)
        exchange_end(exchange, !error);
    else if (error)
        exchange_fail(exchange, error->status, error->name, "%s", error->message);
    port_connection_close(proxy->connection);
    proxy->connection = NULL;
    exchange_read_more(exchange);
}

static void finish_invalid(struct proxy *proxy, const char *reason) {
    scoped_text char *message = text_format("the answer from port %d is not valid: %s", proxy->outgoing.port, reason);
    finish(proxy, &(struct dispatch_error){502, "BadResponse", message});
}

static void on_client_bytes(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct proxy *proxy = proxy_of(exchange);
    scoped_buffer struct buffer chunk = {0};
    if (proxy->outgoing.body_size < 0) {
        if (len)
            buffer_printf(&chunk, "%zx\r\n", len);
        buffer_append(&chunk, bytes, len);
        buffer_printf(&chunk, "%s%s", len ? "\r\n" : "", last ? "0\r\n\r\n" : "");
        bytes = chunk.data;
        len = chunk.len;
    }
    if (!proxy->connection || port_connection_write(proxy->connection, bytes, len))
        exchange_read_more(exchange);
    if (proxy->connection && last && proxy->response.status == 101)
        port_connection_end(proxy->connection);
}

static void on_server_drained(void *arg) {
    exchange_read_more(((struct proxy *)arg)->request->exchange);
}

static void on_client_drained(struct exchange *exchange) {
    struct proxy *proxy = proxy_of(exchange);
    proxy->client_is_behind = false;
    if (proxy->connection)
        port_connection_resume(proxy->connection);
}

static void relay_head(struct proxy *proxy) {
    struct exchange *exchange = proxy->request->exchange;
    const struct http1 *response = &proxy->response;
    if (response->status == 101 &&
        !(proxy->outgoing.is_websocket && headers_has_token(&response->headers, "Upgrade", "websocket"))) {
        finish_invalid(proxy, "it switches to a protocol that was not asked for");
        return;
    }
    scoped_buffer struct buffer headers = {0};
    headers_filter_response(&headers, &proxy->outgoing, &response->headers);
    FOR_HEADERS(&headers, name, value)
    exchange_add_header(exchange, name, value);
    proxy->relaying = true;
    if (response->status == 101)
        exchange_upgrade(exchange, "websocket", on_client_bytes, on_client_drained);
    else
        exchange_relay(exchange, response->status, response->size, on_client_drained);
}

static void on_server_bytes(void *arg, const char *bytes, size_t len) {
    struct proxy *proxy = arg;
    struct piece input = {bytes, len}, body;
    struct error err;
    while (proxy->connection) {
        switch (http1_read(&proxy->response, &input, &body, &err)) {
        case HTTP1_WANTS_MORE:
            if (!proxy->client_is_behind)
                port_connection_resume(proxy->connection);
            return;
        case HTTP1_HEAD:
            relay_head(proxy);
            break;
        case HTTP1_BODY:
            proxy->client_is_behind = true;
            exchange_write(proxy->request->exchange, body.data, body.len);
            break;
        case HTTP1_END:
            finish(proxy, NULL);
            break;
        case HTTP1_INVALID:
            finish_invalid(proxy, err.message);
            break;
        }
    }
}

static void on_server_ended(void *arg, const struct dispatch_error *error) {
    struct proxy *proxy = arg;
    if (error || proxy->response.part == HTTP1_BODY_UNTIL_CLOSE)
        finish(proxy, error);
    else
        finish_invalid(proxy, "the server closed the connection before the end of its response");
}

/* libmicrohttpd lets through bytes that a request line must not have. */
static char *printable(const char *text, size_t len, const char *more) {
    scoped_text char *whole = text_format("%.*s%s", (int)len, text, more);
    struct buffer out = {0};
    for (const unsigned char *at = (const unsigned char *)whole; *at; at++)
        if (*at > ' ' && *at < 0x7f)
            buffer_append(&out, at, 1);
        else
            buffer_printf(&out, "%%%02X", *at);
    return out.data;
}

/* Takes the port from /v1/sessions/NAME/ports/PORT, and returns what follows. NULL if there is no valid one. */
static const char *take_port(struct request *request, const char *path) {
    const char *digits = strchr(path + strlen("/v1/sessions/"), '/') + strlen("/ports/");
    char *end;
    long port = strtol(digits, &end, 10);
    request->port = (int)port;
    return *digits >= '1' && *digits <= '9' && port <= UINT16_MAX && (!*end || *end == '/') ? end : NULL;
}

void route_port(struct request *request) {
    static const struct port_connection_hooks hooks = {on_server_drained, on_server_bytes, on_server_ended};
    struct exchange *exchange = request->exchange;
    const char *method = exchange_method(exchange), *path = exchange_path(exchange);
    bool at_own_origin = request->port;
    const char *rest = at_own_origin ? path : take_port(request, path);
    if (!rest) {
        exchange_fail(exchange, 400, "BadRequest", "the port must be a number from 1 to 65535");
        return;
    }
    if (*path != '/' || !http_is_token(method) || strcmp(method, "CONNECT") == 0) {
        exchange_fail(exchange, 400, "BadRequest", "a port takes a path, with any method but CONNECT");
        return;
    }
    if (!browser_check_site(request) || !request_needs_redis(request) ||
        !request_take_one(request, LIMIT_PORT_CONNECTIONS, &request->transfer))
        return;

    scoped_buffer struct buffer headers = {0}, head = {0};
    exchange_list_headers(exchange, &headers);
    struct proxy *proxy = request->proxy = memory_zeroed(sizeof *proxy);
    proxy->request = request;
    proxy->target = printable(*rest ? rest : "/", *rest ? strlen(rest) : 1, exchange_whole_query(exchange));
    proxy->prefix = at_own_origin ? NULL : printable(path, (size_t)(rest - path), "");
    proxy->response.answers_head = strcmp(method, "HEAD") == 0;
    proxy->outgoing =
        (struct port_request){.method = method,
                              .target = proxy->target,
                              .port = request->port,
                              .prefix = proxy->prefix,
                              .body_size = exchange_body_size(exchange),
                              .is_websocket = strcmp(method, "GET") == 0 && !exchange_body_size(exchange) &&
                                              headers_has_token(&headers, "Connection", "upgrade") &&
                                              headers_has_token(&headers, "Upgrade", "websocket")};
    headers_write_request(&head, &proxy->outgoing, &headers, request->gateway->keys);
    proxy->connection = port_connection_open(request->gateway->dispatcher, request->identity, request->name,
                                             request->port, &hooks, proxy);
    port_connection_write(proxy->connection, head.data, head.len);
    exchange_read(exchange, INT64_MAX, 1, on_client_bytes);
}

void proxy_close(struct proxy *proxy) {
    if (!proxy)
        return;
    port_connection_close(proxy->connection);
    http1_free(&proxy->response);
    free(proxy->target);
    free(proxy->prefix);
    free(proxy);
}
