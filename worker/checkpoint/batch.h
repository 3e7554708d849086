/* Renews or deletes a list of objects in the store, a few at a time and in order. Saves and upkeep use it for the
 * objects of a checkpoint. */
#pragma once

#include "worker/checkpoint/context.h"
#include "worker/checkpoint/manifest.h"

struct batch;
typedef void store_change_fn(struct store *store, const char *namespace, const char *uri, done_fn *done, void *arg);
struct batch *batch_new(struct checkpoints *all, const char *space, store_change_fn *change);
void batch_add(struct batch *batch, const char *sha256);
void batch_add_snapshot(struct batch *batch, const struct stored_snapshot *snapshot); /* Takes NULL too. */
/* Takes batch, and stops at its first error. done may be NULL, and runs at once if there is nothing to do. */
void batch_run(struct batch *batch, done_fn *done, void *arg);

/* Whether the manifest's objects must be renewed, if they are to last for the TTL from now. */
bool batch_renewal_is_due(const struct checkpoints *all, const struct manifest *manifest);
struct batch *batch_new_renewal(struct checkpoints *all, const char *space, const struct manifest *manifest);
