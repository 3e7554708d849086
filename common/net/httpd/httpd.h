/* libmicrohttpd on the event loop. Loop thread only. No callback runs inside a call to this module, except the `ended`
 * hooks of httpd_close(), which no callback may call.
 *
 * A request that is too slow or too large, or for which there is no room, is answered here, with a JSON error. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "common/base/buffer.h"
#include "common/base/share.h"

#define HTTPD_HEAD_MAX_BYTES 16384
#define HTTPD_IDLE_S 75 /* For a connection between requests, and for a client that does not read. */
#define HTTPD_UNKNOWN_SIZE (-1)
/* For all bodies that are being read or sent. Past half of a user's share of it, that user's new bodies are refused.
 * Past the whole share, the user's clients that have left an answer unread for longest are disconnected. */
#define HTTPD_ROOM_BYTES ((size_t)64 << 20)

struct httpd;
struct exchange; /* A request and its response. Lent from `request` until `ended` returns. */

/* A zero is the default. */
struct httpd_options {
    const char *listen;               /* HOST:PORT. No host is every IPv4 address, and port 0 any free port. */
    bool loopback_only;               /* Any other address is ERROR_INVALID. */
    const char *cert_file, *key_file; /* PEM. With them, it speaks only TLS. */
    size_t max_connections;           /* 64. At the limit, the longest idle one makes room. */
    int64_t request_timeout_ms;       /* 10 s for a request to arrive. Each 16 KiB of its body earns another second. */
    struct share *share;              /* Borrowed: what bodies count against at first. All of HTTPD_ROOM_BYTES. */

    void (*request)(void *arg, struct exchange *exchange); /* The head has come. Answer now or later. */
    /* Once for each request. status is 0 if the client left before the end of the response. May be NULL. */
    void (*ended)(void *arg, struct exchange *exchange, int status);
    void *arg;
};

struct httpd *httpd_open(uv_loop_t *loop, const struct httpd_options *options, struct error *err);
const char *httpd_address(const struct httpd *httpd); /* HOST:PORT, in numbers, as it is bound. */
size_t httpd_connections(const struct httpd *httpd);
/* Refuses new connections, and closes each of the others after its next response. */
void httpd_stop_listening(struct httpd *httpd);
void httpd_close(struct httpd *httpd); /* Takes it. The loop must run once more to free it. */

const char *exchange_method(const struct exchange *exchange);
const char *exchange_path(const struct exchange *exchange); /* Still percent-encoded, and without the query. */
const char *exchange_header(const struct exchange *exchange, const char *name); /* The first, or NULL. */
const char *exchange_query(const struct exchange *exchange, const char *name);  /* Likewise, and percent-encoded. */
const char *exchange_whole_query(const struct exchange *exchange);              /* From its `?`, or empty. */
void exchange_list_headers(const struct exchange *exchange,
                           struct buffer *out);              /* Names and values, each with a NUL. */
int64_t exchange_body_size(const struct exchange *exchange); /* As declared. May be unknown. */
char *httpd_unescape(const char *text, size_t len); /* The caller frees it. NULL if it is not UTF-8 without a NUL. */
void httpd_escape(struct buffer *out, const char *text); /* Appends it, percent-encoded. */
void exchange_set_data(struct exchange *exchange, void *data);
void *exchange_data(const struct exchange *exchange);

/* Borrows share, which is of the same limit as the options'. The exchange's bodies count against it from now on. */
void exchange_set_share(struct exchange *exchange, struct share *share);
bool exchange_check_room(struct exchange *exchange); /* Answers 429 and returns false if its share is short of room. */

/* Only from `request`; a body that nobody asks for is dropped. The body is lent in pieces of at least piece_bytes, but
 * for the last, so with max_bytes + 1 it comes whole. After any other, nothing is read until exchange_read_more(). */
typedef void body_fn(struct exchange *exchange, const char *bytes, size_t len, bool last);
void exchange_read(struct exchange *exchange, int64_t max_bytes, size_t piece_bytes, body_fn *on_body);
void exchange_read_more(struct exchange *exchange);
void exchange_allow_pauses(struct exchange *exchange); /* Of up to HTTPD_IDLE_S, between the pieces of its body. */

/* Each copies what it is given. The first answer counts, and later ones are ignored. */
void exchange_add_header(struct exchange *exchange, const char *name, const char *value);
void exchange_respond(struct exchange *exchange, int status, const char *media_type, const void *body, size_t len);
/* For an API with another form of errors. It then answers each failure, even one of a response that has begun. */
typedef void error_writer_fn(struct exchange *exchange, int status, const char *name, const char *message);
void exchange_set_error_writer(struct exchange *exchange, error_writer_fn *write_error);
/* By default, {"error": {"name": ..., "message": ...}} */
PRINTF(4) void exchange_fail(struct exchange *exchange, int status, const char *name, const char *format, ...);

/* A response in pieces. `drained`, if not NULL, runs each time that all which was written has been taken. An idle
 * text/event-stream gets a comment now and then, so that proxies keep it open. */
void exchange_begin(struct exchange *exchange, int status, const char *media_type, int64_t size,
                    void (*drained)(struct exchange *exchange));
/* The same for another server's response. It gets only the headers that were added, and does not wait for the request's
 * body, which goes on coming. The connection may close after it, and does if it begins before that body
 * has arrived. */
void exchange_relay(struct exchange *exchange, int status, int64_t size, void (*drained)(struct exchange *exchange));
/* Answers 101 to a request that has no body. From then on the client's bytes are lent to on_bytes as a body's pieces
 * are, with an empty last one if it closes its side, and what is written goes to it as it is. */
void exchange_upgrade(struct exchange *exchange, const char *protocol, body_fn *on_bytes,
                      void (*drained)(struct exchange *exchange));
void exchange_write(struct exchange *exchange, const void *bytes, size_t len);
/* Whether the client lags, so optional output should be dropped. */
bool exchange_is_behind(const struct exchange *exchange);
void exchange_end(struct exchange *exchange, bool whole); /* If not whole, the client sees a broken response. */
