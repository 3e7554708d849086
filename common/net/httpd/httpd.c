/* Runs libmicrohttpd's daemon and tracks its connections. exchange.c handles each request. */
#include <fcntl.h>
#include <gnutls/gnutls.h>
#include <string.h>
#include <sys/epoll.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "common/net/httpd/internal.h"

#define TICK_MS 250
#define PEM_MAX_BYTES (256 * KIB)
#define SPARE_CONNECTIONS 16 /* Accepted past the limit while idle ones are closing. */
#define TLS_PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"

int64_t httpd_now_ms(const struct httpd *httpd) {
    return (int64_t)uv_now(httpd->tick.loop);
}

static bool goes_before(const struct exchange *a, const struct exchange *b) {
    return a->share->used != b->share->used ? a->share->used > b->share->used : a->written_at_ms < b->written_at_ms;
}

/* Disconnects clients with unread responses while their user is over its share, heaviest user first. Refusing new
 * requests is not enough, because those already accepted still get responses. */
static void shed_unread(struct httpd *httpd) {
    const struct shared_limit *room = httpd->options.share->limit;
    while (room->used > room->capacity / 2) { /* Below that, nobody can be over their share. */
        struct exchange *first = NULL;
        for (struct peer *peer = httpd->peers; peer; peer = peer->next) {
            struct exchange *exchange = peer->exchange;
            if (exchange && !peer->cut && exchange->out.len && (!first || goes_before(exchange, first)))
                first = exchange;
        }
        if (!first || first->share->used <= share_most(first->share))
            return;
        peer_cut(first->peer);
    }
}

static void on_runner(uv_idle_t *runner) {
    struct httpd *httpd = runner->data;
    MHD_UNSIGNED_LONG_LONG wait_ms;
    uv_idle_stop(runner);
    MHD_run(httpd->daemon);
    shed_unread(httpd);
    if (MHD_get_timeout(httpd->daemon, &wait_ms) == MHD_YES && !wait_ms)
        uv_idle_start(runner, on_runner);
}

static void on_daemon_ready(uv_poll_t *poll, int status, int events) {
    on_runner(&((struct httpd *)poll->data)->runner);
}

void peer_suspend(struct peer *peer) {
    if (!peer->suspended)
        MHD_suspend_connection(peer->connection);
    peer->suspended = true;
}

void peer_resume(struct peer *peer) {
    if (!peer->suspended)
        return;
    peer->suspended = false;
    MHD_resume_connection(peer->connection);
    uv_idle_start(&peer->httpd->runner, on_runner);
}

/* libmicrohttpd sees the socket's end, and cleans up. */
void peer_cut(struct peer *peer) {
    peer->cut = true;
    peer->deadline_ms = 0;
    if (peer->exchange)
        exchange_count_bytes(peer->exchange);
    shutdown(peer->fd, SHUT_RDWR);
    peer_resume(peer);
}

void httpd_write_head(struct buffer *out, int status, const struct buffer *headers) {
    buffer_printf(out, "HTTP/1.1 %d %s\r\n", status, MHD_get_reason_phrase_for((unsigned)status));
    for (size_t at = 0, i = 0; at < headers->len; at += strlen(headers->data + at) + 1, i++)
        buffer_printf(out, "%s%s", headers->data + at, i % 2 ? "\r\n" : ": ");
}

