/* A two-way byte stream on a socket, with or without TLS. The link to a guest runs over one. Loop thread only. */
#pragma once

#include "common/net/http/http.h"

struct duplex;

/* No hook runs inside a call to this module, or after duplex_close(). Any hook may call duplex_close(). */
struct duplex_hooks {
    void (*data)(void *arg, const char *bytes, size_t len);
    void (*ended)(void *arg, const struct error *err); /* Once, and never ERROR_GONE. */
    /* These may be NULL. */
    void (*connected)(void *arg); /* A dial has succeeded. */
    void (*drained)(void *arg);   /* Bytes that had to wait have all been sent. */
};

/* A server that is not one of the fleet's own services. */
struct duplex_target {
    const char *url;
    const char
        *addresses;      /* If set, the only ones to dial, with commas, and IPv6 in brackets. A proxy gets the first. */
    int port;            /* The URL's, if there are addresses. */
    const char *ca_file; /* If set, the only authority to trust. */
    const char *proxy;   /* To tunnel through, or NULL. */
    bool ignores_no_proxy;                                 /* Whether the variable no_proxy is ignored. */
    void (*prepare_tls)(void *ssl_context, void *tls_arg); /* May be NULL. Gets OpenSSL's SSL_CTX. */
    void *tls_arg;
};

/* Takes fd, a connected socket that does not block. Borrows hooks. */
struct duplex *duplex_adopt(uv_loop_t *loop, int fd, const struct duplex_hooks *hooks, void *arg);
/* Connects to the URL's server as http_send() would, and sends nothing of its own. */
struct duplex *duplex_dial(uv_loop_t *loop, const char *url, const struct http_route *route,
                           const struct duplex_hooks *hooks, void *arg);
struct duplex *duplex_dial_target(uv_loop_t *loop, const struct duplex_target *target, const struct duplex_hooks *hooks,
                                  void *arg);
void duplex_write(struct duplex *duplex, const void *bytes, size_t len); /* Copies. The caller bounds the queue. */
size_t duplex_unsent_bytes(const struct duplex *duplex);
void duplex_end(struct duplex *duplex); /* The peer sees the end of its input, after all that was written. */
void duplex_pause(struct duplex *duplex, bool paused); /* Meanwhile, neither `data` nor `ended` runs. Once connected. */
void duplex_wait_for(struct duplex *duplex, size_t len); /* Reads only once so much has come, or the end. At first 1. */
bool duplex_ended_cleanly(const struct duplex *duplex);  /* In `ended`: the peer closed it, with no reset or error. */
void duplex_close(struct duplex *duplex);                /* Takes duplex, or NULL. Unsent bytes are dropped. */
