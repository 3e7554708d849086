/* Keeps asking each Sentinel of a URL which server is the primary. It asks them all, because one that is cut off from
 * the others goes on naming the old primary. Loop thread only. */
#pragma once

#include "common/net/redis/connection.h"

struct redis_sentinels;

struct redis_nomination {
    struct redis_address address;
    long long epoch;     /* It rises with each failover. */
    size_t votes, asked; /* How many Sentinels name that address, and how many there are. */
};

/* Borrows all. `changed` runs whenever redis_sentinels_primary() may have something new to say. */
struct redis_sentinels *redis_sentinels_open(uv_loop_t *loop, const struct redis_url *url, SSL_CTX *tls,
                                             void (*changed)(void *arg), void *arg);
bool redis_sentinels_are_heard(const struct redis_sentinels *all);     /* False for a moment at the start. */
bool redis_sentinels_are_all_heard(const struct redis_sentinels *all); /* Each has answered or failed. */
/* The answer with the highest epoch. If there is none, it fails; with ERROR_INVALID if all refuse the login. */
int redis_sentinels_primary(const struct redis_sentinels *all, struct redis_nomination *best, struct error *err);
void redis_sentinels_close(struct redis_sentinels *all); /* Takes it. */
