#include "worker/fleet/capacity/scheduler.h"

#include <assert.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "worker/fleet/redis/call.h"

#define MAX_OFFERS 32 /* Each may bring a whole result back. */
/* A ticket's turns with NEED_EXCLUSIVE double, so that a job which needs long to hand over its output gets that long.
 */
#define FIRST_TURN_MS 1000
#define MAX_TURN_DOUBLINGS 10
#define REPLIES_MAX_BYTES (8 * (int64_t)MIB)

/* One namespace's part. */
struct share {
    const struct tenant *tenant;
    int64_t used[USAGE_COUNT];
    struct ticket *waiting[NEED_COUNT];
    int64_t room_granted_at_ms;
};

struct ticket {
    struct scheduler *scheduler;
    struct share *share;
    const struct ticket_hooks *hooks;
    void *owner;
    bool waiting, has_slot;
    enum need need;
    int64_t waiting_since_ms;
    unsigned exclusive_turns;
    struct ticket *prev, *next;
};

struct scheduler {
    const struct context *context;
    void (*evict_spare)(void *arg);
    void *arg;
    int64_t used[USAGE_COUNT];
    struct ticket *exclusive; /* It has NEED_EXCLUSIVE. */
    int64_t turn_ends_at_ms;
    size_t share_count, next_share;
    struct share shares[];
};

#define FOR_SHARES(scheduler, each)                                                                                    \
    for (struct share *each = (struct share *)(scheduler)->shares;                                                     \
         (each) < (scheduler)->shares + (scheduler)->share_count; (each)++)

struct scheduler *scheduler_open(const struct tenant *tenants, void (*evict_spare)(void *arg), void *arg) {
    size_t count = tenants->context->settings->namespaces.count;
    struct scheduler *scheduler = memory_zeroed(sizeof *scheduler + count * sizeof(struct share));
    *scheduler =
        (struct scheduler){.context = tenants->context, .evict_spare = evict_spare, .arg = arg, .share_count = count};
    for (size_t i = 0; i < count; i++)
        scheduler->shares[i].tenant = &tenants[i];
    return scheduler;
}

void scheduler_close(struct scheduler *scheduler) {
    for (enum usage usage = 0; usage < USAGE_COUNT; usage++)
        assert(scheduler->used[usage] == 0);
    free(scheduler);
}

void scheduler_count(struct scheduler *scheduler, const struct tenant *tenant, enum usage usage, int64_t change) {
    scheduler->shares[tenant->index].used[usage] += change;
    scheduler->used[usage] += change;
    assert(scheduler->shares[tenant->index].used[usage] >= 0);
}

int64_t scheduler_used(const struct scheduler *scheduler, const struct tenant *tenant, enum usage usage) {
    return scheduler->shares[tenant->index].used[usage];
}

static enum usage usage_of(enum need need) {
    assert(need == NEED_SLOT || need == NEED_ROOM);
    return need == NEED_SLOT ? USAGE_SLOTS : USAGE_SANDBOXES;
}

/* Half of each limit is reserved for the namespaces in equal parts, so that one's batch cannot starve another. */
static bool may_take(const struct scheduler *scheduler, const struct share *share, enum need need) {
    const struct settings *settings = scheduler->context->settings;
    enum usage usage = usage_of(need);
    int64_t limit = need == NEED_SLOT ? settings->concurrency : settings->max_sandboxes;
    int64_t count = (int64_t)scheduler->share_count, part = (limit / 2 + count - 1) / count, reserved = 0;
    FOR_SHARES (scheduler, other)
        if (other != share && other->used[usage] < part)
            reserved += part - other->used[usage];
    return limit - scheduler->used[usage] > (share->used[usage] < part ? 0 : reserved);
}

bool scheduler_has_free(const struct scheduler *scheduler, const struct tenant *tenant, enum need need) {
    const struct share *share = &scheduler->shares[tenant->index];
    return !share->waiting[need] && may_take(scheduler, share, need);
}

static bool can_offer(const struct share *share) {
    return share->tenant->joined && script_can_call(share->tenant);
}

static void grant(struct ticket *ticket) {
    enum need need = ticket->need;
    ticket_stop_waiting(ticket);
    if (need == NEED_SLOT || need == NEED_EXCLUSIVE)
        ticket_take_slot(ticket);
    ticket->hooks->granted(ticket->owner, need);
}

/* The first waiting ticket of the namespace that uses least. */
static struct ticket *next_in_line(const struct scheduler *scheduler, enum need need) {
    const struct share *least = NULL;
    FOR_SHARES (scheduler, share)
        if (share->waiting[need] && can_offer(share) && may_take(scheduler, share, need) &&
            (!least || share->used[usage_of(need)] < least->used[usage_of(need)]))
            least = share;
    return least ? least->waiting[need] : NULL;
}

/* The namespaces take turns. */
static struct ticket *next_to_offer(struct scheduler *scheduler) {
    for (size_t i = 0; i < scheduler->share_count; i++) {
        const struct share *share = &scheduler->shares[scheduler->next_share++ % scheduler->share_count];
        if (share->waiting[NEED_OFFER] && can_offer(share))
            return share->waiting[NEED_OFFER];
    }
    return NULL;
}

