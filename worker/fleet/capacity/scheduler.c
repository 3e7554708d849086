#include "worker/fleet/capacity/scheduler.h"

#include <assert.h>

#include "common/base/clock.h"
#include "worker/fleet/redis/call.h"

#define MAX_OFFERS 32 /* The most that are under way at once, since each may bring a whole result back. */
/* The length of a ticket's first turn with NEED_EXCLUSIVE. Each later turn is twice as long, so that a job with much
 * output to transfer can finish. */
#define FIRST_TURN_MS 1000
#define MAX_TURN_DOUBLINGS 10
#define REPLIES_MAX_BYTES (8 * (int64_t)MIB)
/* A slot counts as near only if a tick frees this many more slots than there are waiting tickets. Fewer could all go to
 * long jobs. */
#define NEAR_SLOTS 8
#define SUSPEND_AFTER_MS 100 /* Long enough to hear of another worker's vacancy. */
#define RETURN_AFTER_MS 1000 /* A placed job that waits so long goes back, if another worker could start it. */

/* One namespace's part. */
struct share {
    const struct tenant *tenant;
    struct fair_users users;
    struct fair_queue waiting[NEED_SANDBOX];
    struct sandbox_queue *sandbox_queues;
    int64_t freed, freed_before; /* Slots that were given back in this tick, and in the last. */
};

struct ticket {
    struct fair_entry entry;
    struct scheduler *scheduler;
    struct share *share;
    const struct ticket_hooks *hooks;
    void *owner;
    enum need need;
    struct sandbox_queue *sandbox_queue; /* With NEED_SANDBOX. */
    int64_t waiting_since_ms;
    bool has_slot, away;
    unsigned exclusive_turns;
};

struct scheduler {
    const struct context *context;
    const struct scheduler_hooks *hooks;
    void *arg;
    struct room *room;
    struct ticket *exclusive; /* It has NEED_EXCLUSIVE. */
    int64_t turn_ends_at_ms;
    size_t share_count, next_share;
    struct share shares[];
};

#define FOR_SHARES(scheduler, each)                                                                                    \
    for (struct share *each = (struct share *)(scheduler)->shares;                                                     \
         (each) < (scheduler)->shares + (scheduler)->share_count; (each)++)

struct scheduler *scheduler_open(const struct tenant *tenants, const struct scheduler_hooks *hooks, void *arg) {
    const struct context *context = tenants->context;
    size_t count = context->settings->namespaces.count;
    struct scheduler *scheduler = memory_zeroed(sizeof *scheduler + count * sizeof(struct share));
    *scheduler = (struct scheduler){
        .context = context, .hooks = hooks, .arg = arg, .room = room_open(context), .share_count = count};
    for (size_t i = 0; i < count; i++)
        scheduler->shares[i].tenant = &tenants[i];
    return scheduler;
}

void scheduler_close(struct scheduler *scheduler) {
    FOR_SHARES (scheduler, share)
        while (share->sandbox_queues)
            sandbox_queue_close(&share->sandbox_queues, share->sandbox_queues);
    room_close(scheduler->room);
    free(scheduler);
}

const struct room *scheduler_room(const struct scheduler *scheduler) {
    return scheduler->room;
}

void scheduler_count(struct scheduler *scheduler, const struct tenant *tenant, enum usage usage, int64_t change) {
    room_count(scheduler->room, tenant, usage, change);
}

int64_t scheduler_used(const struct scheduler *scheduler, const struct tenant *tenant, enum usage usage) {
    return room_used(scheduler->room, tenant, usage);
}

struct sandbox_queue *scheduler_sandbox_queues(const struct scheduler *scheduler, const struct tenant *tenant) {
    return scheduler->shares[tenant->index].sandbox_queues;
}

int64_t scheduler_waiting(const struct scheduler *scheduler, const struct tenant *tenant, enum need need) {
    const struct share *share = &scheduler->shares[tenant->index];
    if (need != NEED_SANDBOX)
        return share->waiting[need].length;
    int64_t count = 0;
    for (const struct sandbox_queue *queue = share->sandbox_queues; queue; queue = queue->hh.next)
        count += queue->tickets.length;
    return count;
}

