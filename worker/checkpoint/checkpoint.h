/* Moves a session's state between its guest and the store. Knows nothing of Kafka or Redis. Loop thread only.
 *
 * A checkpoint is named by a uri and never changes. It may share objects with its base, and no object's name is ever
 * used again once a successor has dropped it. So retiring is safe however late it comes.
 *
 * A checkpoint may also have a snapshot of the whole sandbox, which is of the same job count, and lasts as long. */
#pragma once

#include "worker/sandbox/link.h"
#include "worker/store/store.h"

#define CHECKPOINT_URI_MAX_BYTES 1024
#define CHECKPOINT_LOST_MAX_BYTES 8192 /* Of `lost`, as JSON. */

struct checkpoints; /* What all transfers share. */
struct transfer;
struct snapshot_fetch;

/* Borrows all three. */
struct checkpoints *checkpoints_open(uv_loop_t *loop, const struct settings *settings, struct store *store);
void checkpoints_close(struct checkpoints *all); /* After every transfer has ended. */

struct transfer_order {
    const char *namespace;
    struct link *link; /* Ready. The transfer becomes its listener. */
    int64_t count;     /* Jobs that the guest has had: 0 to restore. It refuses any other, or while one runs. */
    const char *base;  /* What to restore. For a save, the session's last checkpoint, or NULL. */
    bool shared;       /* The save will serve several sessions, so no retiring may remove any of it. */
    bool snapshot;     /* The save adds one, if the backend can take it. If that fails, the save goes on without. */
    int64_t disk_mb, memory_mb; /* The session's, which bound its size. */
};

struct transfer_outcome {
    const char *uri; /* The base itself, if a save found no change. */
    json_t *lost;    /* After a restore: the names of the variables that did not come back. */
    bool snapshot;   /* After a save: the checkpoint has one. */
};

/* Runs once, in bounded time, never before the transfer's start returns, and the transfer is then gone. All is lent.
 * From a restore, ERROR_GONE means that the checkpoint is missing, corrupt or unusable; after any error the sandbox
 * must be discarded. From a save, ERROR_TRANSIENT means that the store or the guest did not answer. */
typedef void transfer_fn(void *arg, const struct transfer_outcome *outcome, const struct error *err);

/* Neither counts as a job, and both copy the order's text. A save leaves the guest's last result as it is, and may be
 * repeated on a new link. A job that comes during an abandoned save waits for it. */
struct transfer *checkpoint_save(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                 void *arg);
struct transfer *checkpoint_restore(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                    void *arg);
/* Has a save go on without its snapshot, unless that is stored already. Its callback does not run inside this call. */
void checkpoint_skip_snapshot(struct transfer *transfer);
/* Takes transfer, whose callback then never runs. Needed before its link is closed. */
void transfer_abandon(struct transfer *transfer);

/* Fetches a checkpoint's snapshot, for sandbox_spec.snapshot. done runs once, in bounded time, never before this
 * returns, and the fetch is then gone. ERROR_TRANSIENT means that the store did not answer. After any other error,
 * checkpoint_restore() may still work. */
struct snapshot_fetch *checkpoint_fetch_snapshot(struct checkpoints *all, const char *namespace, const char *uri,
                                                 snapshot_fn *done, void *arg);
void snapshot_fetch_abandon(struct snapshot_fetch *fetch); /* Takes fetch, whose callback then never runs. */

/* Says that a job has used the session without saving it, so that its checkpoint lasts for the TTL from now. */
void checkpoint_keep(struct checkpoints *all, const char *namespace, const char *uri);
/* Deletes, in the background, what `old` has and `successor` (which may be NULL) has not. What it misses expires. */
void checkpoint_retire(struct checkpoints *all, const char *namespace, const char *old, const char *successor);
