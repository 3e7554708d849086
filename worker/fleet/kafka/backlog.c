#include "worker/fleet/kafka/backlog.h"

#include <assert.h>
#include <uthash.h>
#include <utlist.h>

#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/redis/call.h"

/* Control records wait for no job, so they pile up only while Redis or the brokers are down. */
#define CONTROL_MAX_BYTES (4 * MIB)
#define NOTES_PER_CALL 2000
#define TICKS_PER_NOTE 4 /* Partitions take turns, so that no job waits behind a script for each of them. */

struct backlog_entry {
    struct partition *partition;
    int64_t offset;
    size_t bytes;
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
    bool assigned, paused;
    struct backlog_entry *entries; /* By offset. */
    size_t bytes;
    int64_t next_offset;
    struct buffer unnoted; /* The record_place of each reply that Redis has yet to hear of. */
    bool noting;
    size_t noting_count;
    int64_t noting_floor, noted_floor;
    UT_hash_handle hh;
};

static struct partition *partition_of(struct backlog *backlog, bool control, int32_t number) {
    struct partition_name name;
    memset(&name, 0, sizeof name); /* It is hashed as bytes. */
    name.control = control;
    name.number = number;
    struct partition *partition;
    HASH_FIND(hh, backlog->partitions, &name, sizeof name, partition);
    if (!partition) {
        partition = memory_zeroed(sizeof *partition);
        *partition = (struct partition){.name = name, .backlog = backlog};
        HASH_ADD(hh, backlog->partitions, name, sizeof name, partition);
    }
    return partition;
}

struct backlog *backlog_open(const struct tenant *tenant, struct scheduler *scheduler,
                             const struct backlog_hooks *hooks, void *arg) {
    struct backlog *backlog = memory_zeroed(sizeof *backlog);
    *backlog = (struct backlog){
        .tenant = tenant, .context = tenant->context, .scheduler = scheduler, .hooks = hooks, .arg = arg};
    return backlog;
}

static int64_t floor_of(const struct partition *partition) {
    int64_t first = partition->entries ? partition->entries->offset : INT64_MAX;
    return first < partition->next_offset ? first : partition->next_offset;
}

int64_t backlog_floor(const struct backlog_entry *entry) {
    return entry ? floor_of(entry->partition) : 0;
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
    DL_DELETE(partition->entries, entry);
    partition->bytes -= entry->bytes;
    partition->backlog->held_bytes -= entry->bytes;
    free(entry);
}

void backlog_abandon(struct backlog_entry *entry) {
    if (!entry)
        return;
    if (entry->offset < entry->partition->next_offset)
        entry->partition->next_offset = entry->offset;
    entry_close(entry);
}

/* Lets go of the records from offset on. Last first: a job must never move up because the one before it was dropped. */
static void rewind_to(struct partition *partition, int64_t offset) {
    while (partition->entries && partition->entries->prev->offset >= offset) {
        void *owner = partition->entries->prev->owner;
        backlog_abandon(partition->entries->prev);
        partition->backlog->hooks->revoked(owner);
    }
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
    /* Others may have committed more since, and this worker's own last commit may have been refused. */
    partition->next_offset = partition->noting_floor = partition->noted_floor = 0;
    regulate(partition);
}

void backlog_revoke_all(struct backlog *backlog) {
    for (struct partition *partition = backlog->partitions; partition; partition = partition->hh.next) {
        if (partition->paused) /* A pause would outlast the assignment. */
            intake_pause(backlog->intake, partition->name.control, partition->name.number, partition->paused = false);
        partition->assigned = false;
        rewind_to(partition, 0);
    }
    backlog->assigned = 0;
    backlog_tick(backlog);
    scheduler_run(backlog->scheduler);
}

void backlog_receive(struct backlog *backlog, const struct record *record) {
    const struct record_place *place = &record->place;
    struct partition *partition = partition_of(backlog, place->control, place->partition);
    if (!partition->assigned || (backlog->context->draining && !place->control) || backlog->context->leaving)
        return;
    rewind_to(partition, place->offset);
    partition->next_offset = place->offset + 1;

    struct backlog_entry *entry = memory_zeroed(sizeof *entry);
    *entry =
        (struct backlog_entry){.partition = partition, .offset = place->offset, .bytes = record_cost_bytes(record)};
    DL_APPEND(partition->entries, entry);
    partition->bytes += entry->bytes;
    backlog->held_bytes += entry->bytes;
    regulate(partition);
    entry->owner = backlog->hooks->received(backlog->arg, entry, record);
}

void backlog_answered(struct backlog *backlog, struct backlog_entry *entry, const struct record_place *place,
                      bool pinned) {
    struct partition *partition = partition_of(backlog, place->control, place->partition);
    if (pinned)
        buffer_append(&partition->unnoted, place, sizeof *place);
    if (entry)
        entry_close(entry);
    regulate(partition);
}

static void note(struct partition *partition);

static void on_noted(void *arg, const struct script_reply *reply, const struct error *err) {
    struct partition *partition = arg;
    partition->noting = false;
    if (err || partition->backlog->context->stopped)
        return;
    buffer_consume(&partition->unnoted, partition->noting_count * sizeof(struct record_place));
    if (partition->noting_floor && partition->assigned)
        intake_commit(partition->backlog->intake, partition->name.control, partition->name.number,
                      partition->noting_floor);
    partition->noted_floor = partition->noting_floor;
    if (partition->noting_count == NOTES_PER_CALL)
        note(partition);
    else if (!partition->unnoted.len)
        buffer_free(&partition->unnoted);
}

static bool has_news(const struct partition *partition) {
    return partition->unnoted.len || floor_of(partition) != partition->noted_floor;
}

static void note(struct partition *partition) {
    if (partition->noting || !has_news(partition) || !script_can_call(partition->backlog->tenant))
        return;
    size_t waiting = partition->unnoted.len / sizeof(struct record_place);
    partition->noting = true;
    partition->noting_count = waiting < NOTES_PER_CALL ? waiting : NOTES_PER_CALL;
    /* The floor never passes a record that is not in this call, whose pin a crash would then leave for ever. */
    partition->noting_floor = waiting > NOTES_PER_CALL ? 0 : floor_of(partition);
    json_t *records = must(json_array());
    const struct record_place *places = (const void *)partition->unnoted.data;
    for (size_t i = 0; i < partition->noting_count; i++)
        json_array_append_new(records, value_pack("[II]", (json_int_t)places[i].offset, (json_int_t)places[i].time_ms));
    json_t *args = value_pack("{sososI}", "log", record_log_name(partition->name.control, partition->name.number),
                              "records", records, "floor", (json_int_t)partition->noting_floor);
    script_call(partition->backlog->tenant, SCRIPT_ANSWERED, args, NULL, 0, on_noted, partition);
}

void backlog_tick(struct backlog *backlog) {
    unsigned turn = backlog->ticks++;
    for (struct partition *partition = backlog->partitions; partition; partition = partition->hh.next) {
        if (turn++ % TICKS_PER_NOTE == 0 || !partition->assigned || backlog->context->draining)
            note(partition);
        regulate(partition);
    }
}

bool backlog_is_noted(const struct backlog *backlog) {
    for (const struct partition *partition = backlog->partitions; partition; partition = partition->hh.next)
        if (has_news(partition))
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
        assert(!partition->entries);
        buffer_free(&partition->unnoted);
        free(partition);
        partition = next;
    }
    free(backlog);
}