void peer_refuse(struct peer *peer, int status, const struct buffer *headers, const struct buffer *body) {
    scoped_buffer struct buffer text = {0};
    httpd_write_head(&text, status, headers);
    buffer_printf(&text, "Connection: close\r\nContent-Length: %zu\r\n\r\n", body->len);
    buffer_append(&text, body->data, body->len);
    if (!peer->httpd->cert)
        (void)send(peer->fd, text.data, text.len, MSG_NOSIGNAL | MSG_DONTWAIT);
    else if (peer->spoke)
        gnutls_record_send(MHD_get_connection_info(peer->connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session,
                           text.data, text.len);
    shutdown(peer->fd, SHUT_WR);
    peer->refused = true;
    peer->deadline_ms = httpd_now_ms(peer->httpd) + HTTPD_LINGER_MS;
    peer_resume(peer);
}

static void on_hangups(uv_poll_t *poll, int status, int events) {
    struct httpd *httpd = poll->data;
    struct epoll_event ready[64];
    for (int i = epoll_wait(httpd->hangups, ready, COUNT_OF(ready), 0); i-- > 0;) {
        struct peer *peer = ready[i].data.ptr;
        peer->hung_up_ticks = 1;
    }
}

/* Whether to treat the client as gone. A client may shut down its sending side and still read, so its request gets a
 * short grace period, and a response that is being sent continues. */
static bool has_left(struct peer *peer) {
    bool sending = peer->exchange && peer->exchange->status && peer->exchange->arrived && !peer->suspended;
    unsigned grace_ticks = peer->exchange && peer->exchange->upgraded ? HTTPD_LINGER_MS / TICK_MS : 1;
    return peer->hung_up_ticks && !sending && peer->hung_up_ticks++ > grace_ticks;
}

static void on_tick(uv_timer_t *tick) {
    struct httpd *httpd = tick->data;
    on_runner(&httpd->runner); /* First, so that time in which the loop stood still is not held against a client. */
    struct peer *peer;
    DL_FOREACH (httpd->peers, peer) {
        bool late = peer->deadline_ms && peer->deadline_ms <= httpd_now_ms(httpd);
        if (peer->cut)
            continue;
        if (has_left(peer) || (late && (peer->refused || (peer->exchange && peer->exchange->direct))))
            peer_cut(peer);
        else if (late)
            peer_time_out(peer);
        else if (peer->exchange)
            exchange_tick(peer->exchange);
    }
}

static struct peer *peer_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

/* Whether the connection may be closed to make room: it is idle, or its request was refused. A refused request counts
 * against nobody's share, so it must not keep out a new connection. */
static bool is_dispensable(const struct peer *peer) {
    return !peer->exchange || peer->refused || peer->exchange->status == MHD_HTTP_TOO_MANY_REQUESTS ||
           (peer->exchange->status >= MHD_HTTP_BAD_REQUEST && !peer->exchange->arrived);
}

static void make_room(struct httpd *httpd) {
    struct peer *peer = httpd->peers;
    while (peer && (peer->cut || !is_dispensable(peer)))
        peer = peer->next;
    if (peer)
        peer_cut(peer);
}

static void on_connection(void *arg, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode code) {
    struct httpd *httpd = arg;
    struct peer *peer = *context;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (peer->exchange)
            exchange_finish(peer->exchange, false);
        epoll_ctl(httpd->hangups, EPOLL_CTL_DEL, peer->fd, NULL);
        DL_DELETE(httpd->peers, peer);
        httpd->peer_count--;
        free(peer->query);
        free(peer);
        /* At its connection limit, libmicrohttpd accepts again only after another run. */
        uv_idle_start(&httpd->runner, on_runner);
        return;
    }
    if (httpd->peer_count++ >= httpd->options.max_connections)
        make_room(httpd);
    *context = peer = memory_zeroed(sizeof *peer);
    *peer = (struct peer){.httpd = httpd,
                          .connection = connection,
                          .fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
                          .deadline_ms = httpd_now_ms(httpd) + httpd->options.request_timeout_ms};
    DL_APPEND(httpd->peers, peer);
    epoll_ctl(httpd->hangups, EPOLL_CTL_ADD, peer->fd,
              &(struct epoll_event){.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = peer});
}

static void *on_request_line(void *arg, const char *target, struct MHD_Connection *connection) {
    struct httpd *httpd = arg;
    struct peer *peer = peer_of(connection);
    peer->spoke = true;
    text_replace(&peer->query, strchr(target, '?')); /* libmicrohttpd is about to cut it up. */
    if (!peer->refused)
        peer->deadline_ms = httpd_now_ms(httpd) + httpd->options.request_timeout_ms;
    DL_DELETE(httpd->peers, peer);
    DL_APPEND(httpd->peers, peer);
    return NULL;
}

static enum MHD_Result on_request(void *arg, struct MHD_Connection *connection, const char *path, const char *method,
                                  const char *version, const char *bytes, size_t *len, void **context) {
    struct peer *peer = peer_of(connection);
    peer->is_http_1_0 = strcmp(version, MHD_HTTP_VERSION_1_0) == 0;
    if (!peer->refused && !peer->cut)
        return exchange_advance(peer, path, method, bytes, len);
    bool more = *len && !peer->cut;
    *len = 0;
    return more ? MHD_YES : MHD_NO;
}

