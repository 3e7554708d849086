/* Sends a namespace's script calls to Redis, in order. Offers and finishes that follow one another go as one call,
 * because waking Redis and setting a script up cost more than one job does. scripts/batch.lua takes them apart. A batch
 * goes at the end of the loop's turn, but first waits a moment for the answer to the one before it. So batches grow as
 * Redis gets busier. A longer wait would limit the rate, since each call holds a slot. connection.c is the only user.
 */
#pragma once

#include "common/net/redis/primary.h"
#include "worker/fleet/redis/connection.h"

#define SCRIPT_DIGEST_SIZE 41

struct batches;

/* Takes reply, which is not an error. Exactly one of reply and err is NULL. ERROR_FULL: the script changed nothing. */
typedef void evaluated_fn(void *arg, redisReply *reply, const struct error *err);

/* Borrows primary and digests, which has SCRIPT_DIGEST_SIZE bytes for each script. */
struct batches *batches_open(uv_loop_t *loop, struct redis_primary *primary, const char *digests, evaluated_fn *done);
/* Copies call. The scripts must be loaded. `done` runs once with arg, never before this returns. */
void batches_add(struct batches *all, const struct script_words *call, void *arg);
/* Sends the held batch now. Call it before a command that must not overtake the batch. */
void batches_send(struct batches *all);
void batches_close(struct batches *all); /* After batches_send(), and once the primary has been closed. */
