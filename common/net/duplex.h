/* A two-way byte stream on a socket, with or without TLS. The link to a guest runs over one. Loop thread only. */
#pragma once

#include "common/net/http.h"

struct duplex;

/* Neither runs inside a call to this module, nor after duplex_close(), which either may call. */
struct duplex_hooks {
    void (*data)(void *arg, const char *bytes, size_t len);
    void (*ended)(void *arg, const struct error *err); /* Once, and never ERROR_GONE. */
};

/* Takes fd, a connected socket that does not block. Borrows hooks. */
struct duplex *duplex_adopt(uv_loop_t *loop, int fd, const struct duplex_hooks *hooks, void *arg);
/* Connects to the URL's server as http_send() would, and sends nothing of its own. */
struct duplex *duplex_dial(uv_loop_t *loop, const char *url, const struct http_route *route,
                           const struct duplex_hooks *hooks, void *arg);
void duplex_write(struct duplex *duplex, const void *bytes, size_t len); /* Copies. The caller bounds the queue. */
size_t duplex_unsent_bytes(const struct duplex *duplex);
void duplex_close(struct duplex *duplex); /* Takes duplex, or NULL. Unsent bytes are dropped. */