static void grant_room(struct scheduler *scheduler) {
    struct ticket *ticket;
    FOR_SHARES (scheduler, share) {
        while ((ticket = share->waiting[NEED_ROOM]) && ticket->hooks->take_spare(ticket->owner))
            grant(ticket);
        if (ticket && !may_take(scheduler, share, NEED_ROOM))
            scheduler->evict_spare(scheduler->arg);
    }
    while ((ticket = next_in_line(scheduler, NEED_ROOM))) {
        ticket->share->room_granted_at_ms = clock_steady_ms();
        grant(ticket);
    }
}

/* The one that has waited longest. */
static struct ticket *next_exclusive(const struct scheduler *scheduler) {
    struct ticket *next = NULL;
    FOR_SHARES (scheduler, share) {
        struct ticket *first = share->waiting[NEED_EXCLUSIVE];
        if (first && can_offer(share) && (!next || first->waiting_since_ms < next->waiting_since_ms))
            next = first;
    }
    return next;
}

static void grant_exclusive(struct scheduler *scheduler, struct ticket *ticket) {
    scheduler->exclusive = ticket;
    scheduler->turn_ends_at_ms = clock_steady_ms() + ((int64_t)FIRST_TURN_MS << ticket->exclusive_turns);
    ticket->exclusive_turns += ticket->exclusive_turns < MAX_TURN_DOUBLINGS;
    grant(ticket);
}

static bool has_memory_for_replies(const struct scheduler *scheduler) {
    return scheduler->used[USAGE_REPLY_BYTES] < REPLIES_MAX_BYTES;
}

void scheduler_run(struct scheduler *scheduler) {
    if (scheduler->context->stopped || scheduler->context->leaving)
        return;
    grant_room(scheduler);
    struct ticket *ticket = scheduler->exclusive ? NULL : next_exclusive(scheduler);
    if (ticket)
        grant_exclusive(scheduler, ticket);
    while (has_memory_for_replies(scheduler) && (ticket = next_in_line(scheduler, NEED_SLOT)))
        grant(ticket);
    while (scheduler->used[USAGE_OFFERS] < MAX_OFFERS && has_memory_for_replies(scheduler) &&
           (ticket = next_to_offer(scheduler)))
        grant(ticket);
}

/* The wait for room is counted only while no room is granted, since a long queue of short jobs is no fault. */
static bool is_starved(const struct ticket *ticket) {
    int64_t since_ms = ticket->share->room_granted_at_ms;
    since_ms = since_ms > ticket->waiting_since_ms ? since_ms : ticket->waiting_since_ms;
    return ticket->need == NEED_ROOM &&
           clock_steady_ms() - since_ms >= ticket->scheduler->context->settings->slot_timeout_ms;
}

void scheduler_tick(struct scheduler *scheduler, const struct tenant *tenant) {
    struct share *share = &scheduler->shares[tenant->index];
    if (scheduler->used[USAGE_SESSIONLESS_SANDBOXES] || !can_offer(share))
        share->room_granted_at_ms = clock_steady_ms();
    struct ticket *exclusive = scheduler->exclusive;
    if (exclusive && clock_steady_ms() >= scheduler->turn_ends_at_ms && next_exclusive(scheduler))
        exclusive->hooks->turn_over(exclusive->owner);
    static const enum need watched[] = {NEED_SLOT, NEED_ROOM};
    for (size_t i = 0; i < COUNT_OF(watched); i++) {
        struct ticket *ticket, *next;
        DL_FOREACH_SAFE (share->waiting[watched[i]], ticket, next)
            ticket->hooks->still_waiting(ticket->owner, is_starved(ticket));
    }
}

struct ticket *ticket_open(struct scheduler *scheduler, const struct tenant *tenant, const struct ticket_hooks *hooks,
                           void *owner) {
    struct ticket *ticket = memory_zeroed(sizeof *ticket);
    *ticket = (struct ticket){
        .scheduler = scheduler, .share = &scheduler->shares[tenant->index], .hooks = hooks, .owner = owner};
    return ticket;
}

void ticket_wait(struct ticket *ticket, enum need need) {
    assert(!ticket->waiting);
    ticket->waiting = true;
    ticket->need = need;
    ticket->waiting_since_ms = clock_steady_ms();
    DL_APPEND(ticket->share->waiting[need], ticket);
}

void ticket_stop_waiting(struct ticket *ticket) {
    if (ticket->waiting)
        DL_DELETE(ticket->share->waiting[ticket->need], ticket);
    ticket->waiting = false;
}

void ticket_take_slot(struct ticket *ticket) {
    if (!ticket->has_slot)
        scheduler_count(ticket->scheduler, ticket->share->tenant, USAGE_SLOTS, 1);
    ticket->has_slot = true;
}

void ticket_release_slot(struct ticket *ticket) {
    if (ticket->has_slot)
        scheduler_count(ticket->scheduler, ticket->share->tenant, USAGE_SLOTS, -1);
    ticket->has_slot = false;
    if (ticket->scheduler->exclusive == ticket)
        ticket->scheduler->exclusive = NULL;
}

bool ticket_has_slot(const struct ticket *ticket) {
    return ticket->has_slot;
}

bool ticket_is_exclusive(const struct ticket *ticket) {
    return ticket->scheduler->exclusive == ticket;
}

void ticket_close(struct ticket *ticket) {
    assert(!ticket->waiting && !ticket->has_slot && ticket->scheduler->exclusive != ticket);
    free(ticket);
}
