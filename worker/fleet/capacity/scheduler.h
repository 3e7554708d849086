/* Decides which waiting job goes next. It shares the worker's slots (--concurrency) and its room for sandboxes
 * (--max-sandboxes) among the namespaces, and limits how many offers and unsent replies are in memory at once.
 *
 * A job holds a ticket and says what it waits for. The scheduler knows nothing else of it, and answers through hooks.
 */
#pragma once

#include "worker/fleet/tenant.h"

struct scheduler;
struct ticket;

enum need {
    NEED_OFFER,     /* Permission to call the offer script. */
    NEED_ROOM,      /* Room for one more sandbox. */
    NEED_SLOT,      /* The ticket holds the slot once it is granted. */
    NEED_EXCLUSIVE, /* A slot that only one ticket has at a time, for a job's last attempt. Other jobs run beside it. */
    NEED_COUNT,
};

/* What the worker has in use. The scheduler counts slots, and the modules that use the others report them. */
enum usage {
    USAGE_SLOTS,
    USAGE_SANDBOXES,
    USAGE_SESSIONLESS_SANDBOXES, /* Each frees its room when its job ends. */
    USAGE_OFFERS,
    USAGE_REPLY_BYTES,
    USAGE_COUNT,
};

/* They run only inside scheduler_run() and scheduler_tick(). */
struct ticket_hooks {
    void (*granted)(void *owner, enum need need); /* The ticket no longer waits. */
    bool (*take_spare)(void *owner);              /* True if it took a sandbox from the pool, and so needs no room. */
    /* On each tick, for a ticket that waits for room or a slot. `starved`: no room came free for --slot-timeout. */
    void (*still_waiting)(void *owner, bool starved);
    /* On each tick, once it has had NEED_EXCLUSIVE for its turn and another ticket waits for that. */
    void (*turn_over)(void *owner);
};

/* Borrows all. There is a tenant for each namespace. evict_spare should close one of the pool's sandboxes. */
struct scheduler *scheduler_open(const struct tenant *tenants, void (*evict_spare)(void *arg), void *arg);
/* Grants whatever can be granted. Every callback that enters the fleet calls it last. It ends no job. */
void scheduler_run(struct scheduler *scheduler);
void scheduler_tick(struct scheduler *scheduler, const struct tenant *tenant);
void scheduler_close(struct scheduler *scheduler);

void scheduler_count(struct scheduler *scheduler, const struct tenant *tenant, enum usage usage, int64_t change);
int64_t scheduler_used(const struct scheduler *scheduler, const struct tenant *tenant, enum usage usage);
/* Whether the tenant could have a slot, or room, now and without overtaking a job that waits for it. */
bool scheduler_has_free(const struct scheduler *scheduler, const struct tenant *tenant, enum need need);

struct ticket *ticket_open(struct scheduler *scheduler, const struct tenant *tenant, const struct ticket_hooks *hooks,
                           void *owner);
void ticket_wait(struct ticket *ticket, enum need need); /* It must not be waiting already. */
void ticket_stop_waiting(struct ticket *ticket);         /* Idempotent, as are the next two. */
void ticket_take_slot(struct ticket *ticket);            /* Even past the limit: an adopted job runs already. */
void ticket_release_slot(struct ticket *ticket);
bool ticket_has_slot(const struct ticket *ticket);
bool ticket_is_exclusive(const struct ticket *ticket); /* It has been granted NEED_EXCLUSIVE, and holds that slot. */
void ticket_close(struct ticket *ticket);              /* It must neither wait nor hold a slot. */
