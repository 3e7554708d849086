/* What the worker has in use, and what it therefore has left for each namespace: slots (--concurrency), and room for
 * sandboxes. Room is the least of what --max-sandboxes, --total-memory-mb and the site's free memory allow. */
#pragma once

#include "worker/fleet/tenant.h"

/* The scheduler counts slots, and the modules that use the others report them. */
enum usage {
    USAGE_SLOTS,
    USAGE_SANDBOXES,
    USAGE_SPARES,
    USAGE_READY_SPARES,
    USAGE_RECLAIMABLE, /* Sandboxes that will end or may be ended: spares, sessionless jobs' and durable sessions'. */
    USAGE_RECLAIMABLE_MB, /* The sum of their memory limits. */
    USAGE_SUSPENDABLE,    /* Those of them that belong to durable sessions, and are idle. */
    USAGE_LIMITS_MB,      /* The sum of the sandboxes' memory limits. */
    USAGE_UNMEASURED_MB,  /* An allowance for sandboxes that are too new for the measure of free memory to show. */
    USAGE_OFFERS,
    USAGE_REPLY_BYTES,
    USAGE_COUNT,
};

/* The properties of a sandbox that decide where it can be created. The strings are borrowed. */
struct sandbox_kind {
    const char *backend, *image; /* image is NULL for the one that every worker has. */
    int64_t memory_mb;
    bool fits_spares;
};

struct room;

struct room *room_open(const struct context *context);
void room_close(struct room *room); /* Nothing may be in use. */

void room_count(struct room *room, const struct tenant *tenant, enum usage usage, int64_t change);
int64_t room_used(const struct room *room, const struct tenant *tenant, enum usage usage); /* NULL: all namespaces. */
int64_t room_allowance_mb(int64_t memory_mb); /* What a new sandbox with that limit adds to USAGE_UNMEASURED_MB. */

int64_t room_free_slots(const struct room *room, const struct tenant *tenant);
/* How many more such sandboxes fit now. */
int64_t room_left(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind);
/* The same, once the newest sandboxes have been measured. */
int64_t room_left_at_most(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind);
/* How many jobs could start at once that each need such a sandbox. 0 if the backend is unhealthy. */
int64_t room_vacancy(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind);
/* How many more could start if the namespace's idle durable sessions were suspended. */
int64_t room_vacancy_by_suspending(const struct room *room, const struct tenant *tenant);
/* Whether the backend is healthy, and such a sandbox fits or will fit without any session being closed. */
bool room_accepts(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind);
/* The largest memory limit of a sandbox that this worker accepts. */
int64_t room_largest_mb(const struct room *room, const struct tenant *tenant);
/* Whether ending a sandbox of `holder` would make room for `tenant`. It would not if the freed place is reserved for
 * the holder's namespace. */
bool room_may_reclaim(const struct room *room, const struct tenant *tenant, const struct tenant *holder);
/* Returns the command-line flag of the limit that leaves no room for such a sandbox. */
const char *room_shortage(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind);