bool scheduler_slot_is_near(const struct scheduler *scheduler, const struct tenant *tenant) {
    const struct share *share = &scheduler->shares[tenant->index];
    int64_t waiting = share->waiting[NEED_SLOT].length + scheduler_waiting(scheduler, tenant, NEED_SANDBOX);
    return share->freed_before >= waiting + NEAR_SLOTS || share->freed >= waiting + NEAR_SLOTS;
}

static struct ticket *first_in(const struct fair_queue *queue) {
    return (struct ticket *)fair_queue_first(queue);
}

void scheduler_place_first(struct sandbox_queue *queue, const char *worker, const char *token) {
    struct ticket *ticket = first_in(&queue->tickets);
    ticket_stop_waiting(ticket);
    ticket->hooks->placed(ticket->owner, worker, token);
}

static bool can_offer(const struct share *share) {
    return share->tenant->joined && script_can_call(share->tenant);
}

static void grant(struct ticket *ticket) {
    ticket_stop_waiting(ticket);
    if (ticket->need != NEED_OFFER)
        ticket_take_slot(ticket);
    ticket->hooks->granted(ticket->owner);
}

/* Whether the queue lacks room that ending a sandbox would provide. False if room is short only because of the
 * allowance for unmeasured sandboxes. */
static bool would_gain_by_reclaiming(const struct sandbox_queue *queue) {
    return !sandbox_queue_has_room(queue) && !room_left_at_most(queue->room, queue->tenant, &queue->kind) &&
           room_accepts(queue->room, queue->tenant, &queue->kind);
}

static bool make_room(const struct scheduler *scheduler, const struct sandbox_queue *queue) {
    while (would_gain_by_reclaiming(queue) && scheduler->hooks->evict_spare(scheduler->arg, queue->tenant))
        continue;
    return sandbox_queue_has_room(queue);
}

/* Returns the namespace's first ticket that waits for a slot and could use it now. May evict spares to make room. */
static struct ticket *first_for_slot(const struct scheduler *scheduler, const struct share *share) {
    struct ticket *first = first_in(&share->waiting[NEED_SLOT]);
    for (const struct sandbox_queue *queue = share->sandbox_queues; queue; queue = queue->hh.next) {
        struct ticket *ticket = first_in(&queue->tickets);
        if (ticket && (!first || fair_entry_precedes(&ticket->entry, &first->entry)) && sandbox_queue_stays(queue) &&
            make_room(scheduler, queue))
            first = ticket;
    }
    return first;
}

/* Returns the next ticket to get a slot, from the namespace that uses the fewest slots. */
static struct ticket *next_for_slot(const struct scheduler *scheduler) {
    struct ticket *next = NULL;
    int64_t fewest = INT64_MAX;
    FOR_SHARES (scheduler, share) {
        int64_t used = room_used(scheduler->room, share->tenant, USAGE_SLOTS);
        bool may = used < fewest && can_offer(share) && room_free_slots(scheduler->room, share->tenant);
        struct ticket *first = may ? first_for_slot(scheduler, share) : NULL;
        if (first) {
            next = first;
            fewest = used;
        }
    }
    return next;
}

/* The namespaces take turns. */
static struct ticket *next_to_offer(struct scheduler *scheduler) {
    for (size_t i = 0; i < scheduler->share_count; i++) {
        const struct share *share = &scheduler->shares[scheduler->next_share++ % scheduler->share_count];
        if (share->waiting[NEED_OFFER].length && can_offer(share))
            return first_in(&share->waiting[NEED_OFFER]);
    }
    return NULL;
}

/* Compares each namespace's first ticket for NEED_EXCLUSIVE, and returns the ticket that has waited longest. */
static struct ticket *next_exclusive(const struct scheduler *scheduler) {
    struct ticket *next = NULL;
    FOR_SHARES (scheduler, share) {
        struct ticket *first = first_in(&share->waiting[NEED_EXCLUSIVE]);
        if (first && can_offer(share) && (!next || first->waiting_since_ms < next->waiting_since_ms))
            next = first;
    }
    return next;
}

static void grant_exclusive(struct scheduler *scheduler, struct ticket *ticket) {
    scheduler->exclusive = ticket;
    scheduler->turn_ends_at_ms = clock_steady_ms() + ((int64_t)FIRST_TURN_MS << ticket->exclusive_turns);
    ticket->exclusive_turns += ticket->exclusive_turns < MAX_TURN_DOUBLINGS;
    ticket->entry.serial = 0; /* Its next wait is at the back. */
    grant(ticket);
}

