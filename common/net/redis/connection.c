#include "common/net/redis/connection.h"

#include <errno.h>
#include <openssl/err.h>
#include <string.h>
#include <utlist.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"

#define CHECK_INTERVAL_MS 1000
#define MAX_SILENT_CHECKS 4 /* A count and not a time, so that a frozen worker does not blame Redis. */
#define MAX_WORDS 128

struct request {
    redis_fn *done;
    void *arg;
    struct request *prev, *next;
};

struct redis_connection {
    struct redis_address address;
    const char *path;
    const struct redis_connection_hooks *hooks;
    void *arg;
    SSL_CTX *tls_context;
    unsigned attempt, silent_checks;
    unsigned holds; /* Handles and requests that libuv has yet to give back. */
    bool closed, connected;
    int watched;
    uv_getaddrinfo_t lookup;
    uv_timer_t timer;
    uv_prepare_t flusher;
    uv_poll_t poll;
    redisContext *context;
    SSL *tls;
    struct buffer out;
    struct request *pending;
    redisReply *reply; /* The one being dispatched, unless it has been taken. */
};

static const char *tls_fault(const SSL *tls) {
    long verdict = tls ? SSL_get_verify_result(tls) : X509_V_OK;
    const char *why =
        verdict != X509_V_OK ? X509_verify_cert_error_string(verdict) : ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    return why ? why : "the file or the connection ended";
}

SSL_CTX *redis_tls_context(const struct redis_url *url, struct error *err) {
    SSL_CTX *context = must(SSL_CTX_new(TLS_client_method()));
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    const char *key_file = url->key_file ? url->key_file : url->cert_file, *failed = NULL;
    if (!(url->ca_file ? SSL_CTX_load_verify_file(context, url->ca_file) : SSL_CTX_set_default_verify_paths(context)))
        failed = "ssl_ca_certs";
    else if (url->cert_file && !SSL_CTX_use_certificate_chain_file(context, url->cert_file))
        failed = "ssl_certfile";
    else if (key_file && !SSL_CTX_use_PrivateKey_file(context, key_file, SSL_FILETYPE_PEM))
        failed = "ssl_keyfile";
    if (!failed)
        return context;
    error_set(err, ERROR_INVALID, "cannot load %s: %s", failed, tls_fault(NULL));
    SSL_CTX_free(context);
    return NULL;
}

static void release(struct redis_connection *connection) {
    if (--connection->holds)
        return;
    SSL_free(connection->tls);
    if (connection->context)
        redisFree(connection->context);
    buffer_free(&connection->out);
    free(connection);
}

static void on_handle_closed(uv_handle_t *handle) {
    release(handle->data);
}

void redis_connection_close(struct redis_connection *connection, const struct error *why) {
    if (connection->closed)
        return;
    connection->closed = true;
    uv_close((uv_handle_t *)&connection->timer, on_handle_closed);
    uv_close((uv_handle_t *)&connection->flusher, on_handle_closed);
    if (connection->poll.data)
        uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    connection->hooks->closed(connection->arg, why);
    struct error unknown = *why;
    unknown.kind = ERROR_TRANSIENT;
    struct request *request, *next;
    DL_FOREACH_SAFE (connection->pending, request, next) {
        if (request->done)
            request->done(request->arg, NULL, &unknown);
        free(request);
    }
    connection->pending = NULL;
}

static void fail(struct redis_connection *connection, const char *why) {
    struct error err;
    const char *path = connection->path;
    error_set(&err, ERROR_TRANSIENT, "%s%s%s%s: %s", path ? path : connection->address.host, path ? "" : ":",
              connection->address.port, connection->tls_context ? " (TLS)" : "", why);
    redis_connection_close(connection, &err);
}

/* Interprets the result of a read or a write. Returns the bytes moved, or 0 if the call would block or has failed. A
 * failure closes the connection. */
