#include "worker/fleet/capacity/room.h"

#include <assert.h>

/* The memory that a new sandbox is assumed to use. --memory-headroom-mb covers sandboxes that use more. */
#define NEW_SANDBOX_MB 64
#define UNLIMITED INT32_MAX

struct room {
    const struct context *context;
    int64_t total[USAGE_COUNT];
    size_t count;
    int64_t shares[][USAGE_COUNT]; /* By namespace. */
};

struct room *room_open(const struct context *context) {
    size_t count = context->settings->namespaces.count;
    struct room *room = memory_zeroed(sizeof *room + count * sizeof room->shares[0]);
    *room = (struct room){.context = context, .count = count};
    return room;
}

void room_close(struct room *room) {
    for (enum usage usage = 0; usage < USAGE_COUNT; usage++)
        assert(room->total[usage] == 0);
    free(room);
}

void room_count(struct room *room, const struct tenant *tenant, enum usage usage, int64_t change) {
    room->shares[tenant->index][usage] += change;
    room->total[usage] += change;
    assert(room->shares[tenant->index][usage] >= 0);
}

int64_t room_used(const struct room *room, const struct tenant *tenant, enum usage usage) {
    return tenant ? room->shares[tenant->index][usage] : room->total[usage];
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

int64_t room_allowance_mb(int64_t memory_mb) {
    return least(memory_mb, NEW_SANDBOX_MB);
}

/* Half of each limit is reserved for the namespaces in equal parts, so that a batch of jobs in one namespace cannot
 * starve another namespace. */
static int64_t reserved_part(const struct room *room, int64_t limit) {
    return (limit / 2 + (int64_t)room->count - 1) / (int64_t)room->count;
}

static int64_t left_of(const struct room *room, const struct tenant *tenant, enum usage usage, int64_t limit) {
    int64_t part = reserved_part(room, limit), unused = limit - room->total[usage], for_others = 0;
    for (size_t i = 0; i < room->count; i++)
        for_others += i == tenant->index ? 0 : most(part - room->shares[i][usage], 0);
    return most(most(unused - for_others, least(unused, part - room->shares[tenant->index][usage])), 0);
}

int64_t room_free_slots(const struct room *room, const struct tenant *tenant) {
    return left_of(room, tenant, USAGE_SLOTS, room->context->settings->concurrency);
}

static int64_t left_by_count(const struct room *room, const struct tenant *tenant) {
    return left_of(room, tenant, USAGE_SANDBOXES, room->context->settings->max_sandboxes);
}

static int64_t unpromised_mb(const struct room *room) {
    int64_t cap_mb = room->context->settings->total_memory_mb;
    return cap_mb ? most(cap_mb - room->total[USAGE_LIMITS_MB], 0) : UNLIMITED;
}

static struct site_capacity site_of(const struct room *room, const struct sandbox_kind *kind) {
    return sandboxes_capacity(room->context->io.sandboxes, kind->backend);
}

static int64_t left_by_memory(const struct room *room, const struct sandbox_kind *kind, int64_t unmeasured_mb) {
    int64_t free_mb = site_of(room, kind).free_mb;
    if (free_mb < 0)
        return UNLIMITED;
    int64_t usable_mb = free_mb - room->context->settings->memory_headroom_mb - unmeasured_mb;
    return most(usable_mb / room_allowance_mb(kind->memory_mb), 0);
}

int64_t room_left_at_most(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind) {
    return least(least(left_by_count(room, tenant), unpromised_mb(room) / kind->memory_mb),
                 left_by_memory(room, kind, 0));
}

int64_t room_left(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind) {
    return least(room_left_at_most(room, tenant, kind), left_by_memory(room, kind, room->total[USAGE_UNMEASURED_MB]));
}

int64_t room_vacancy(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind) {
    int64_t slots = room_free_slots(room, tenant);
    if (!slots || !site_of(room, kind).healthy)
        return 0;
    return least(slots, room_left(room, tenant, kind) + room->shares[tenant->index][USAGE_SPARES]);
}

int64_t room_vacancy_by_suspending(const struct room *room, const struct tenant *tenant) {
    return least(room_free_slots(room, tenant), room->shares[tenant->index][USAGE_SUSPENDABLE]);
}

/* Only --max-sandboxes has reserved parts, and memory has none. */
static bool may_reclaim(const struct room *room, const struct tenant *tenant, size_t holder) {
    return holder == tenant->index || left_by_count(room, tenant) ||
           room->shares[holder][USAGE_SANDBOXES] > reserved_part(room, room->context->settings->max_sandboxes);
}

bool room_may_reclaim(const struct room *room, const struct tenant *tenant, const struct tenant *holder) {
    return may_reclaim(room, tenant, holder->index);
}

static bool can_reclaim(const struct room *room, const struct tenant *tenant) {
    for (size_t i = 0; i < room->count; i++)
        if (room->shares[i][USAGE_RECLAIMABLE] && may_reclaim(room, tenant, i))
            return true;
    return false;
}

int64_t room_largest_mb(const struct room *room, const struct tenant *tenant) {
    int64_t cap_mb = room->context->settings->total_memory_mb, kept_mb = room->total[USAGE_LIMITS_MB];
    for (size_t i = 0; i < room->count; i++)
        kept_mb -= may_reclaim(room, tenant, i) ? room->shares[i][USAGE_RECLAIMABLE_MB] : 0;
    return cap_mb ? most(cap_mb - kept_mb, 0) : UNLIMITED;
}

bool room_accepts(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind) {
    return site_of(room, kind).healthy && kind->memory_mb <= room_largest_mb(room, tenant) &&
           (can_reclaim(room, tenant) || room_left_at_most(room, tenant, kind));
}

const char *room_shortage(const struct room *room, const struct tenant *tenant, const struct sandbox_kind *kind) {
    return !left_by_count(room, tenant)            ? "--max-sandboxes"
           : unpromised_mb(room) < kind->memory_mb ? "--total-memory-mb"
                                                   : "--memory-headroom-mb";
}
