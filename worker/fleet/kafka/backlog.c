#include "worker/fleet/kafka/backlog.h"

#include <assert.h>
#include <string.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/kafka/progress.h"

/* Control records wait for no job, so they pile up only while Redis or the brokers are down. */
#define CONTROL_MAX_BYTES (4 * MIB)
/* Partitions take turns in groups. A group shares its fetches of anchors, and no job waits behind many scripts. */
#define TICKS_PER_UPDATE 4
#define PARTITIONS_PER_GROUP 32
#define SILENCE_MS 100               /* Deleting, recreating and refilling a topic takes at least this long. */
#define OFFSETS_MAX_BYTES (16 * MIB) /* Of the queues of deferred records, for all namespaces. */
#define FETCH_MAX_BYTES (2 * MIB)    /* Limits a fetch, whose tasks are all opened in one turn of the loop. */
#define FETCH_MAX_RECORDS (FETCH_MAX_BYTES / TASK_OVERHEAD_BYTES)
#define FETCH_RETRY_MS 1000

/* A record that is in memory. */
struct backlog_entry {
    struct partition *partition;
    int64_t offset;
    size_t bytes;
    struct budget_charge charge;
    struct record *held; /* A copy of the record, kept until the partition is trusted and the entry gets an owner. */
    void *owner;
    struct backlog_entry *prev, *next;
};

/* The one fetch of deferred records that is under way. */
struct fetch {
    struct partition *partition;
    bool outdated; /* Its candidates have been cleared. */
    struct anchor anchor;
    struct budget_candidate candidates[FETCH_MAX_RECORDS];
};

struct backlog {
    const struct tenant *tenant;
    const struct context *context;
    struct scheduler *scheduler;
    const struct backlog_hooks *hooks;
    void *arg;
    struct intake *intake;
    struct partition *partitions;
    struct budget_limits limits;
    struct budget *budget;
    struct fetch fetch;
    struct partition *last_fetched;
    size_t held_bytes, assigned;
    size_t uncharged_bytes; /* The sum of uncharged_bytes over the jobs topic's partitions. */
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
    size_t uncharged_bytes; /* Bytes of entries outside the budget. Only pausing the partition limits them. */
    struct budget_partition *deferred;
    struct anchor deferred_anchor; /* An anchor at or after the last deferred record. */
    int64_t fetch_at_ms;           /* After a failed fetch, the earliest time to try again. */
    int64_t floor;                 /* As of the last update. */
    int64_t next_offset;           /* Of the intake's next record, or 0 if it has given none. */
    int64_t abandoned_offset;      /* The lowest offset that this worker has left for the next reader. */
    int64_t received_at_ms;
    UT_hash_handle hh;
};

struct backlog *backlog_open(const struct tenant *tenant, struct scheduler *scheduler,
                             const struct backlog_hooks *hooks, void *arg) {
    struct backlog *backlog = memory_zeroed(sizeof *backlog);
    const struct settings *settings = tenant->context->settings;
    *backlog = (struct backlog){
        .tenant = tenant, .context = tenant->context, .scheduler = scheduler, .hooks = hooks, .arg = arg};
    backlog->limits =
        (struct budget_limits){.record_bytes = (size_t)settings->backlog_mb * MIB / settings->namespaces.count,
                               .offset_bytes = OFFSETS_MAX_BYTES / settings->namespaces.count,
                               .startable = ((size_t)settings->concurrency - 1) / settings->namespaces.count + 1};
    backlog->budget = budget_open(&backlog->limits);
    return backlog;
}

void backlog_set_limits(struct backlog *backlog, struct budget_limits limits) {
    backlog->limits = limits;
}

static int64_t floor_of(const struct partition *partition) {
    int64_t first = partition->entries ? partition->entries->offset : partition->next_offset;
    int64_t deferred = budget_lowest_deferred(partition->deferred);
    first = first < deferred ? first : deferred;
    return first < partition->abandoned_offset ? first : partition->abandoned_offset;
}

bool backlog_is_reader(const struct backlog_entry *entry) {
    return entry && entry->partition->assigned;
}

int64_t backlog_floor(const struct backlog_entry *entry) {
    return backlog_is_reader(entry) ? entry->partition->floor : 0;
}

/* Half of a limit goes to whoever needs it, and the other half in equal shares, so that no partition starves another.
 * A paused one must fall well below its share, as resuming is costly. */
static bool is_over_share(const struct partition *partition, size_t own, size_t all, size_t limit) {
    size_t half = limit / 2 / 4 * (partition->paused ? 3 : 4), assigned = partition->backlog->assigned;
    return all > half && own > half / (assigned ? assigned : 1);
}

static bool is_full(const struct partition *partition) {
    const struct backlog *backlog = partition->backlog;
    if (partition->name.control)
        return partition->uncharged_bytes > CONTROL_MAX_BYTES / 4 * (partition->paused ? 3 : 4);
    return is_over_share(partition, partition->uncharged_bytes, backlog->uncharged_bytes,
                         backlog->limits.record_bytes / 2) ||
           is_over_share(partition, budget_offset_bytes(partition->deferred), backlog_deferred(backlog).offset_bytes,
                         backlog->limits.offset_bytes);
}

