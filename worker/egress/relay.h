/* The protocol of one connection to the proxy, with no I/O. It reads the client's request, checks its host against the
 * rules, asks its owner to connect, and then passes bytes in both directions. A connection serves one request in plain
 * HTTP, or one tunnel (CONNECT). Nothing that the client sends reaches the server before it has been checked:
 *
 *   REQUEST -> CONNECTING -> HTTP -> RAW, after a WebSocket's handshake
 *                         -> TUNNEL -> HELLO -> RAW                    if it begins as TLS does
 *                                   -> TUNNELLED_REQUEST -> HTTP       otherwise on ports 80 and 443
 *                                   -> RAW                             otherwise
 */
#pragma once

#include "worker/egress/heads.h"

struct relay_rules {
    const struct text_list *hosts;   /* The sandbox's. */
    const struct text_list *allowed; /* This worker's, which may have changed since the session began. */
    const struct upstreams *upstreams;
};

/* They run inside the calls below, and must make none of those. */
struct relay_hooks {
    void (*to_client)(void *arg, const char *bytes, size_t len);
    void (*to_server)(void *arg, const char *bytes, size_t len);
    void (*refused)(void *arg, const struct host *host, const char *reason); /* Before the client is told. */
};

enum relay_stage {
    RELAY_REQUEST,
    RELAY_CONNECTING, /* The owner must connect to `destination`, and call relay_connected() or else end it. */
    RELAY_TUNNEL,
    RELAY_HELLO,
    RELAY_TUNNELLED_REQUEST,
    RELAY_HTTP,
    RELAY_RAW,
    RELAY_OVER, /* Nothing more will be sent to either side. */
};

/* Set the first three members, and zero the rest. */
struct relay {
    const struct relay_rules *rules;
    const struct relay_hooks *hooks;
    void *arg;

    enum relay_stage stage;
    struct destination destination;
    struct buffer held; /* The client's bytes that must wait. The owner bounds them. */
    struct http1 request, response;
    const char *path; /* In the request's target. */
    bool answered;    /* The client has had the head of a response, or its tunnel carries something else. */
};

void relay_from_client(struct relay *relay, const char *bytes, size_t len);
void relay_connected(struct relay *relay);
void relay_from_server(struct relay *relay, const char *bytes, size_t len);
void relay_server_ended(struct relay *relay);
/* Whether the relay is waiting for the client to send more of its request or its TLS hello. */
bool relay_needs_client(const struct relay *relay);

/* Each ends it, and tells the client why if that can still be done. The reason is one line of printable text. */
PRINTF(3) void relay_fail(struct relay *relay, int status, const char *format, ...);
PRINTF(3) void relay_refuse(struct relay *relay, const struct host *host, const char *format, ...);

void relay_free(struct relay *relay);
