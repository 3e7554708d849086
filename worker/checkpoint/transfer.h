/* What a save (save.c) and a restore (restore.c) have in common: the frames to and from the guest, a deadline, and a
 * reference count that keeps the transfer's memory until its last call to the store has returned. */
#pragma once

#include "worker/checkpoint/batch.h"
#include "worker/checkpoint/manifest_cache.h"

struct transfer_kind {
    void (*begin)(struct transfer *transfer);
    void (*take_frame)(struct transfer *transfer, const json_t *frame);
    void (*wake)(struct transfer *transfer); /* After transfer_wake_in(). */
    void (*clean_up)(struct transfer *transfer);
    enum error_kind guest_failure; /* What the guest's own failure means to the caller. */
};

/* The first member of a zeroed allocation, which is freed once it has ended and nothing holds it. */
struct transfer {
    uv_timer_t timer;
    const struct transfer_kind *kind;
    struct checkpoints *all;
    struct transfer_order order; /* Use the copies of its strings below. */
    char *namespace, *space, *base;
    int64_t id, max_bytes, deadline_ms;
    unsigned holds;
    bool begun, ended;
    transfer_fn *done;
    void *arg;
};

struct transfer *transfer_start(struct transfer *transfer, const struct transfer_kind *kind, struct checkpoints *all,
                                const struct transfer_order *order, transfer_fn *done, void *arg);
void *transfer_hold(struct transfer *transfer);               /* For a call to the store. Returns transfer. */
bool transfer_release(struct transfer *transfer);             /* False if the transfer has ended; it may be freed. */
void transfer_send(struct transfer *transfer, json_t *frame); /* Takes frame. */
void transfer_wake_in(struct transfer *transfer, int64_t delay_ms);

/* Its memory lasts until the loop's next turn. */
void transfer_end(struct transfer *transfer, const struct transfer_outcome *outcome, const struct error *err);
PRINTF(3) void transfer_fail(struct transfer *transfer, enum error_kind kind, const char *format, ...);
