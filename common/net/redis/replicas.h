/* Waits until a primary's replicas have all that it has answered so far. Loop thread only.
 *
 * WAIT blocks its connection, so it has one of its own, which is opened only if there is a replica to wait for. It
 * works in rounds, one at a time, and each serves all who asked during the one before.
 *
 * With a minimum, a round that too few replicas answer fails. Without one, a round waits for one replica, and not for
 * long. If none answers, nobody needs to wait until a round in the background finds one again. */
#pragma once

#include "common/net/redis/primary.h"

struct redis_replicas;

struct redis_replicas_hooks {
    void (*round_ended)(void *arg, uint64_t round, const struct error *err);
    void (*missing)(void *arg, const struct error *why); /* When replicas go missing, and with NULL when they return. */
};

/* Borrows all. */
struct redis_replicas *redis_replicas_open(uv_loop_t *loop, struct redis_primary *primary, int minimum,
                                           const struct redis_replicas_hooks *hooks, void *arg);
/* Call these from the primary's `up` and `down` hooks. Call start before any script is sent. No round ends after
 * stop. */
void redis_replicas_start(struct redis_replicas *replicas);
void redis_replicas_stop(struct redis_replicas *replicas);

bool redis_replicas_are_awaited(const struct redis_replicas *replicas);
uint64_t redis_replicas_await(struct redis_replicas *replicas);     /* Gives the round to wait for, which is never 0. */
bool redis_replicas_suffice(const struct redis_replicas *replicas); /* For the minimum, as of the last round. */
void redis_replicas_close(struct redis_replicas *replicas);         /* Takes it. */