static bool has_memory_for_replies(const struct scheduler *scheduler) {
    return room_used(scheduler->room, NULL, USAGE_REPLY_BYTES) < REPLIES_MAX_BYTES;
}

void scheduler_run(struct scheduler *scheduler) {
    if (scheduler->context->stopped || scheduler->context->leaving)
        return;
    struct ticket *ticket = scheduler->exclusive ? NULL : next_exclusive(scheduler);
    if (ticket)
        grant_exclusive(scheduler, ticket);
    while (has_memory_for_replies(scheduler) && (ticket = next_for_slot(scheduler)))
        grant(ticket);
    while (room_used(scheduler->room, NULL, USAGE_OFFERS) < MAX_OFFERS && has_memory_for_replies(scheduler) &&
           (ticket = next_to_offer(scheduler)))
        grant(ticket);
    scheduler->hooks->ran(scheduler->arg);
}

static enum wait_status status_of(const struct ticket *ticket) {
    const struct sandbox_queue *queue = ticket->sandbox_queue;
    int64_t now_ms = clock_steady_ms(), waited_ms = now_ms - ticket->waiting_since_ms;
    int64_t timeout_ms = ticket->scheduler->context->settings->slot_timeout_ms;
    if (!queue)
        return WAIT_GOES_ON;
    if (!queue->placed)
        return queue->asked && waited_ms >= timeout_ms && now_ms - queue->accepted_at_ms > timeout_ms ? WAIT_TIMED_OUT
                                                                                                      : WAIT_GOES_ON;
    bool vacant = queue->best.with_image > 0 || queue->best.without_image > 0;
    return !queue->accepted_here || (vacant && waited_ms >= RETURN_AFTER_MS) ? WAIT_RETURN_JOB : WAIT_GOES_ON;
}

static void tell_status(struct fair_entry *entry) {
    struct ticket *ticket = (struct ticket *)entry;
    const struct sandbox_queue *queue = ticket->sandbox_queue;
    enum wait_status status = status_of(ticket);
    ticket->hooks->still_waiting(ticket->owner, status,
                                 status == WAIT_TIMED_OUT ? room_shortage(queue->room, queue->tenant, &queue->kind)
                                                          : NULL);
}

static void retry_permit(struct fair_entry *entry) {
    if (!entry)
        return;
    ticket_stop_waiting((struct ticket *)entry);
    ticket_wait((struct ticket *)entry, NEED_OFFER);
}

/* How many of the queue's jobs lack nothing but room, here and on every other worker. */
static int64_t count_short_of_room(const struct sandbox_queue *queue) {
    const struct ticket *first = first_in(&queue->tickets);
    if (!first || clock_steady_ms() - first->waiting_since_ms < SUSPEND_AFTER_MS || !sandbox_queue_stays(queue) ||
        !would_gain_by_reclaiming(queue))
        return 0;
    int64_t slots = room_free_slots(queue->room, queue->tenant);
    return slots < queue->tickets.length ? slots : queue->tickets.length;
}

static void tick_sandbox_queues(struct scheduler *scheduler, struct share *share) {
    int64_t short_of_room = 0;
    struct sandbox_queue *queue, *next;
    HASH_ITER (hh, share->sandbox_queues, queue, next) {
        if (!queue->tickets.length) {
            sandbox_queue_close(&share->sandbox_queues, queue);
            continue;
        }
        queue->accepted_here = !can_offer(share) || room_accepts(scheduler->room, share->tenant, &queue->kind);
        if (queue->accepted_here || queue->accepted_elsewhere)
            queue->accepted_at_ms = clock_steady_ms();
        queue->must_ask = true;
        fair_queue_visit(&queue->tickets, false, tell_status);
        int64_t count = count_short_of_room(queue);
        short_of_room = count > short_of_room ? count : short_of_room;
    }
    if (short_of_room && can_offer(share))
        scheduler->hooks->suspend_idle(scheduler->arg, share->tenant, short_of_room);
}

