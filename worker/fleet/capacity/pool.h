/* The sandboxes that this worker has a link to, or is creating, for one namespace. A sandbox is a spare until Redis
 * binds it to a session, and the pool keeps --pool-size spares ready. A job borrows one sandbox at a time: either a
 * spare to offer to Redis, or the bound one that Redis told it to run in. */
#pragma once

#include "worker/fleet/capacity/scheduler.h"
#include "worker/fleet/upkeep/reaper.h"

struct pool;

/* These hooks never run inside a pool call for the same borrower. After either failure the borrower has no sandbox. */
struct borrower_hooks {
    void (*ready)(void *owner);
    void (*failed)(void *owner, const struct error *err);         /* It could not be created, or its link broke. */
    void (*restore_failed)(void *owner, const struct error *err); /* ERROR_GONE: the checkpoint is unusable. */
};

/* A member of the job's own struct. It must have returned its sandbox before it is freed. */
struct borrower {
    struct pool *pool;
    const struct borrower_hooks *hooks;
    void *owner;
    const char *session; /* The name of its Redis key. */
    bool sessionless;
    /* Only the pool sets these. */
    struct held_sandbox *sandbox;
    int failed_snapshots; /* Restores that failed in a way that might not recur. */
};

/* What a job needs of a new sandbox. The pool copies it. */
struct sandbox_request {
    char *options;    /* As Redis stores them. */
    char *checkpoint; /* To restore, or NULL. */
    bool snapshot;    /* The checkpoint has a snapshot, which is to be tried first. */
    json_t *stated;   /* The job's own `sandbox` map, or NULL. */
};

struct pool *pool_open(struct tenant *tenant, struct scheduler *scheduler, struct reaper *reaper); /* Borrows all. */
void pool_tick(struct pool *pool); /* Creates spares, or in a drain discards them. */
void pool_close(struct pool *pool);

/* The kind borrows from *options, which the caller must release if it is set. */
struct sandbox_kind pool_kind_of(const struct pool *pool, const struct sandbox_request *request, json_t **options);
/* Lends a ready spare or else creates one, for which there must be room, and restores it if need be. True if there is
 * nothing to wait for; otherwise a hook follows. */
bool pool_provide(struct borrower *borrower, const struct sandbox_request *request);
json_t *pool_describe_spare(const struct borrower *borrower); /* For the offer script, or NULL if it has none ready. */

/* The ref of a bound sandbox that the pool holds, which saves parsing it for each job, or NULL. */
const struct sandbox_ref *pool_find_ref(const struct pool *pool, const char *id);
struct link *pool_find_link(const struct pool *pool, const char *id); /* NULL unless it has one that is ready. */
/* Lends a sandbox that Redis has bound to the job's session. True if its link is ready; otherwise a hook follows. */
bool pool_attach(struct borrower *borrower, const struct sandbox_ref *ref, const json_t *options, int64_t epoch);
struct link *pool_link(const struct borrower *borrower);

void pool_return(struct borrower *borrower);     /* A bound sandbox stays linked; a spare is discarded. Idempotent. */
void pool_disconnect(struct borrower *borrower); /* The same, but a bound sandbox's link is closed too. */

void pool_forget_destroyed(struct pool *pool, const char *id);
void pool_disconnect_all(struct pool *pool, const struct error *why); /* Each borrower is told that it failed. */
void pool_destroy_all(struct pool *pool);                             /* For the embedded stack, with nothing lent. */
bool pool_evict_spare(struct pool *pool);                             /* False if it has none ready. */
void pool_discard_spare(struct pool *pool, const char *id); /* Does nothing unless the sandbox is an unused spare. */
/* Asks Redis to suspend idle durable sessions, the longest idle first, until `count` suspensions are under way. Returns
 * the number under way. */
int64_t pool_suspend_idle(struct pool *pool, int64_t count);
bool pool_is_creating(const struct pool *pool);
