#include "worker/fleet/kafka/backlog.h"

#include <assert.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/kafka/progress.h"

/* Control records wait for no job, so they pile up only while Redis or the brokers are down. */
#define CONTROL_MAX_BYTES (4 * MIB)
#define TICKS_PER_UPDATE 4 /* Partitions take turns, so that no job waits behind a script for each of them. */
#define SILENCE_MS 100     /* No topic is deleted, created and filled again in less. */

struct backlog_entry {
    struct partition *partition;
    int64_t offset;
    size_t bytes;
    struct record *held; /* Until the partition is trusted. It then has an owner instead. */
    void *owner;
    struct backlog_entry *prev, *next;
};

struct backlog {
    const struct tenant *tenant;
    const struct context *context;
    struct scheduler *scheduler;
    const struct backlog_hooks *hooks;
    void *arg;
    struct intake *intake;
    struct partition *partitions;
    size_t held_bytes, assigned;
    unsigned ticks;
};

struct partition {
    struct partition_name {
        int32_t control, number;
    } name;
    struct backlog *backlog;
    struct progress *progress;
    bool assigned, paused;
    struct backlog_entry *entries; /* By offset. */
    struct backlog_entry *first_held;
    size_t bytes;
    int64_t next_offset;      /* Of the intake's next record, or 0 if it has given none. */
    int64_t abandoned_offset; /* The lowest that is left for the next reader. */
    int64_t received_at_ms;
    UT_hash_handle hh;
};

struct backlog *backlog_open(const struct tenant *tenant, struct scheduler *scheduler,
                             const struct backlog_hooks *hooks, void *arg) {
    struct backlog *backlog = memory_zeroed(sizeof *backlog);
    *backlog = (struct backlog){
        .tenant = tenant, .context = tenant->context, .scheduler = scheduler, .hooks = hooks, .arg = arg};
    return backlog;
}

static int64_t floor_of(const struct partition *partition) {
    int64_t first = partition->entries ? partition->entries->offset : partition->next_offset;
    return first < partition->abandoned_offset ? first : partition->abandoned_offset;
}

bool backlog_is_reader(const struct backlog_entry *entry) {
    return entry && entry->partition->assigned;
}

int64_t backlog_floor(const struct backlog_entry *entry) {
    return backlog_is_reader(entry) ? floor_of(entry->partition) : 0;
}

/* Half the budget goes to whoever needs it, and the other half in equal shares, so that one slow session can queue
 * much and still starve no other partition. A paused one must fall well below its limit, as resuming is costly. */
static bool is_over_budget(const struct partition *partition) {
    const struct backlog *backlog = partition->backlog;
    const struct settings *settings = backlog->context->settings;
    size_t quarters = partition->paused ? 3 : 4;
    if (partition->name.control)
        return partition->bytes > CONTROL_MAX_BYTES / 4 * quarters;
    size_t half = (size_t)settings->backlog_mb * MIB / settings->namespaces.count / 2 / 4 * quarters;
    return backlog->held_bytes > half && partition->bytes > half / (backlog->assigned ? backlog->assigned : 1);
}

static void regulate(struct partition *partition) {
    struct backlog *backlog = partition->backlog;
    bool paused = (backlog->context->draining && !partition->name.control) || is_over_budget(partition);
    if (partition->assigned && paused != partition->paused && !backlog->context->stopped)
        intake_pause(backlog->intake, partition->name.control, partition->name.number, partition->paused = paused);
}

static void entry_close(struct backlog_entry *entry) {
    struct partition *partition = entry->partition;
    if (partition->first_held == entry)
        partition->first_held = entry->next;
    DL_DELETE(partition->entries, entry);
    partition->bytes -= entry->bytes;
    partition->backlog->held_bytes -= entry->bytes;
    free(entry->held);
    free(entry);
}

void backlog_abandon(struct backlog_entry *entry) {
    if (!entry)
        return;
    if (entry->offset < entry->partition->abandoned_offset)
        entry->partition->abandoned_offset = entry->offset;
    entry_close(entry);
}

void backlog_answered(struct backlog_entry *entry, const struct record_place *place) {
    if (!entry)
        return;
    struct partition *partition = entry->partition;
    progress_answered(partition->progress, place);
    entry_close(entry);
    regulate(partition);
}

static bool takes_records(const struct partition *partition) {
    const struct context *context = partition->backlog->context;
    return partition->assigned && (!context->draining || partition->name.control) && !context->leaving;
}

static void give_to_owner(struct backlog_entry *entry, const struct record *record) {
    const struct backlog *backlog = entry->partition->backlog;
    progress_read(entry->partition->progress, record);
    entry->owner = backlog->hooks->received(backlog->arg, entry, record);
}

static void on_trusted(void *arg) {
    struct partition *partition = arg;
    for (struct backlog_entry *entry; (entry = partition->first_held);) {
        if (!takes_records(partition)) {
            backlog_abandon(entry);
            continue;
        }
        partition->first_held = entry->next;
        give_to_owner(entry, entry->held);
        free(entry->held);
        entry->held = NULL;
    }
}

/* Forgets all that was read, and tells each owner. */
static void start_over(struct partition *partition, bool replaced) {
    while (partition->entries) {
        void *owner = partition->entries->owner;
        entry_close(partition->entries);
        if (owner)
            partition->backlog->hooks->forgotten(owner, replaced);
    }
    partition->next_offset = 0;
    partition->abandoned_offset = INT64_MAX;
    regulate(partition);
}

static void on_restarted(void *partition) {
    start_over(partition, true);
}