void scheduler_tick(struct scheduler *scheduler, const struct tenant *tenant) {
    struct share *share = &scheduler->shares[tenant->index];
    share->freed_before = share->freed;
    share->freed = 0;
    struct ticket *exclusive = scheduler->exclusive;
    if (exclusive && clock_steady_ms() >= scheduler->turn_ends_at_ms && next_exclusive(scheduler))
        exclusive->hooks->turn_over(exclusive->owner);
    fair_queue_visit(&share->waiting[NEED_SLOT], false, tell_status);
    for (enum need need = NEED_JOB_PERMIT; need <= NEED_SANDBOX_PERMIT; need++) {
        fair_queue_visit(&share->waiting[need], false, tell_status);
        if (can_offer(share)) /* Another worker may have freed a permit. */
            fair_queue_visit(&share->waiting[need], true, retry_permit);
    }
    tick_sandbox_queues(scheduler, share);
}

struct ticket *ticket_open(struct scheduler *scheduler, const struct tenant *tenant, const char *user,
                           const struct ticket_hooks *hooks, void *owner) {
    struct ticket *ticket = memory_zeroed(sizeof *ticket);
    *ticket = (struct ticket){
        .scheduler = scheduler, .share = &scheduler->shares[tenant->index], .hooks = hooks, .owner = owner};
    fair_entry_open(&ticket->share->users, &ticket->entry, user ? user : "");
    return ticket;
}

static struct fair_queue *queue_of(const struct ticket *ticket) {
    return ticket->sandbox_queue ? &ticket->sandbox_queue->tickets : &ticket->share->waiting[ticket->need];
}

void ticket_wait(struct ticket *ticket, enum need need) {
    assert((need == NEED_SANDBOX) == (ticket->sandbox_queue != NULL));
    ticket->need = need;
    ticket->waiting_since_ms = clock_steady_ms();
    fair_queue_add(&ticket->share->users, queue_of(ticket), &ticket->entry);
}

void ticket_wait_for_sandbox(struct ticket *ticket, const struct sandbox_kind *kind, bool placed) {
    struct share *share = ticket->share;
    ticket->sandbox_queue =
        sandbox_queue_of(&share->sandbox_queues, ticket->scheduler->room, share->tenant, kind, placed);
    ticket_wait(ticket, NEED_SANDBOX);
}

void ticket_stop_waiting(struct ticket *ticket) {
    if (ticket->entry.line)
        fair_queue_remove(queue_of(ticket), &ticket->entry);
    ticket->sandbox_queue = NULL;
}

static void set_slot(struct ticket *ticket, bool has_slot) {
    int change = has_slot - ticket->has_slot;
    ticket->has_slot = has_slot;
    if (!change)
        return;
    ticket->share->freed += !has_slot;
    room_count(ticket->scheduler->room, ticket->share->tenant, USAGE_SLOTS, change);
    fair_user_add_held(&ticket->share->users, ticket->entry.user, change);
}

void ticket_take_slot(struct ticket *ticket) {
    set_slot(ticket, true);
}

void ticket_lend_slot(struct ticket *ticket) {
    set_slot(ticket, false);
}

void ticket_release_slot(struct ticket *ticket) {
    set_slot(ticket, false);
    if (ticket->scheduler->exclusive == ticket)
        ticket->scheduler->exclusive = NULL;
}

void ticket_set_away(struct ticket *ticket, bool away) {
    if (away != ticket->away)
        fair_user_add_held(&ticket->share->users, ticket->entry.user, away - ticket->away);
    ticket->away = away;
}

void ticket_retry_permits(struct ticket *ticket) {
    for (enum need need = NEED_JOB_PERMIT; need <= NEED_SANDBOX_PERMIT; need++)
        retry_permit(fair_queue_first_of(&ticket->share->waiting[need], ticket->entry.user));
}

bool ticket_has_slot(const struct ticket *ticket) {
    return ticket->has_slot;
}

bool ticket_is_exclusive(const struct ticket *ticket) {
    return ticket->scheduler->exclusive == ticket;
}

void ticket_close(struct ticket *ticket) {
    assert(!ticket->has_slot && ticket->scheduler->exclusive != ticket);
    ticket_set_away(ticket, false);
    fair_entry_close(&ticket->share->users, &ticket->entry);
    free(ticket);
}