static size_t moved(struct redis_connection *connection, ssize_t count, bool *wants_write) {
    if (count > 0)
        return (size_t)count;
    if (connection->tls) {
        int status = SSL_get_error(connection->tls, (int)count);
        *wants_write = status == SSL_ERROR_WANT_WRITE;
        if (!*wants_write && status != SSL_ERROR_WANT_READ)
            fail(connection, tls_fault(connection->tls));
    } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
        fail(connection, count ? strerror(errno) : "the server closed the connection");
    }
    return 0;
}

static void on_poll(uv_poll_t *poll, int status, int events);

static void flush(struct redis_connection *connection) {
    struct buffer *out = &connection->out;
    size_t sent = 0;
    bool wants_write = true;
    for (size_t count = 1; count && sent < out->len; sent += count) {
        size_t len = out->len - sent < MIB ? out->len - sent : MIB;
        count = moved(connection,
                      connection->tls ? SSL_write(connection->tls, out->data + sent, (int)len)
                                      : send(connection->context->fd, out->data + sent, len, MSG_NOSIGNAL),
                      &wants_write);
    }
    buffer_consume(out, sent);
    if (!out->len && out->capacity > MIB)
        buffer_free(out);
    int events = UV_READABLE | (out->len && wants_write ? UV_WRITABLE : 0);
    if (!connection->closed && events != connection->watched)
        uv_poll_start(&connection->poll, connection->watched = events, on_poll);
}

static void dispatch(struct redis_connection *connection, const redisReply *reply) {
    struct request *request = connection->pending;
    if (connection->hooks->message && reply->type == REDIS_REPLY_ARRAY && reply->elements == 3 &&
        reply->element[0]->type == REDIS_REPLY_STRING && strcmp(reply->element[0]->str, "message") == 0) {
        connection->hooks->message(connection->arg, reply);
    } else if (!request) {
        fail(connection, reply->type == REDIS_REPLY_ERROR ? reply->str : "a reply to nothing");
    } else {
        DL_DELETE(connection->pending, request);
        if (request->done)
            request->done(request->arg, reply, NULL);
        free(request);
    }
}

static void receive(struct redis_connection *connection) {
    char chunk[64 * KIB]; /* More than a TLS record, so OpenSSL keeps nothing back. */
    bool wants_write = false;
    size_t count = moved(connection,
                         connection->tls ? SSL_read(connection->tls, chunk, sizeof chunk)
                                         : recv(connection->context->fd, chunk, sizeof chunk, 0),
                         &wants_write);
    if (!count)
        return;
    connection->silent_checks = 0;
    redisReader *reader = connection->context->reader;
    redisReaderFeed(reader, chunk, count);
    while (!connection->closed) {
        void *reply = NULL;
        if (redisReaderGetReply(reader, &reply) != REDIS_OK)
            fail(connection, reader->errstr);
        if (!reply)
            break;
        connection->reply = reply;
        dispatch(connection, reply);
        freeReplyObject(redis_connection_take_reply(connection));
    }
}

redisReply *redis_connection_take_reply(struct redis_connection *connection) {
    redisReply *reply = connection->reply;
    connection->reply = NULL;
    return reply;
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct redis_connection *connection = poll->data;
    if (status < 0) {
        int cause = 0;
        getsockopt(connection->context->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
        fail(connection, cause ? strerror(cause) : "the connection broke");
        return;
    }
    connection->connected = true;
    if (events & UV_READABLE)
        receive(connection);
    if (!connection->closed)
        flush(connection);
}

static void start_tls(struct redis_connection *connection) {
    SSL *tls = connection->tls = must(SSL_new(connection->tls_context));
    const char *host = connection->address.host;
    SSL_set_fd(tls, connection->context->fd);
    if (!X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls), host)) {
        SSL_set1_host(tls, host);
        SSL_set_tlsext_host_name(tls, host);
    }
    SSL_set_connect_state(tls);
}

static void dial(struct redis_connection *connection, redisContext *context) {
    connection->context = must(context);
    if (context->err || uv_poll_init(connection->timer.loop, &connection->poll, context->fd) < 0) {
        fail(connection, context->errstr);
        return;
    }
    connection->poll.data = connection;
    connection->holds++;
    uv_poll_start(&connection->poll, connection->watched = UV_WRITABLE, on_poll);
    if (connection->tls_context)
        start_tls(connection);
}

