/* One request, from its head to the end of its response. Callers only leave an answer here; it is handed to
 * libmicrohttpd in that library's own callbacks. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/base/value.h"
#include "common/net/httpd/internal.h"

#define BYTES_PER_EARNED_MS 16
#define SMALL_BODY_BYTES 8192 /* Worth reading in order to keep the connection, and never refused for want of room. */
#define BEHIND_BYTES MIB
#define BLOCK_BYTES (64 * KIB)
#define QUIET_STREAM_MS 15000

const char *exchange_method(const struct exchange *exchange) {
    return exchange->method;
}

const char *exchange_path(const struct exchange *exchange) {
    return exchange->path;
}

const char *exchange_header(const struct exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->peer->connection, MHD_HEADER_KIND, name);
}

const char *exchange_query(const struct exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->peer->connection, MHD_GET_ARGUMENT_KIND, name);
}

const char *exchange_whole_query(const struct exchange *exchange) {
    return exchange->peer->query ? exchange->peer->query : "";
}

static enum MHD_Result list_header(void *out, enum MHD_ValueKind kind, const char *name, const char *value) {
    buffer_append(out, name, strlen(name) + 1);
    buffer_append(out, value, strlen(value) + 1);
    return MHD_YES;
}

void exchange_list_headers(const struct exchange *exchange, struct buffer *out) {
    MHD_get_connection_values(exchange->peer->connection, MHD_HEADER_KIND, list_header, out);
}

int64_t exchange_body_size(const struct exchange *exchange) {
    return exchange->declared_bytes;
}

char *httpd_unescape(const char *text, size_t len) {
    char *plain = memory_copy(text, len);
    len = MHD_http_unescape(plain);
    if (strlen(plain) == len && utf8_is_valid(plain, len))
        return plain;
    free(plain);
    return NULL;
}

void httpd_escape(struct buffer *out, const char *text) {
    bool only_dots = !text[strspn(text, ".")]; /* A client would resolve "." and ".." as path segments. */
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (isalnum(*at) || *at == '-' || *at == '_' || (*at == '.' && !only_dots))
            buffer_append(out, at, 1);
        else
            buffer_printf(out, "%%%02X", *at);
}

void exchange_set_data(struct exchange *exchange, void *data) {
    exchange->data = data;
}

void *exchange_data(const struct exchange *exchange) {
    return exchange->data;
}

/* Updates the bytes that count against the share. A peer that has been cut counts for none, since its buffers are about
 * to be freed. */
void exchange_count_bytes(struct exchange *exchange) {
    share_give_back(exchange->share, exchange->counted_bytes);
    exchange->counted_bytes = exchange->peer->cut ? 0 : exchange->body.len + exchange->out.len;
    share_take(exchange->share, exchange->counted_bytes);
}

void exchange_set_share(struct exchange *exchange, struct share *share) {
    assert(!exchange->counted_bytes && share->limit == exchange->share->limit);
    exchange->share = share;
}

static void hold(struct exchange *exchange, struct buffer *buffer, const void *bytes, size_t len) {
    buffer_append(buffer, bytes, len);
    exchange_count_bytes(exchange);
}

static void release(struct exchange *exchange, struct buffer *buffer) {
    buffer_free(buffer);
    exchange_count_bytes(exchange);
}

static bool is_short_of_room(const struct exchange *exchange) {
    return exchange->share->used > share_most(exchange->share) / 2;
}

bool exchange_check_room(struct exchange *exchange) {
    if (!is_short_of_room(exchange))
        return true;
    exchange_fail(exchange, MHD_HTTP_TOO_MANY_REQUESTS, "TooManyRequests",
                  "%s bodies under way take %zu bytes, and the limit is %zu",
                  exchange->share->limit->divided ? "this user's" : "the", exchange->share->used,
                  share_most(exchange->share) / 2);
    return false;
}

void exchange_add_header(struct exchange *exchange, const char *name, const char *value) {
    if (exchange->status || strpbrk(value, "\r\n"))
        return;
    buffer_append(&exchange->headers, name, strlen(name) + 1);
    buffer_append(&exchange->headers, value, strlen(value) + 1);
}

