/* libcurl on the event loop, with connections kept for reuse. Loop thread only. No callback runs inside a call to
 * this module, except those that http_fail_all() and http_close() end, and each callback may call anything here but
 * those two. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <uv.h>

#include "common/base/buffer.h"

#define HTTP_DEFAULT_TIMEOUT_MS 30000
#define HTTP_CONNECT_TIMEOUT_MS 10000
#define HTTP_DEFAULT_MAX_BYTES ((int64_t)8 << 20)
#define HTTP_UNLIMITED (-1)

struct http;
struct http_call;

/* How to reach a server, beyond its URL. All zeroes: the system's authorities, and the usual proxy variables. */
struct http_route {
    const char *unix_socket;
    const char *ca_file; /* The only authority to trust. */
    const char *cert_file, *key_file;
    bool no_proxy;
};

struct http_response {
    int status;            /* 0 until the head has come. */
    struct buffer body;    /* Whatever did not go to `data`. Its data is never NULL in `done`, which may take it. */
    struct buffer headers; /* For http_header(). */
};

/* Copied by http_send(), with all that it points to. */
struct http_request {
    const char *method;         /* Default GET. */
    const char *url;            /* http or https. The path is sent as it is, and no redirect is followed. */
    const char *const *headers; /* "Name: value", then NULL. A line break in one fails the call. */
    struct http_route route;

    const void *body;
    size_t body_len;
    /* If set, the body is streamed instead. Runs when there is room, first soon after http_send(), and not again until
     * an http_write() has answered it, which may come later. */
    void (*writable)(void *arg);
    int64_t stream_len; /* The streamed body's length. */

    /* If set, the body of a 2xx response comes here, in pieces. That of any other is collected, and cut at 64 KiB. */
    void (*data)(void *arg, const struct http_response *response, const char *bytes, size_t len);

    int64_t timeout_ms; /* For the whole call. 0 is the default, or HTTP_UNLIMITED. */
    int64_t stall_ms;   /* If not 0, fails once the server has kept the call waiting for this long. */
    int64_t max_bytes;  /* For the response's body. 0 is the default, or HTTP_UNLIMITED. */
};

/* err is NULL if a whole response came, whatever its status. Otherwise ERROR_TRANSIENT, or ERROR_INVALID for a bad URL
 * or header, ERROR_SYSTEM for a certificate that is unreadable or not trusted, ERROR_FULL past max_bytes. A message
 * never holds a header, or a URL's path, query or password. The call is gone once this starts. */
typedef void http_done_fn(void *arg, struct http_response *response, const struct error *err);

struct http *http_open(uv_loop_t *loop);
/* Never NULL. done runs exactly once, unless the call is cancelled. */
struct http_call *http_send(struct http *http, const struct http_request *request, http_done_fn *done, void *arg);
void http_write(struct http_call *call, const void *bytes, size_t len); /* Copies. */
void http_cancel(struct http_call *call); /* Takes call, or NULL. None of its callbacks runs again. */

/* Fails every call, also those that the callbacks then send. Returns how many. */
size_t http_fail_all(struct http *http);
void http_close(struct http *http); /* Takes http, after http_fail_all(). The loop must run once more to free it. */

/* The first header of that name, in any case, lent; or NULL. */
const char *http_header(const struct http_response *response, const char *name);
/* Appends text with all but RFC 3986's unreserved characters, and those in `keep`, percent-encoded. */
void http_escape(struct buffer *out, const char *text, const char *keep);
