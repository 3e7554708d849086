/* Has a sandbox's backend take a snapshot of it, and stores that as objects for a checkpoint's manifest to name. */
#pragma once

#include "worker/checkpoint/stored_snapshot.h"
#include "worker/checkpoint/transfer.h"

struct snapshot_save;

/* The callee takes `stored`, and so answers for its objects. `files` is lent. After an error, both are NULL. */
typedef void snapshot_saved_fn(void *arg, struct stored_snapshot *stored, struct snapshot *files,
                               const struct error *err);

/* Uses the transfer only during this call. done runs once, never before this returns, and the save is then gone. */
struct snapshot_save *snapshot_save_start(const struct transfer *transfer, snapshot_saved_fn *done, void *arg);
void snapshot_save_abandon(struct snapshot_save *save); /* done never runs, and what has been stored is deleted. */
