/* Responses that are written straight to the socket, or to its TLS session. libmicrohttpd sends nothing until it has
 * read the whole request, so a server that answers while it reads could not be relayed through it. An upgraded
 * connection is also read here, while libmicrohttpd keeps it suspended. Either kind closes the connection. */
#include <errno.h>
#include <gnutls/gnutls.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "common/base/memory.h"
#include "common/net/httpd/internal.h"

#define READ_BYTES (64 * KIB)
#define NOT_READY (-1)
#define BROKEN (-2)

struct direct {
    uv_poll_t poll;
    struct exchange *exchange;
    gnutls_session_t tls; /* libmicrohttpd's, or NULL. */
    int events;
    bool chunked;    /* The last chunk is still to be queued. */
    bool tls_behind; /* GnuTLS holds a record that the socket has not taken. */
    bool read_all, sent_all;
};

static ssize_t outcome(const struct direct *direct, ssize_t count) {
    if (count >= 0)
        return count;
    bool transient = direct->tls ? !gnutls_error_is_fatal((int)count) : errno == EAGAIN || errno == EINTR;
    return transient ? NOT_READY : BROKEN;
}

static ssize_t send_some(struct direct *direct, const char *bytes, size_t len) {
    if (!direct->tls)
        return outcome(direct, send(direct->exchange->peer->fd, bytes, len, MSG_NOSIGNAL));
    ssize_t count = gnutls_record_send(direct->tls, direct->tls_behind ? NULL : bytes, direct->tls_behind ? 0 : len);
    direct->tls_behind = count < 0;
    return outcome(direct, count);
}

/* Closing a socket that has unread bytes would reset it, and could destroy the response. So it is read for a while. */
static void linger(struct exchange *exchange) {
    struct direct *direct = exchange->direct;
    struct peer *peer = exchange->peer;
    if (direct->tls)
        gnutls_bye(direct->tls, GNUTLS_SHUT_WR);
    shutdown(peer->fd, SHUT_WR);
    direct->sent_all = peer->refused = true;
    peer->deadline_ms = httpd_now_ms(peer->httpd) + HTTPD_LINGER_MS;
    exchange->on_body = NULL;
    exchange->paused = false;
    if (!exchange->upgraded || direct->read_all)
        peer_resume(peer);
}

static void write_out(struct exchange *exchange) {
    struct buffer *out = &exchange->out;
    while (exchange->taken < out->len) {
        ssize_t count = send_some(exchange->direct, out->data + exchange->taken, out->len - exchange->taken);
        if (count == BROKEN)
            peer_cut(exchange->peer);
        if (count < 0)
            return;
        exchange->taken += (size_t)count;
        exchange->written_at_ms = httpd_now_ms(exchange->peer->httpd);
    }
    buffer_free(out);
    exchange->taken = 0;
    exchange_count_bytes(exchange);
    if (exchange->finished)
        linger(exchange);
    else if (exchange->drained)
        exchange->drained(exchange);
}

/* GnuTLS reads one record at a time, and each fits. So it never keeps bytes that the socket no longer shows. */
static void read_in(struct exchange *exchange) {
    struct direct *direct = exchange->direct;
    char bytes[READ_BYTES];
    ssize_t count = outcome(direct, direct->tls ? gnutls_record_recv(direct->tls, bytes, sizeof bytes)
                                                : recv(exchange->peer->fd, bytes, sizeof bytes, 0));
    if (count == NOT_READY)
        return;
    direct->read_all = count <= 0;
    exchange->paused = count > 0 && exchange->on_body;
    if (count == BROKEN)
        peer_cut(exchange->peer);
    else if (exchange->on_body)
        exchange->on_body(exchange, bytes, (size_t)count, !count);
    else if (!count)
        peer_resume(exchange->peer);
}

static int wanted_events(const struct exchange *exchange) {
    const struct direct *direct = exchange->direct;
    bool reads = exchange->upgraded && exchange->arrived && !exchange->paused && !direct->read_all;
    bool writes = exchange->out.len || (exchange->finished && !direct->sent_all);
    return exchange->peer->cut ? 0 : (reads ? UV_READABLE : 0) | (writes ? UV_WRITABLE : 0);
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct direct *direct = poll->data;
    struct exchange *exchange = direct->exchange;
    if (status < 0)
        peer_cut(exchange->peer);
    if (events & wanted_events(exchange) & UV_READABLE)
        read_in(exchange);
    if (events & wanted_events(exchange) & UV_WRITABLE)
        write_out(exchange);
    direct_update(exchange);
}

void direct_update(struct exchange *exchange) {
    struct direct *direct = exchange->direct;
    if (exchange->broken && !exchange->peer->cut)
        peer_cut(exchange->peer);
    if (exchange->finished && direct->chunked) {
        buffer_printf(&exchange->out, "0\r\n\r\n");
        direct->chunked = false;
    }
    exchange_count_bytes(exchange);
    int events = wanted_events(exchange);
    if (events != direct->events)
        uv_poll_start(&direct->poll, direct->events = events, on_poll);
}

void direct_write(struct exchange *exchange, const void *bytes, size_t len) {
    bool chunked = exchange->direct->chunked && len;
    if (!exchange->out.len)
        exchange->written_at_ms = httpd_now_ms(exchange->peer->httpd);
    if (chunked)
        buffer_printf(&exchange->out, "%zx\r\n", len);
    buffer_append(&exchange->out, bytes, len);
    buffer_append(&exchange->out, "\r\n", chunked ? 2 : 0);
    direct_update(exchange);
}

void direct_begin(struct exchange *exchange) {
    struct peer *peer = exchange->peer;
    struct direct *direct = memory_zeroed(sizeof *direct);
    if (uv_poll_init_socket(peer->httpd->tick.loop, &direct->poll, peer->fd) < 0) {
        free(direct);
        peer_cut(peer);
        return;
    }
    exchange->direct = direct->poll.data = direct;
    direct->exchange = exchange;
    if (peer->httpd->cert)
        direct->tls = MHD_get_connection_info(peer->connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
    bool has_body = exchange_may_have_body(exchange);
    direct->chunked = has_body && exchange->size == HTTPD_UNKNOWN_SIZE && !peer->is_http_1_0;
    httpd_write_head(&exchange->out, exchange->status, &exchange->headers);
    if (has_body && exchange->size != HTTPD_UNKNOWN_SIZE)
        buffer_printf(&exchange->out, "Content-Length: %lld\r\n", (long long)exchange->size);
    buffer_printf(&exchange->out, "%sConnection: %s\r\n\r\n", direct->chunked ? "Transfer-Encoding: chunked\r\n" : "",
                  exchange->upgraded ? "Upgrade" : "close");

    /* An upgraded connection may be idle for ever, so only probes tell that its client has vanished. */
    setsockopt(peer->fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(peer->fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){HTTPD_IDLE_S}, sizeof(int));
    setsockopt(peer->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    direct_update(exchange);
}

void direct_tick(struct exchange *exchange) {
    if (exchange->out.len && httpd_now_ms(exchange->peer->httpd) - exchange->written_at_ms > HTTPD_IDLE_S * 1000L)
        peer_cut(exchange->peer);
}

static void on_closed(uv_handle_t *poll) {
    free(poll->data);
}

void direct_close(struct exchange *exchange) {
    uv_close((uv_handle_t *)&exchange->direct->poll, on_closed);
}