static struct partition *partition_of(struct backlog *backlog, bool control, int32_t number) {
    static const struct progress_hooks hooks = {.trusted = on_trusted, .restarted = on_restarted};
    struct partition_name name;
    memset(&name, 0, sizeof name); /* It is hashed as bytes. */
    name.control = control;
    name.number = number;
    struct partition *partition;
    HASH_FIND(hh, backlog->partitions, &name, sizeof name, partition);
    if (!partition) {
        partition = memory_zeroed(sizeof *partition);
        *partition = (struct partition){.name = name, .backlog = backlog};
        partition->progress = progress_open(backlog->tenant, backlog->intake, control, number, &hooks, partition);
        HASH_ADD(hh, backlog->partitions, name, sizeof name, partition);
    }
    return partition;
}

void backlog_leave_group(struct backlog *backlog) {
    if (backlog->intake)
        intake_leave(backlog->intake);
}

void backlog_set_intake(struct backlog *backlog, struct intake *intake) {
    backlog->intake = intake;
}

void backlog_assign(struct backlog *backlog, bool control, int32_t number) {
    struct partition *partition = partition_of(backlog, control, number);
    backlog->assigned += !control && !partition->assigned;
    partition->assigned = true;
    progress_assign(partition->progress);
    start_over(partition, false); /* Others may have read it since. */
}

/* Last first: a job must never get its turn because the one before it was dropped. */
static void revoke_entries(struct partition *partition) {
    struct backlog_entry *entry = partition->entries ? partition->entries->prev : NULL;
    while (entry) {
        struct backlog_entry *before = entry == partition->entries ? NULL : entry->prev;
        if (entry->owner)
            partition->backlog->hooks->revoked(entry->owner);
        else
            backlog_abandon(entry);
        entry = before;
    }
}

void backlog_revoke_all(struct backlog *backlog) {
    for (struct partition *partition = backlog->partitions; partition; partition = partition->hh.next) {
        if (partition->paused) /* A pause would outlast the assignment. */
            intake_pause(backlog->intake, partition->name.control, partition->name.number, partition->paused = false);
        partition->assigned = false;
        progress_revoke(partition->progress);
        revoke_entries(partition);
    }
    backlog->assigned = 0;
    backlog_tick(backlog);
    scheduler_run(backlog->scheduler);
}

/* Every record is checked soon after it is read, so none is lost if the partition was replaced. But a session's jobs
 * would have started out of order by then, so a burst that follows a silence is checked first. A single record is not,
 * since that would slow every interactive cell. */
static bool is_burst_after_silence(const struct partition *partition, const struct record_place *place) {
    return partition->next_offset && clock_steady_ms() - partition->received_at_ms >= SILENCE_MS &&
           intake_has_more(partition->backlog->intake, place);
}

void backlog_receive(struct backlog *backlog, const struct record *record) {
    const struct record_place *place = &record->place;
    struct partition *partition = partition_of(backlog, place->control, place->partition);
    if (!takes_records(partition))
        return;
    if (place->offset < partition->next_offset) { /* It has been read already, unless the partition was replaced. */
        progress_went_back(partition->progress);
        return;
    }
    if (is_burst_after_silence(partition, place))
        progress_doubt(partition->progress);
    partition->received_at_ms = clock_steady_ms();
    partition->next_offset = place->offset + 1;

    struct backlog_entry *entry = memory_zeroed(sizeof *entry);
    *entry =
        (struct backlog_entry){.partition = partition, .offset = place->offset, .bytes = record_cost_bytes(record)};
    DL_APPEND(partition->entries, entry);
    partition->bytes += entry->bytes;
    backlog->held_bytes += entry->bytes;
    regulate(partition);
    if (progress_is_trusted(partition->progress)) {
        assert(!partition->first_held);
        give_to_owner(entry, record);
        return;
    }
    entry->held = record_copy(record);
    if (!partition->first_held)
        partition->first_held = entry;
}

void backlog_reach_end(struct backlog *backlog, bool control, int32_t number, int64_t offset) {
    struct partition *partition = partition_of(backlog, control, number);
    if (!takes_records(partition))
        return;
    if (offset < partition->next_offset)
        progress_went_back(partition->progress);
    else
        partition->next_offset = offset;
}

void backlog_tick(struct backlog *backlog) {
    unsigned turn = backlog->ticks++;
    for (struct partition *partition = backlog->partitions; partition; partition = partition->hh.next) {
        if (turn++ % TICKS_PER_UPDATE == 0 || !progress_is_trusted(partition->progress) || backlog->context->draining)
            progress_update(partition->progress, floor_of(partition));
        regulate(partition);
    }
}

bool backlog_is_noted(const struct backlog *backlog) {
    for (const struct partition *partition = backlog->partitions; partition; partition = partition->hh.next)
        if (!progress_is_noted(partition->progress, floor_of(partition)))
            return false;
    return true;
}

size_t backlog_held_bytes(const struct backlog *backlog) {
    return backlog->held_bytes;
}

size_t backlog_assigned_count(const struct backlog *backlog) {
    return backlog->assigned;
}

void backlog_close(struct backlog *backlog) {
    struct partition *partition = backlog->partitions;
    HASH_CLEAR(hh, backlog->partitions);
    while (partition) {
        struct partition *next = partition->hh.next;
        while (partition->first_held)
            entry_close(partition->first_held);
        assert(!partition->entries);
        progress_close(partition->progress);
        free(partition);
        partition = next;
    }
    free(backlog);
}