static void on_completed(void *arg, struct MHD_Connection *connection, void **context,
                         enum MHD_RequestTerminationCode code) {
    struct peer *peer = peer_of(connection);
    if (peer->exchange)
        exchange_finish(peer->exchange, peer->refused || code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
}

/* Decoding the whole path would make %2F a separator, and %00 its end. */
static size_t keep_escapes(void *arg, struct MHD_Connection *connection, char *text) {
    return strlen(text);
}

static int read_pem(char **text, const char *path, struct error *err) {
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    *text = memory_zeroed(PEM_MAX_BYTES);
    if (fd < 0 || read(fd, *text, PEM_MAX_BYTES - 1) < 0)
        return error_errno(err, "read %s", path);
    return 0;
}

static int start_daemon(struct httpd *httpd, struct error *err) {
    const struct httpd_options *options = &httpd->options;
    if (options->cert_file &&
        (read_pem(&httpd->cert, options->cert_file, err) < 0 || read_pem(&httpd->key, options->key_file, err) < 0))
        return -1;
    int fd = httpd_listen(options, httpd->address, err);
    if (fd < 0)
        return -1;
    struct MHD_OptionItem tls[] = {{httpd->cert ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, httpd->cert},
                                   {MHD_OPTION_HTTPS_MEM_KEY, 0, httpd->key},
                                   {MHD_OPTION_HTTPS_PRIORITIES, 0, TLS_PRIORITIES},
                                   {MHD_OPTION_END, 0, NULL}};
    // clang-format off
    httpd->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | (httpd->cert ? MHD_USE_TLS : 0), 0, NULL, NULL, on_request, httpd,
        MHD_OPTION_LISTEN_SOCKET, fd,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)options->max_connections + SPARE_CONNECTIONS,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)2 * HTTPD_HEAD_MAX_BYTES,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)HTTPD_IDLE_S,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, httpd,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, httpd,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, httpd,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, httpd,
        MHD_OPTION_ARRAY, tls,
        MHD_OPTION_END);
    // clang-format on
    if (!httpd->daemon && httpd->cert)
        return error_set(err, ERROR_SYSTEM, "%s and %s are not a certificate and its unencrypted key, in PEM",
                         options->cert_file, options->key_file);
    return httpd->daemon ? 0 : error_errno(err, "start the HTTP server");
}

static void httpd_free(struct httpd *httpd) {
    close_fd(&httpd->hangups);
    free(httpd->cert);
    free(httpd->key);
    free(httpd);
}

struct httpd *httpd_open(uv_loop_t *loop, const struct httpd_options *options, struct error *err) {
    struct httpd *httpd = memory_zeroed(sizeof *httpd);
    *httpd = (struct httpd){.options = *options, .hangups = epoll_create1(EPOLL_CLOEXEC), .listening = true};
    httpd->options.max_connections = options->max_connections ? options->max_connections : 64;
    httpd->own_room.capacity = HTTPD_ROOM_BYTES;
    httpd->own_share.limit = &httpd->own_room;
    httpd->options.share = options->share ? options->share : &httpd->own_share;
    httpd->options.request_timeout_ms = options->request_timeout_ms ? options->request_timeout_ms : 10000;
    if ((httpd->hangups < 0 ? error_errno(err, "epoll_create1") : start_daemon(httpd, err)) < 0) {
        httpd_free(httpd);
        return NULL;
    }
    uv_poll_init(loop, &httpd->daemon_poll, MHD_get_daemon_info(httpd->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd);
    uv_poll_init(loop, &httpd->hangup_poll, httpd->hangups);
    uv_idle_init(loop, &httpd->runner);
    uv_timer_init(loop, &httpd->tick);
    httpd->daemon_poll.data = httpd->hangup_poll.data = httpd->runner.data = httpd->tick.data = httpd;
    uv_poll_start(&httpd->daemon_poll, UV_READABLE, on_daemon_ready);
    uv_poll_start(&httpd->hangup_poll, UV_READABLE, on_hangups);
    uv_timer_start(&httpd->tick, on_tick, 0, TICK_MS);
    return httpd;
}

const char *httpd_address(const struct httpd *httpd) {
    return httpd->address;
}

size_t httpd_connections(const struct httpd *httpd) {
    return httpd->peer_count;
}

void httpd_stop_listening(struct httpd *httpd) {
    int fd = httpd->listening ? MHD_quiesce_daemon(httpd->daemon) : -1;
    close_fd(&fd);
    httpd->listening = false;
}

static void on_handle_closed(uv_handle_t *handle) {
    struct httpd *httpd = handle->data;
    if (!--httpd->open_handles)
        httpd_free(httpd);
}

void httpd_close(struct httpd *httpd) {
    for (int i = 0; i < 3; i++) /* Enough for answers that were just given to leave. */
        MHD_run(httpd->daemon);
    struct peer *peer;
    DL_FOREACH (httpd->peers, peer)
        peer_cut(peer);
    uv_close((uv_handle_t *)&httpd->daemon_poll, on_handle_closed);
    uv_close((uv_handle_t *)&httpd->hangup_poll, on_handle_closed);
    uv_close((uv_handle_t *)&httpd->tick, on_handle_closed);
    MHD_stop_daemon(httpd->daemon);
    uv_close((uv_handle_t *)&httpd->runner, on_handle_closed);
    httpd->open_handles = 4;
}
