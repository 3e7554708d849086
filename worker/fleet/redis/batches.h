/* Sends a namespace's script calls to Redis. The offers of one turn of the loop go as one call, and so do the finishes,
 * because setting a script up costs Redis more than one job does. scripts/batch.lua takes them apart. No call waits for
 * a later turn. connection.c is the only user. */
#pragma once

#include "common/net/redis/primary.h"
#include "worker/fleet/redis/scripts.h"

#define SCRIPT_MAX_ARGS 3
#define SCRIPT_DIGEST_SIZE 41

struct batches;

/* Takes reply, which is not an error. Exactly one of reply and err is NULL. ERROR_FULL: the script changed nothing. */
typedef void evaluated_fn(void *arg, redisReply *reply, const struct error *err);

/* Borrows primary and digests, which has SCRIPT_DIGEST_SIZE bytes for each script. */
struct batches *batches_open(uv_loop_t *loop, struct redis_primary *primary, const char *digests, evaluated_fn *done);
/* Copies args. The scripts must be loaded. `done` runs once with arg, never before this returns. */
void batches_add(struct batches *all, enum script script, const struct bytes *args, size_t count, void *arg);
void batches_send(struct batches *all);  /* What it holds, ahead of a command that must not pass it. */
void batches_close(struct batches *all); /* After batches_send(), and once the primary has been closed. */