static void on_resolved(uv_getaddrinfo_t *lookup, int status, struct addrinfo *found) {
    struct redis_connection *connection = lookup->data;
    if (!connection->closed && (status < 0 || !found)) {
        fail(connection, uv_strerror(status));
    } else if (!connection->closed) {
        const struct addrinfo *chosen = found;
        for (unsigned i = 0; i < connection->attempt % 16; i++)
            chosen = chosen->ai_next ? chosen->ai_next : found;
        char address[INET6_ADDRSTRLEN] = "";
        uv_ip_name(chosen->ai_addr, address, sizeof address);
        dial(connection, redisConnectNonBlock(address, (int)strtol(connection->address.port, NULL, 10)));
    }
    uv_freeaddrinfo(found);
    release(connection);
}

static void on_check(uv_timer_t *timer) {
    struct redis_connection *connection = timer->data;
    if (!connection->pending)
        redis_connection_send(connection, &(struct bytes){"PING", 4}, 1, NULL, NULL);
    else if (++connection->silent_checks > MAX_SILENT_CHECKS)
        fail(connection, "no answer for 5 s");
}

static void on_start(uv_timer_t *timer) {
    struct redis_connection *connection = timer->data;
    const struct redis_address *address = &connection->address;
    uv_timer_start(timer, on_check, CHECK_INTERVAL_MS, CHECK_INTERVAL_MS);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    if (connection->path)
        dial(connection, redisConnectUnixNonBlock(connection->path));
    else if (uv_getaddrinfo(timer->loop, &connection->lookup, on_resolved, address->host, address->port, &hints) < 0)
        fail(connection, "not a host name");
    else
        connection->holds++;
}

struct redis_connection *redis_connection_open(uv_loop_t *loop, const struct redis_address *address, const char *path,
                                               SSL_CTX *tls, unsigned attempt,
                                               const struct redis_connection_hooks *hooks, void *arg) {
    struct redis_connection *connection = memory_zeroed(sizeof *connection);
    *connection = (struct redis_connection){.address = *address,
                                            .path = path,
                                            .hooks = hooks,
                                            .arg = arg,
                                            .tls_context = tls,
                                            .attempt = attempt,
                                            .holds = 2};
    uv_timer_init(loop, &connection->timer);
    uv_prepare_init(loop, &connection->flusher);
    connection->timer.data = connection->flusher.data = connection->lookup.data = connection;
    uv_timer_start(&connection->timer, on_start, 0, 0);
    return connection;
}

void redis_connection_flush(struct redis_connection *connection) {
    uv_prepare_stop(&connection->flusher);
    if (connection->connected)
        flush(connection);
}

static void on_flush(uv_prepare_t *flusher) {
    redis_connection_flush(flusher->data);
}

void redis_connection_send(struct redis_connection *connection, const struct bytes *words, size_t count, redis_fn *done,
                           void *arg) {
    const char *data[MAX_WORDS];
    size_t lens[MAX_WORDS];
    if (count > MAX_WORDS)
        abort();
    for (size_t i = 0; i < count; i++) {
        data[i] = words[i].data;
        lens[i] = words[i].len;
    }
    char *formatted = NULL;
    long long len = redisFormatCommandArgv(&formatted, (int)count, data, lens);
    buffer_append(&connection->out, must(formatted), (size_t)len);
    redisFreeCommand(formatted);

    struct request *request = memory_zeroed(sizeof *request);
    *request = (struct request){.done = done, .arg = arg};
    DL_APPEND(connection->pending, request);
    if (connection->connected)
        uv_prepare_start(&connection->flusher, on_flush);
}

struct bytes redis_word(const char *text) {
    return (struct bytes){text, strlen(text)};
}

void redis_connection_log_in(struct redis_connection *connection, const char *user, const char *password,
                             redis_fn *done, void *arg) {
    if (!password)
        return;
    struct bytes auth[] = {redis_word("AUTH"), redis_word(user ? user : password), redis_word(password)};
    redis_connection_send(connection, auth, user ? 3 : 2, done, arg);
}
