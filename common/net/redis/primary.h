/* A connection to whichever server holds a namespace: the one in the URL, the primary that Sentinel names, or the
 * owner of the namespace's slot in a cluster. It connects again by itself. It never sends a command twice or by another
 * connection, so commands run in the order in which they were sent. Loop thread only.
 *
 * On a cluster, the keys of a namespace begin with "{NAMESPACE}:" and so share a slot. Elsewhere they begin with
 * "NAMESPACE:". A script touches keys that it cannot name in advance, and if it met one that had moved, it would fail
 * with its work half done. So every script declares two keys, PREFIXfleet and PREFIXnothing, and the second never
 * exists. While the slot is being moved, both nodes then refuse the script before it starts. */
#pragma once

#include "common/net/redis/sentinels.h"

struct redis_servers; /* What a URL leads to. The namespaces share what is learnt about it. */
struct redis_primary;

enum redis_mode { REDIS_SINGLE, REDIS_SENTINEL, REDIS_CLUSTER };

/* ERROR_INVALID for a bad URL, which is never quoted. */
struct redis_servers *redis_servers_open(uv_loop_t *loop, const char *url, struct error *err);
enum redis_mode redis_servers_mode(const struct redis_servers *servers); /* One host is single until it has answered. */
/* NULL unless the URL has Sentinels and a primary has been opened. */
const struct redis_sentinels *redis_servers_sentinels(const struct redis_servers *servers);
void redis_servers_close(struct redis_servers *servers); /* Takes it, once its primaries are closed. */

struct redis_primary_hooks {
    void (*up)(void *arg);
    /* At each failed try, and before the pending commands of a lost connection fail. ERROR_INVALID: a setting is
     * wrong. */
    void (*down)(void *arg, const struct error *err);
};

/* Borrows servers and hooks. No hook runs before it returns. */
struct redis_primary *redis_primary_open(struct redis_servers *servers, const char *namespace,
                                         const struct redis_primary_hooks *hooks, void *arg);
struct redis_connection *redis_primary_connection(const struct redis_primary *primary); /* NULL unless it is up. */
void redis_primary_retry_now(struct redis_primary *primary); /* Cuts short the wait between two tries. */

/* These four are for while it is up. */
const char *redis_primary_prefix(const struct redis_primary *primary);
const struct redis_address *redis_primary_address(const struct redis_primary *primary);
#define REDIS_KEY_WORDS 3
void redis_primary_declare_keys(const struct redis_primary *primary,
                                struct bytes words[REDIS_KEY_WORDS]); /* Of EVAL. */
/* One more connection to the same server, which the caller owns. logged_in gets the replies to AUTH and SELECT. */
struct redis_connection *redis_primary_connect(const struct redis_primary *primary,
                                               const struct redis_connection_hooks *hooks, redis_fn *logged_in,
                                               void *arg);

/* Takes note of a script's reply. If that says that the server does not serve the namespace now, it drops the
 * connection and fails. */
int redis_primary_check(struct redis_primary *primary, const redisReply *reply, struct error *err);
void redis_primary_drop(struct redis_primary *primary, const struct error *why); /* It will connect again. */
/* Takes it, also from a callback. No hook runs, and pending commands fail before this returns. */
void redis_primary_close(struct redis_primary *primary, const struct error *why);