static void regulate(struct partition *partition) {
    struct backlog *backlog = partition->backlog;
    bool paused = (backlog->context->draining && !partition->name.control) || is_full(partition);
    if (partition->assigned && paused != partition->paused && !backlog->context->stopped)
        intake_pause(backlog->intake, partition->name.control, partition->name.number, partition->paused = paused);
}

static struct backlog_entry *entry_new(struct partition *partition, const struct record *record,
                                       const struct budget_charge *charge) {
    struct backlog_entry *entry = memory_zeroed(sizeof *entry);
    *entry = (struct backlog_entry){
        .partition = partition, .offset = record->place.offset, .bytes = record_cost_bytes(record), .charge = *charge};
    size_t uncharged = charge->user ? 0 : entry->bytes;
    partition->uncharged_bytes += uncharged;
    partition->backlog->uncharged_bytes += partition->name.control ? 0 : uncharged;
    partition->backlog->held_bytes += entry->bytes;
    return entry;
}

/* True if deferred records should now be fetched. */
static bool entry_close(struct backlog_entry *entry) {
    struct partition *partition = entry->partition;
    if (partition->first_held == entry)
        partition->first_held = entry->next;
    DL_DELETE(partition->entries, entry);
    size_t uncharged = entry->charge.user ? 0 : entry->bytes;
    partition->uncharged_bytes -= uncharged;
    partition->backlog->uncharged_bytes -= partition->name.control ? 0 : uncharged;
    partition->backlog->held_bytes -= entry->bytes;
    bool has_candidates = budget_release(partition->deferred, &entry->charge);
    free(entry->held);
    free(entry);
    return has_candidates;
}

static bool takes_records(const struct partition *partition) {
    const struct context *context = partition->backlog->context;
    return partition->assigned && (!context->draining || partition->name.control) && !context->leaving;
}

/* `before` is the entry that is to follow it, or NULL. */
static void give_to_owner(struct partition *partition, const struct record *record, const struct budget_charge *charge,
                          struct backlog_entry *before) {
    const struct backlog *backlog = partition->backlog;
    struct backlog_entry *entry = entry_new(partition, record, charge);
    DL_PREPEND_ELEM(partition->entries, before, entry);
    entry->owner = backlog->hooks->received(backlog->arg, entry, record);
}

static bool may_fetch(const struct partition *partition) {
    return takes_records(partition) && !partition->backlog->context->stopped &&
           progress_is_trusted(partition->progress) && clock_steady_ms() >= partition->fetch_at_ms;
}

static void take_fetched(struct partition *partition, const struct budget_candidate *candidates,
                         const struct probe_answer *answer) {
    struct backlog_entry *before = partition->entries;
    int64_t lost = 0;
    for (size_t i = 0; i < answer->count; i++) {
        struct budget_charge charge;
        if (!answer->records[i]) {
            lost += budget_skip(&candidates[i]);
        } else if (budget_take(&candidates[i], answer->records[i], &charge)) {
            while (before && before->offset < candidates[i].offset) /* No owner ends an entry while it receives one. */
                before = before->next;
            give_to_owner(partition, answer->records[i], &charge, before);
        }
    }
    if (lost)
        log_warn("jobs_lost", "{sssisI}", "namespace", partition->backlog->tenant->namespace, "partition",
                 partition->name.number, "count", (json_int_t)lost);
    regulate(partition);
}

static void fetch_deferred(struct backlog *backlog);

static void on_fetched(void *arg, const struct probe_answer *answer, const struct error *err) {
    struct backlog *backlog = arg;
    struct fetch *fetch = &backlog->fetch;
    struct partition *partition = fetch->partition;
    if (fetch->outdated || !may_fetch(partition)) {
        /* Whatever is still deferred is fetched again. */
    } else if (err && err->kind != ERROR_GONE) {
        partition->fetch_at_ms = clock_steady_ms() + FETCH_RETRY_MS;
        fleet_log_outage(&backlog->tenant->context->kafka_logged_at_ms, "kafka", err);
    } else if (!err && strcmp(answer->fingerprint, fetch->anchor.fingerprint) != 0) {
        progress_refute(partition->progress);
    } else {
        partition->fetch_at_ms = answer->count ? 0 : clock_steady_ms() + FETCH_RETRY_MS;
        take_fetched(partition, fetch->candidates, answer);
    }
    fetch->partition = NULL;
    fetch_deferred(backlog);
}