static bool answer(struct exchange *exchange, int status, const char *media_type) {
    if (exchange->status)
        return false;
    if (media_type)
        exchange_add_header(exchange, "Content-Type", media_type);
    exchange_add_header(exchange, "X-Content-Type-Options", "nosniff");
    exchange_add_header(exchange, "Cache-Control", "no-store");
    if (status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        exchange_add_header(exchange, "Retry-After", "1");
    exchange->status = status;
    exchange->written_at_ms = httpd_now_ms(exchange->peer->httpd);
    exchange->on_body = NULL;
    exchange_read_more(exchange);
    peer_resume(exchange->peer);
    return true;
}

void exchange_respond(struct exchange *exchange, int status, const char *media_type, const void *body, size_t len) {
    if (!answer(exchange, status, media_type))
        return;
    hold(exchange, &exchange->out, body, len);
    exchange->finished = true;
    bool comes_soon = exchange->declared_bytes != HTTPD_UNKNOWN_SIZE && exchange->declared_bytes <= SMALL_BODY_BYTES &&
                      !exchange_header(exchange, "Expect");
    if (!exchange->arrived && status >= MHD_HTTP_BAD_REQUEST && !comes_soon)
        peer_refuse(exchange->peer, status, &exchange->headers, &exchange->out);
}

static char *error_body(const char *name, const char *message) {
    scoped_json json_t *body =
        value_pack("{s{ssso}}", "error", "name", name, "message", value_text(message, strlen(message)));
    return must(json_dumps(body, JSON_COMPACT));
}

void exchange_set_error_writer(struct exchange *exchange, error_writer_fn *write_error) {
    exchange->write_error = write_error;
}

void exchange_fail(struct exchange *exchange, int status, const char *name, const char *format, ...) {
    char message[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (exchange->write_error) {
        exchange->write_error(exchange, status, name, message);
        return;
    }
    scoped_text char *body = error_body(name, message);
    exchange_respond(exchange, status, "application/json", body, strlen(body));
}

void peer_time_out(struct peer *peer) {
    static char headers[] = "Content-Type\0application/json";
    struct exchange *exchange = peer->exchange;
    if (exchange && exchange->status >= MHD_HTTP_BAD_REQUEST) {
        peer_refuse(peer, exchange->status, &exchange->headers, &exchange->out);
        return;
    }
    scoped_text char *message =
        text_format("the request did not arrive within %g s", (double)peer->httpd->options.request_timeout_ms / 1000);
    scoped_text char *body = error_body("RequestTimeout", message);
    if (exchange)
        exchange->status = MHD_HTTP_REQUEST_TIMEOUT;
    peer_refuse(peer, MHD_HTTP_REQUEST_TIMEOUT, &(struct buffer){.data = headers, .len = sizeof headers},
                &(struct buffer){.data = body, .len = strlen(body)});
}

void exchange_begin(struct exchange *exchange, int status, const char *media_type, int64_t size,
                    void (*drained)(struct exchange *exchange)) {
    bool is_event_stream = strcmp(media_type, "text/event-stream") == 0;
    if (is_event_stream)
        exchange_add_header(exchange, "X-Accel-Buffering", "no");
    if (!answer(exchange, status, media_type))
        return;
    exchange->in_pieces = true;
    exchange->is_event_stream = is_event_stream;
    exchange->size = size;
    exchange->drained = drained;
}

bool exchange_may_have_body(const struct exchange *exchange) {
    return exchange->status >= MHD_HTTP_OK && exchange->status != MHD_HTTP_NO_CONTENT &&
           exchange->status != MHD_HTTP_NOT_MODIFIED && strcmp(exchange->method, "HEAD") != 0;
}

void exchange_relay(struct exchange *exchange, int status, int64_t size, void (*drained)(struct exchange *exchange)) {
    if (exchange->status)
        return;
    exchange->status = status;
    exchange->written_at_ms = httpd_now_ms(exchange->peer->httpd);
    exchange->in_pieces = true;
    exchange->size = status == MHD_HTTP_NO_CONTENT ? 0 : size;
    exchange->drained = drained;
    /* Given an unknown size, libmicrohttpd 0.9.75 sends a last chunk even where there must be no body. */
    if (exchange->arrived && (exchange_may_have_body(exchange) || exchange->size != HTTPD_UNKNOWN_SIZE))
        peer_resume(exchange->peer);
    else
        direct_begin(exchange);
}

void exchange_upgrade(struct exchange *exchange, const char *protocol, body_fn *on_bytes,
                      void (*drained)(struct exchange *exchange)) {
    assert(!exchange->declared_bytes);
    if (exchange->status)
        return;
    exchange_add_header(exchange, "Upgrade", protocol);
    exchange->upgraded = true;
    exchange->on_body = on_bytes;
    exchange_relay(exchange, MHD_HTTP_SWITCHING_PROTOCOLS, HTTPD_UNKNOWN_SIZE, drained);
}

void exchange_write(struct exchange *exchange, const void *bytes, size_t len) {
    if (!exchange->in_pieces || exchange->finished)
        return;
    if (exchange->taken) {
        buffer_consume(&exchange->out, exchange->taken);
        exchange->taken = 0;
    }
    if (exchange->direct) {
        direct_write(exchange, bytes, len);
        return;
    }
    hold(exchange, &exchange->out, bytes, len);
    exchange->written_at_ms = httpd_now_ms(exchange->peer->httpd);
    peer_resume(exchange->peer);
}

bool exchange_is_behind(const struct exchange *exchange) {
    return exchange->out.len - exchange->taken > (is_short_of_room(exchange) ? 0 : BEHIND_BYTES);
}

void exchange_end(struct exchange *exchange, bool whole) {
    if (exchange->finished)
        return;
    exchange->finished = true;
    exchange->broken = !whole;
    if (exchange->direct)
        direct_update(exchange);
    else
        peer_resume(exchange->peer);
}

void exchange_tick(struct exchange *exchange) {
    if (exchange->direct)
        direct_tick(exchange);
    if (exchange->is_event_stream && !exchange->out.len &&
        httpd_now_ms(exchange->peer->httpd) - exchange->written_at_ms >= QUIET_STREAM_MS)
        exchange_write(exchange, ":\n\n", 3);
}

static ssize_t on_pull(void *arg, uint64_t position, char *block, size_t room) {
    struct exchange *exchange = arg;
    size_t left = exchange->out.len - exchange->taken, len = left < room ? left : room;
    if (exchange->broken)
        peer_cut(exchange->peer);
    if (exchange->peer->cut) {
        /* A byte that cannot be sent. If told of an error here, libmicrohttpd keeps a socket that was already reset
         * until the idle timeout. */
        *block = '\0';
        return 1;
    }
    if (!len && exchange->finished)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (!len) {
        peer_suspend(exchange->peer);
        return 0;
    }
    memcpy(block, exchange->out.data + exchange->taken, len);
    exchange->taken += len;
    if (len == left) {
        release(exchange, &exchange->out);
        exchange->taken = 0;
        if (exchange->drained && !exchange->finished)
            exchange->drained(exchange);
    }
    return (ssize_t)len;
}

static enum MHD_Result hand_over(struct exchange *exchange) {
    uint64_t size = exchange->size == HTTPD_UNKNOWN_SIZE ? MHD_SIZE_UNKNOWN : (uint64_t)exchange->size;
    struct MHD_Response *response =
        must(exchange->in_pieces
                 ? MHD_create_response_from_callback(size, exchange->is_event_stream ? KIB : BLOCK_BYTES, on_pull,
                                                     exchange, NULL)
                 : MHD_create_response_from_buffer(exchange->out.len, exchange->out.data, MHD_RESPMEM_PERSISTENT));
    for (const char *name = exchange->headers.data, *end = name + exchange->headers.len; name < end;) {
        const char *value = name + strlen(name) + 1;
        MHD_add_response_header(response, name, value);
        name = value + strlen(value) + 1;
    }
    if (!exchange->peer->httpd->listening)
        MHD_add_response_header(response, "Connection", "close");
    enum MHD_Result queued = MHD_queue_response(exchange->peer->connection, (unsigned)exchange->status, response);
    MHD_destroy_response(response);
    return queued;
}

static void refuse_size(struct exchange *exchange) {
    exchange_fail(exchange, MHD_HTTP_CONTENT_TOO_LARGE, "TooLarge", "the body is larger than the limit of %lld bytes",
                  (long long)exchange->max_bytes);
}

void exchange_read(struct exchange *exchange, int64_t max_bytes, size_t piece_bytes, body_fn *on_body) {
    exchange->max_bytes = max_bytes;
    exchange->piece_bytes = piece_bytes;
    exchange->on_body = on_body;
    if (exchange->declared_bytes > max_bytes)
        refuse_size(exchange);
}

void exchange_allow_pauses(struct exchange *exchange) {
    exchange->may_pause = true;
}

static int64_t latest_deadline_ms(const struct exchange *exchange) {
    const struct httpd *httpd = exchange->peer->httpd;
    return httpd_now_ms(httpd) +
           (exchange->may_pause ? (int64_t)HTTPD_IDLE_S * 1000 : httpd->options.request_timeout_ms);
}

void exchange_read_more(struct exchange *exchange) {
    struct peer *peer = exchange->peer;
    if (!exchange->paused)
        return;
    exchange->paused = false;
    if (exchange->upgraded && exchange->direct) {
        direct_update(exchange);
        return;
    }
    if (!exchange->arrived && !peer->cut)
        peer->deadline_ms = latest_deadline_ms(exchange);
    peer_resume(peer);
}

static void deliver(struct exchange *exchange, bool last) {
    body_fn *on_body = exchange->on_body;
    if (last)
        exchange->on_body = NULL;
    exchange->paused = !last;
    exchange->peer->deadline_ms = 0;
    on_body(exchange, exchange->body.data ? exchange->body.data : "", exchange->body.len, last);
    release(exchange, &exchange->body);
}

static void receive(struct exchange *exchange, const char *bytes, size_t len) {
    struct peer *peer = exchange->peer;
    int64_t before = exchange->received_bytes, after = exchange->received_bytes += (int64_t)len;
    int64_t earned_ms = peer->deadline_ms + after / BYTES_PER_EARNED_MS - before / BYTES_PER_EARNED_MS;
    int64_t latest_ms = latest_deadline_ms(exchange);
    peer->deadline_ms = earned_ms < latest_ms ? earned_ms : latest_ms;
    if (after > exchange->max_bytes) {
        refuse_size(exchange);
    } else if (MIN(exchange->body.len + len, exchange->piece_bytes) <= SMALL_BODY_BYTES ||
               exchange_check_room(exchange)) {
        hold(exchange, &exchange->body, bytes, len);
        if (exchange->body.len >= exchange->piece_bytes)
            deliver(exchange, false);
    }
    if (exchange->status)
        release(exchange, &exchange->body);
}

static enum MHD_Result count_lengths(void *count, enum MHD_ValueKind kind, const char *name, const char *value) {
    *(int *)count += strcasecmp(name, "Content-Length") == 0 || strcasecmp(name, "Transfer-Encoding") == 0;
    return MHD_YES;
}

static void start(struct peer *peer, const char *path, const char *method) {
    struct exchange *exchange = peer->exchange = memory_zeroed(sizeof *exchange);
    *exchange = (struct exchange){.peer = peer, .method = method, .path = path, .share = peer->httpd->options.share};
    const char *length = exchange_header(exchange, "Content-Length");
    const char *coding = exchange_header(exchange, "Transfer-Encoding");
    int lengths = 0;
    MHD_get_connection_values(peer->connection, MHD_HEADER_KIND, count_lengths, &lengths);
    exchange->declared_bytes = coding || lengths > 1 ? HTTPD_UNKNOWN_SIZE : length ? strtoll(length, NULL, 10) : 0;
    const struct httpd_options *options = &peer->httpd->options;
    if (lengths > 1 || (coding && strcasecmp(coding, "chunked") != 0)) {
        exchange_fail(exchange, MHD_HTTP_BAD_REQUEST, "BadRequest",
                      "a body needs either one Content-Length or Transfer-Encoding: chunked");
    } else if (MHD_get_connection_info(peer->connection, MHD_CONNECTION_INFO_REQUEST_HEADER_SIZE)->header_size >
               HTTPD_HEAD_MAX_BYTES) {
        exchange_fail(exchange, MHD_HTTP_REQUEST_HEADER_FIELDS_TOO_LARGE, "TooLarge",
                      "the request line and headers are larger than the limit of %d bytes", HTTPD_HEAD_MAX_BYTES);
    } else {
        exchange->dispatched = true;
        options->request(options->arg, exchange);
    }
}

enum MHD_Result exchange_advance(struct peer *peer, const char *path, const char *method, const char *bytes,
                                 size_t *len) {
    struct exchange *exchange = peer->exchange;
    if (!exchange) { /* An answer now would make libmicrohttpd close the connection. */
        start(peer, path, method);
        return MHD_YES;
    }
    if (exchange->paused) {
        peer_suspend(peer);
        return MHD_YES;
    }
    if (*len) {
        if (exchange->on_body)
            receive(exchange, bytes, *len);
        *len = 0;
        return MHD_YES;
    }
    exchange->arrived = true;
    peer->deadline_ms = 0;
    if (exchange->on_body && !exchange->upgraded)
        deliver(exchange, true);
    if (exchange->direct)
        direct_update(exchange);
    else if (exchange->status)
        return hand_over(exchange);
    if (!peer->cut)
        peer_suspend(peer);
    return MHD_YES;
}

void exchange_finish(struct exchange *exchange, bool sent) {
    const struct httpd_options *options = &exchange->peer->httpd->options;
    int status = sent ? exchange->status : 0;
    exchange->finished = true;
    exchange->status = -1; /* So that the hook cannot answer. */
    if (exchange->dispatched && options->ended)
        options->ended(options->arg, exchange, status);
    if (exchange->direct)
        direct_close(exchange);
    exchange->peer->exchange = NULL;
    release(exchange, &exchange->body);
    release(exchange, &exchange->out);
    buffer_free(&exchange->headers);
    free(exchange);
}
