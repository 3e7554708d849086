/* One pipelined connection to Redis, which ends at its first failure; its user then opens another. hiredis encodes and
 * parses the protocol. The socket is driven here, because hiredis 0.14 has no TLS and no time limits, and resolves
 * names on the calling thread. */
#pragma once

#include <hiredis/hiredis.h>
#include <openssl/ssl.h>
#include <uv.h>

#include "common/net/redis/url.h"

struct redis_connection;

struct bytes {
    const void *data;
    size_t len;
};

struct bytes redis_word(const char *text); /* Borrows text. */

typedef void redis_fn(void *arg, const redisReply *reply, const struct error *err);

struct redis_connection_hooks {
    void (*message)(void *arg, const redisReply *message); /* From a subscription. May be NULL. */
    /* Once, before the pending commands fail. The connection then frees itself. */
    void (*closed)(void *arg, const struct error *err);
};

/* NULL and ERROR_INVALID if a certificate cannot be loaded. */
SSL_CTX *redis_tls_context(const struct redis_url *url, struct error *err);

/* Connects to the socket at `path`, or if that is NULL to the address. It copies the address and borrows the rest; tls
 * may be NULL. `attempt` picks among the host's addresses. */
struct redis_connection *redis_connection_open(uv_loop_t *loop, const struct redis_address *address, const char *path,
                                               SSL_CTX *tls, unsigned attempt,
                                               const struct redis_connection_hooks *hooks, void *arg);
/* Commands of one turn of the loop leave together. done, if not NULL, also gets replies that are errors. */
void redis_connection_send(struct redis_connection *connection, const struct bytes *words, size_t count, redis_fn *done,
                           void *arg);
void redis_connection_flush(struct redis_connection *connection); /* At once. It may end the connection. */
/* From a redis_fn: keeps the reply that it was given. The caller frees it with freeReplyObject(). */
redisReply *redis_connection_take_reply(struct redis_connection *connection);
/* Sends AUTH if there is a password. */
void redis_connection_log_in(struct redis_connection *connection, const char *user, const char *password,
                             redis_fn *done, void *arg);
void redis_connection_close(struct redis_connection *connection, const struct error *why); /* Also from a callback. */
