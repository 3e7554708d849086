/* One sandbox of the pool, from its creation through its link and its restore to its end. Only pool.c uses this, and
 * decides which sandboxes to make, lend and give up. */
#pragma once

#include <uthash.h>

#include "worker/fleet/capacity/pool.h"

/* In STAGE_OBSERVED the pool has only an observer's link, because a save has replaced its link as the owner. */
enum stage { STAGE_RESERVED, STAGE_CREATING, STAGE_LINKING, STAGE_RESTORING, STAGE_OBSERVED, STAGE_READY };

struct held_sandbox {
    struct pool *pool;
    enum stage stage;
    struct sandbox_ref ref; /* Only the id, until it is created. */
    struct sandbox_request request;
    struct link *link;
    struct transfer *restore;
    struct snapshot_fetch *fetch; /* A part of its creation. */
    char *lost; /* What the restore could not bring back, as JSON. NULL unless it has been restored. */
    struct borrower *borrower;
    bool bound;       /* Redis has given it to a session. */
    bool pooled;      /* It is one of the spares that wait for a job. */
    bool sessionless; /* It serves a job with no session. */
    bool closed;      /* Removed from pool->sandboxes. It is freed once its creation ends. */

    /* From its options. */
    char backend[sizeof((struct sandbox_ref){0}).backend];
    int64_t memory_mb;
    bool durable;

    /* The durable session that may be suspended to free this sandbox, or NULL. It is cleared when Redis refuses to
     * suspend the session, and set again by the next job. */
    char *session;
    int64_t suspending_until_ms; /* Until this time, the pool assumes that Redis is suspending the session. */
    int64_t used_at_ms;          /* When a job last returned it. */
    bool unmeasured;             /* The site's free memory may not show it yet. */
    int64_t ready_at_ms;
    int64_t counted[USAGE_OFFERS]; /* What the scheduler has been told of it. */
    struct held_sandbox *unmeasured_prev, *unmeasured_next, *spare_prev, *spare_next;
    UT_hash_handle hh;
};

struct pool {
    struct tenant *tenant;
    struct scheduler *scheduler;
    struct reaper *reaper;
    struct held_sandbox *sandboxes; /* By id. */
    struct held_sandbox *unmeasured, *spares;
    int64_t creating, refill_at_ms;
    int64_t extra_spares, shrink_at_ms; /* Wanted beyond --pool-size, because jobs found the pool empty. */
    bool lent_for_one_job; /* The latest new sandbox went to a sessionless job, so the next spare probably will too. */
};

/* Adds a sandbox to the pool. Pass a NULL id for a sandbox that is yet to be created, and an id is generated. */
struct held_sandbox *held_sandbox_open(struct pool *pool, const char *id, const char *options);
void held_sandbox_close(struct held_sandbox *sandbox);
void held_sandbox_fail(struct held_sandbox *sandbox, const struct error *err);

/* Tells the scheduler of a change in any of the fields that it counts. */
void held_sandbox_recount(struct held_sandbox *sandbox, bool exists);
struct site_capacity held_sandbox_site(const struct held_sandbox *sandbox);
void held_sandbox_set_measured(struct held_sandbox *sandbox);

void held_sandbox_lend(struct held_sandbox *sandbox, struct borrower *borrower);
void held_sandbox_lend_spare(struct held_sandbox *sandbox, struct borrower *borrower,
                             const struct sandbox_request *request);
void held_sandbox_end_loan(struct held_sandbox *sandbox);

/* Redis hears of the sandbox first, so that the sweep never takes it for an orphan. */
void held_sandbox_start_creation(struct held_sandbox *sandbox);
void held_sandbox_start_link(struct held_sandbox *sandbox, int64_t epoch);
/* A sandbox is restored before any session has it, so no session is ever half restored. False if there is no need. */
bool held_sandbox_start_restore(struct held_sandbox *sandbox);