static void start_fetch(struct partition *partition, size_t count) {
    struct backlog *backlog = partition->backlog;
    struct fetch *fetch = &backlog->fetch;
    backlog->last_fetched = fetch->partition = partition;
    fetch->outdated = false;
    fetch->anchor = partition->deferred_anchor;
    int64_t offsets[FETCH_MAX_RECORDS];
    for (size_t i = 0; i < count; i++)
        offsets[i] = fetch->candidates[i].offset;
    struct probe_order order = {.partition = partition->name.number,
                                .offsets = offsets,
                                .count = count,
                                .max_bytes = FETCH_MAX_BYTES,
                                .anchor = fetch->anchor.offset};
    intake_probe(backlog->intake, false, &order, on_fetched, backlog);
}

/* The partitions take turns. */
static void fetch_deferred(struct backlog *backlog) {
    if (!backlog_deferred(backlog).records)
        return;
    struct partition *partition = backlog->last_fetched;
    for (size_t left = HASH_COUNT(backlog->partitions); left && !backlog->fetch.partition; left--) {
        partition = partition && partition->hh.next ? partition->hh.next : backlog->partitions;
        size_t count = may_fetch(partition) ? budget_list_candidates(partition->deferred, backlog->fetch.candidates,
                                                                     FETCH_MAX_RECORDS, FETCH_MAX_BYTES)
                                            : 0;
        if (count)
            start_fetch(partition, count);
    }
}

/* Leaves the partition's deferred records for the next reader. */
static void abandon_deferred(struct partition *partition) {
    int64_t lowest = budget_lowest_deferred(partition->deferred);
    if (lowest < partition->abandoned_offset)
        partition->abandoned_offset = lowest;
    budget_clear(partition->deferred);
    partition->backlog->fetch.outdated |= partition->backlog->fetch.partition == partition;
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
    if (entry_close(entry) && may_fetch(partition))
        fetch_deferred(partition->backlog);
    regulate(partition);
}

/* Takes the partition's next record. The embedded stack's broker keeps too little for a record to be fetched again. */
static void admit(struct partition *partition, const struct record *record, struct backlog_entry *before) {
    struct budget_charge charge = {0};
    progress_read(partition->progress, record);
    if (partition->name.control || partition->backlog->context->settings->embedded ||
        budget_admit(partition->deferred, record, &charge))
        give_to_owner(partition, record, &charge, before);
    else
        partition->deferred_anchor = progress_last_anchor(partition->progress);
}

static void on_trusted(void *arg) {
    struct partition *partition = arg;
    for (struct backlog_entry *entry; (entry = partition->first_held);) {
        if (!takes_records(partition)) {
            backlog_abandon(entry);
            continue;
        }
        struct record *record = entry->held;
        entry->held = NULL;
        entry_close(entry);
        admit(partition, record, partition->first_held);
        free(record);
    }
    regulate(partition);
    if (budget_has_deferred(partition->deferred))
        fetch_deferred(partition->backlog);
}

/* Forgets all that was read, and tells each owner. */
static void start_over(struct partition *partition, bool replaced) {
    abandon_deferred(partition);
    while (partition->entries) {
        void *owner = partition->entries->owner;
        entry_close(partition->entries);
        if (owner)
            partition->backlog->hooks->forgotten(owner, replaced);
    }
    partition->next_offset = partition->floor = 0;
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
        *partition =
            (struct partition){.name = name, .backlog = backlog, .deferred = budget_partition_open(backlog->budget)};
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
    start_over(partition, false); /* Other workers may have read the partition since this worker last had it. */
}

/* Last first: a job must never get its turn because the one before it was dropped. */
static void revoke_entries(struct partition *partition) {
    abandon_deferred(partition);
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

/* progress.c detects a replaced partition soon after each read, so no record is lost. By then, though, a session's jobs
 * could have started out of order. So the partition is checked first when several records arrive after a silence. A
 * single record skips that check, which would slow every interactive cell. */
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

    if (progress_is_trusted(partition->progress)) {
        assert(!partition->first_held);
        admit(partition, record, NULL);
    } else {
        struct backlog_entry *entry = entry_new(partition, record, &(struct budget_charge){0});
        entry->held = record_copy(record);
        DL_APPEND(partition->entries, entry);
        if (!partition->first_held)
            partition->first_held = entry;
    }
    regulate(partition);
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
    unsigned tick = backlog->ticks++, index = 0;
    for (struct partition *partition = backlog->partitions; partition; partition = partition->hh.next) {
        bool has_turn = (tick + index++ / PARTITIONS_PER_GROUP) % TICKS_PER_UPDATE == 0;
        if (has_turn || !progress_is_trusted(partition->progress) || backlog->context->draining) {
            partition->floor = floor_of(partition);
            progress_update(partition->progress, partition->floor, budget_has_deferred(partition->deferred));
        }
        regulate(partition);
    }
    fetch_deferred(backlog);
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

struct budget_deferred backlog_deferred(const struct backlog *backlog) {
    return budget_deferred(backlog->budget);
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
        budget_partition_close(partition->deferred);
        progress_close(partition->progress);
        free(partition);
        partition = next;
    }
    budget_close(backlog->budget);
    free(backlog);
}
