/* The state that the files of the HTTP server share. Other folders use httpd.h. */
#pragma once

#include <microhttpd.h>

#include "common/net/httpd/httpd.h"

#define HTTPD_LINGER_MS 5000

struct httpd {
    struct httpd_options options;
    struct MHD_Daemon *daemon;
    char address[64];
    char *cert, *key;
    int hangups; /* An epoll set of every connection, because libmicrohttpd does not watch one that is suspended. */
    uv_poll_t daemon_poll, hangup_poll;
    uv_idle_t runner;
    uv_timer_t tick;
    unsigned open_handles;
    struct peer *peers; /* Least recently used first. */
    size_t peer_count;
    struct shared_limit own_room; /* These two serve if the options have no share. */
    struct share own_share;
    bool listening;
};

struct peer {
    struct httpd *httpd;
    struct MHD_Connection *connection;
    int fd;
    struct exchange *exchange;
    int64_t deadline_ms; /* For the request that is arriving, or 0. */
    bool spoke;          /* A request line has come, so any TLS handshake is over. */
    char *query;         /* Of the latest request, or NULL. */
    bool is_http_1_0, suspended;
    bool refused; /* Answered out of turn. It is still read for a while, since a reset could destroy the answer. */
    bool cut;
    unsigned hung_up_ticks; /* 0 until the client has closed its side. */
    struct peer *prev, *next;
};

struct exchange {
    struct peer *peer;
    const char *method, *path;
    void *data;
    struct share *share;
    size_t counted_bytes; /* Against the share. */

    int64_t declared_bytes, received_bytes, max_bytes; /* The first may be HTTPD_UNKNOWN_SIZE. */
    size_t piece_bytes;
    body_fn *on_body;
    struct buffer body;
    bool dispatched, arrived, paused, may_pause;
    error_writer_fn *write_error;

    int status;            /* 0 until answered. */
    struct buffer headers; /* Names and values in turn, each with its NUL. */
    struct buffer out;
    size_t taken; /* Of out. */
    int64_t size, written_at_ms;
    void (*drained)(struct exchange *exchange);
    bool in_pieces, is_event_stream, finished, broken;
    struct direct *direct; /* Set if the response goes past libmicrohttpd. */
    bool upgraded;
};

int64_t httpd_now_ms(const struct httpd *httpd);
int httpd_listen(const struct httpd_options *options, char address[64], struct error *err); /* Returns the socket. */

void peer_suspend(struct peer *peer);
void peer_resume(struct peer *peer);
void peer_cut(struct peer *peer);
/* Sends a small response past libmicrohttpd, which takes none while a request is still arriving. */
void peer_refuse(struct peer *peer, int status, const struct buffer *headers, const struct buffer *body);
void peer_time_out(struct peer *peer);
/* Appends a status line and the headers, without the empty line that ends them. */
void httpd_write_head(struct buffer *out, int status, const struct buffer *headers);

/* direct.c. direct_begin() sets the exchange's `direct` and queues the response's head. The others need `direct` to be
 * set. */
void direct_begin(struct exchange *exchange);
void direct_write(struct exchange *exchange, const void *bytes, size_t len);
void direct_update(struct exchange *exchange); /* After it has finished, arrived, been paused or been resumed. */
void direct_tick(struct exchange *exchange);
void direct_close(struct exchange *exchange);

/* libmicrohttpd's callback for a head, for each piece of a body, and then until there is a response. */
enum MHD_Result exchange_advance(struct peer *peer, const char *path, const char *method, const char *bytes,
                                 size_t *len);
void exchange_count_bytes(struct exchange *exchange); /* After its buffers have changed, or its peer has been cut. */
bool exchange_may_have_body(const struct exchange *exchange); /* Its response, once it has a status. */
void exchange_tick(struct exchange *exchange);
void exchange_finish(struct exchange *exchange, bool sent); /* Takes it. */
