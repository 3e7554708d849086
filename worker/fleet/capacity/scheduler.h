/* Decides which waiting job goes next. It shares what room.h says is free among the namespaces, and within each among
 * its users, and limits how many offers and unsent replies are in memory at once.
 *
 * A job holds a ticket and says what it waits for. The scheduler knows nothing else of it, and answers through hooks.
 */
#pragma once

#include "worker/fleet/capacity/sandbox_queue.h"

struct scheduler;
struct ticket;

enum need {
    NEED_OFFER,      /* Permission to call the offer script. */
    NEED_SLOT,       /* The ticket holds the slot once it is granted. */
    NEED_EXCLUSIVE,  /* A slot that only one ticket has at a time, for a job's last attempt. Others run beside it. */
    NEED_JOB_PERMIT, /* The user is at --user-concurrency. The grant only lets the job ask Redis again. */
    NEED_SANDBOX_PERMIT, /* Likewise, for --user-sandboxes. */
    NEED_SANDBOX,        /* A slot, and with it a spare or the room for a new sandbox. */
};

/* How a wait stands. */
enum wait_status {
    WAIT_GOES_ON,
    WAIT_RETURN_JOB, /* It was placed on this worker, and should go back to its reader. */
    WAIT_TIMED_OUT,  /* No worker has accepted its sandbox for --slot-timeout. */
};

struct ticket_hooks {
    void (*granted)(void *owner); /* The ticket no longer waits. With NEED_SANDBOX, the owner must take its room now. */
    /* Called instead of `granted` when another worker should run the job. */
    void (*placed)(void *owner, const char *worker, const char *token);
    /* On each tick, for a ticket that waits for a slot, a sandbox or a permit. `limit` is a flag, for WAIT_TIMED_OUT.
     */
    void (*still_waiting)(void *owner, enum wait_status status, const char *limit);
    /* Called on each tick once the ticket's turn with NEED_EXCLUSIVE is over, if another ticket waits for a turn. */
    void (*turn_over)(void *owner);
};

struct scheduler_hooks {
    /* Closes a ready spare whose room the tenant can use. False if there is none. */
    bool (*evict_spare)(void *arg, const struct tenant *tenant);
    /* Starts suspending idle durable sessions until `count` suspensions are under way, to make room for the tenant. */
    void (*suspend_idle)(void *arg, const struct tenant *tenant, int64_t count);
    void (*ran)(void *arg); /* Ends each scheduler_run(), so that placement can look at what still waits. */
};

/* Borrows all. There is a tenant for each namespace. */
struct scheduler *scheduler_open(const struct tenant *tenants, const struct scheduler_hooks *hooks, void *arg);
/* Grants whatever can be granted. Every callback that enters the fleet calls it last. It ends no job. */
void scheduler_run(struct scheduler *scheduler);
void scheduler_tick(struct scheduler *scheduler, const struct tenant *tenant);
void scheduler_close(struct scheduler *scheduler);

const struct room *scheduler_room(const struct scheduler *scheduler);
void scheduler_count(struct scheduler *scheduler, const struct tenant *tenant, enum usage usage, int64_t change);
int64_t scheduler_used(const struct scheduler *scheduler, const struct tenant *tenant, enum usage usage);
int64_t scheduler_waiting(const struct scheduler *scheduler, const struct tenant *tenant, enum need need);
/* Whether slots come free so fast that one more ticket would get one within a tick. */
bool scheduler_slot_is_near(const struct scheduler *scheduler, const struct tenant *tenant);

/* For placement.c. The queues are lent until the next tick. */
struct sandbox_queue *scheduler_sandbox_queues(const struct scheduler *scheduler, const struct tenant *tenant);
/* Sends the queue's first job to that worker. The queue must not be empty. */
void scheduler_place_first(struct sandbox_queue *queue, const char *worker, const char *token);

/* Copies user, which may be NULL. */
struct ticket *ticket_open(struct scheduler *scheduler, const struct tenant *tenant, const char *user,
                           const struct ticket_hooks *hooks, void *owner);
void ticket_wait(struct ticket *ticket, enum need need); /* It must not be waiting already. Not for NEED_SANDBOX. */
/* `placed`: another worker has placed the job here, so it is not placed again. */
void ticket_wait_for_sandbox(struct ticket *ticket, const struct sandbox_kind *kind, bool placed);
void ticket_stop_waiting(struct ticket *ticket); /* Idempotent, as are the next four. */
void ticket_take_slot(struct ticket *ticket);    /* Even past the limit: an adopted job runs already. */
void ticket_release_slot(struct ticket *ticket);
/* Frees the slot until ticket_take_slot(). Unlike ticket_release_slot(), it keeps a grant of NEED_EXCLUSIVE. */
void ticket_lend_slot(struct ticket *ticket);
void ticket_set_away(struct ticket *ticket, bool away); /* Its job counts for its user while another worker has it. */
void ticket_retry_permits(struct ticket *ticket);       /* Call when one of the user's permits may have come free. */
bool ticket_has_slot(const struct ticket *ticket);
bool ticket_is_exclusive(const struct ticket *ticket); /* It has been granted NEED_EXCLUSIVE. */
void ticket_close(struct ticket *ticket);              /* It must neither wait nor hold a slot. */
