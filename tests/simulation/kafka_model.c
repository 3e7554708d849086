/* intake.h and producer.h. A worker that the group has given up on goes on reading until it learns of that. */
#include <string.h>

#include "tests/simulation/sim.h"

struct sending {
    struct node *node;
    struct entry *entry;
    json_t *body;
    done_fn *done;
    void *arg;
};

struct probing {
    struct node *node;
    const struct log *log;
    struct probe_order order;
    struct record **records;
    size_t count;
    char fingerprint[FINGERPRINT_SIZE];
    bool failed;
    bool mistaken; /* The records, and the anchor after them, are not those that the worker had read. */
    probed_fn *done;
    void *arg;
};

struct commit {
    struct log *log;
    size_t offset;
    int generation;
};

/* What each worker was last given at each offset of the jobs topic. */
static const struct entry *given[MAX_NODES][PARTITIONS][MAX_OFFSETS];

#define FOR_LOGS(topic, partition)                                                                                     \
    for (int topic = 0; (topic) < 2; (topic)++)                                                                        \
        for (int partition = 0; (partition) < PARTITIONS; (partition)++)

static int64_t silence_ms(const struct node *node) {
    int64_t until_ms =
        node->frozen_until_ms > node->kafka_cut_until_ms ? node->frozen_until_ms : node->kafka_cut_until_ms;
    return until_ms > sim.now_ms ? until_ms - sim.now_ms : 0;
}

static void wake(struct node *node);

static bool can_lose_records(void) {
    return has(RECREATION) || has(TRUNCATION);
}

static void disorder(struct planned *job) {
    job->unaccounted = true;
    if (job->session)
        job->session->disordered = true;
    if (job->into)
        job->into->disordered = true;
}

/* As librdkafka: it starts over if its position is past the end, and otherwise notices nothing of a changed log. */
static void fetch(struct node *node, bool control, int partition) {
    struct reading *reading = &node->readings[control][partition];
    const struct log *log = &sim.logs[control][partition];
    struct backlog *backlog = fleet_backlog(node->fleet, 0);
    if (reading->position > log->length)
        reading->position = 0;
    while (reading->position < log->length && !log->entries[reading->position])
        reading->position++;
    reading->told_end = reading->position == log->length;
    if (reading->told_end) {
        backlog_reach_end(backlog, control, partition, (int64_t)reading->position);
        return;
    }
    struct entry *entry = log->entries[reading->position++];
    bool unchecked = reading->position == log->length || sim.now_ms - reading->fetched_at_ms < 100 || reading->misled;
    reading->misled = reading->losses != log->losses && unchecked;
    reading->fetched_at_ms = sim.now_ms;
    if (reading->misled) { /* The limit that docs/using/guarantees.md states. */
        entry->forgettable = true;
        disorder(entry->job);
    }
    if (!control)
        given[node - sim.nodes][partition][entry->record.place.offset] = entry;
    backlog_receive(backlog, &entry->record);
}

static void pump(void *arg) {
    struct node *node = arg;
    node->pumping = false;
    FOR_LOGS (topic, partition) {
        const struct reading *reading = &node->readings[topic][partition];
        bool at_end = reading->position == sim.logs[topic][partition].length && reading->told_end;
        if (node->dead || !reading->assigned || reading->paused || at_end)
            continue;
        if (!silence_ms(node) && sim.now_ms >= sim.logs[topic][partition].unreadable_until_ms)
            fetch(node, topic, partition);
        wake(node);
    }
}

static void wake(struct node *node) {
    if (!node->pumping && !node->dead)
        sim_after(silence_ms(node) + sim_latency_ms(), node, pump, node);
    node->pumping = true;
}

static void wake_all(void) {
    for (size_t i = 0; i < sim.node_count; i++)
        wake(&sim.nodes[i]);
}

static void cut(struct log *log, size_t length) {
    log->losses++;
    log->unreadable_until_ms = sim.now_ms + sim_between(0, 1500);
    for (size_t i = 0; i < log->length; i++) {
        struct entry *entry = log->entries[i];
        if (!entry)
            continue;
        entry->deleted = i >= length;
        entry->forgettable = true;
        if (!entry->reply || !entry->deleted)
            disorder(entry->job);
    }
    log->length = length;
    wake_all();
}

void kafka_recreate(void) {
    sim_trace("the jobs topic is created again");
    for (int partition = 0; partition < PARTITIONS; partition++) {
        cut(&sim.logs[0][partition], 0);
        sim.logs[0][partition].committed = 0;
    }
}

void kafka_truncate(void) {
    struct log *log = &sim.logs[0][sim_between(0, PARTITIONS - 1)];
    size_t length = (size_t)sim_between(0, (int64_t)log->length);
    while (length < log->length && !log->entries[length]) /* A loss of gaps alone is a stated limit. */
        length++;
    sim_trace("0:%d is cut to %zu", (int)(log - sim.logs[0]), length);
    if (length < log->length)
        cut(log, length);
}

/* Never before the first record: a partition with no anchor is a stated limit. */
static void add_gaps(struct log *log) {
    for (int64_t i = has(GAPS) && log->length ? sim_between(0, 2) : 0; i > 0; i--)
        log->entries[log->length++] = NULL;
}

/* Where a topic can be replaced, a timestamp must say nothing: some seeds give all records one, and some run ahead. */
static int64_t timestamp_ms(void) {
    if (!can_lose_records())
        return sim.now_ms;
    return sim.seed % 2 ? sim.began_at_ms : sim.now_ms + sim_chance(20) * 3000000;
}

void kafka_append(struct planned *job, int partition) {
    bool control = job->kind == KIND_CONTROL || job->kind == KIND_PROCESS;
    struct log *log = &sim.logs[control][partition];
    struct entry *entry = &sim.entries[sim.entry_count];
    add_gaps(log);
    const char *key = job->session ? job->session->name : job->beside ? job->beside->name : NULL;
    *entry = (struct entry){.job = job,
                            .index = sim.entry_count++,
                            .header = {"entry", &entry->index, sizeof entry->index},
                            .record = {.place = {control, partition, (int64_t)log->length, timestamp_ms()},
                                       .message = {.key = key,
                                                   .key_len = key ? strlen(key) : 0,
                                                   .value = job->text,
                                                   .value_len = strlen(job->text),
                                                   .headers = &entry->header,
                                                   .header_count = 1}}};
    sim_trace("record %d:%d:%zu %s", control, partition, log->length, job->text);
    log->entries[log->length++] = entry;
    add_gaps(log);
    wake_all();
}

static void revoke_all(void *arg) {
    struct node *node = arg;
    if (node->dead)
        return;
    backlog_revoke_all(fleet_backlog(node->fleet, 0));
    FOR_LOGS (topic, partition)
        node->readings[topic][partition].assigned = false;
}

static void rejoin(void *arg) {
    struct node *node = arg;
    if (node->dead || node->in_group || node->left_group)
        return;
    node->in_group = true;
    kafka_rebalance(NULL);
}

static void set_position(struct node *node, bool control, int partition, size_t position) {
    struct reading *reading = &node->readings[control][partition];
    reading->position = position;
    reading->losses = sim.logs[control][partition].losses;
    reading->told_end = reading->misled = false;
}

/* A third of the seeds have room for only a few records, so that most jobs which must wait are deferred. A job that
 * waits for a signal may need any other to start, so only without those are the other two limits small as well. */
static void limit_backlog(const struct node *node) {
    uint64_t choice = sim.seed / 3;
    struct budget_limits limits = {
        .record_bytes = (2 + choice % 5 * 3) * KIB, .offset_bytes = MIB, .startable = MAX_JOBS};
    if (!has(SIGNALS)) {
        limits.startable = 1 + choice % 2;
        limits.offset_bytes = choice % 7 ? MIB : 8;
    }
    if (has(CROWDED))
        limits = (struct budget_limits){.record_bytes = 16 * KIB, .offset_bytes = MIB, .startable = 1};
    bool is_scenario = sim.traits >> SKEWED;
    if ((sim.seed % 3 == 0 && !is_scenario) || has(CROWDED))
        backlog_set_limits(fleet_backlog(node->fleet, 0), limits);
}

static void assign(void *generation) {
    struct node *members[MAX_NODES];
    size_t count = 0;
    for (struct node *node = sim.nodes; node < sim.nodes + sim.node_count; node++)
        if (node->in_group && !node->dead)
            members[count++] = node;
    if (*(int *)generation != sim.generation || !count)
        return;
    for (size_t i = 0; i < count; i++) {
        if (silence_ms(members[i])) {
            kafka_rebalance(NULL);
            return;
        }
    }
    FOR_LOGS (topic, partition) {
        struct node *node = members[sim_between(0, (int64_t)count - 1)];
        struct reading *reading = &node->readings[topic][partition];
        sim_trace("%s reads %d:%d from %zu", node->id, topic, partition, sim.logs[topic][partition].committed);
        node->generation = sim.generation;
        reading->assigned = true;
        set_position(node, topic, partition, sim.logs[topic][partition].committed);
        limit_backlog(node);
        backlog_assign(fleet_backlog(node->fleet, 0), topic, partition);
        wake(node);
    }
}

void kafka_rebalance(void *unused) {
    if (sim.over)
        return;
    int *generation = sim_allocate(sizeof *generation);
    *generation = ++sim.generation;
    for (struct node *node = sim.nodes; node < sim.nodes + sim.node_count; node++) {
        if (!node->in_group || node->dead)
            continue;
        int64_t unaware_ms = silence_ms(node) ? silence_ms(node) + sim_between(0, 200) : 0;
        sim_after(unaware_ms + sim_between(0, 15), node, revoke_all, node);
        node->in_group = !unaware_ms;
        if (unaware_ms)
            sim_after(unaware_ms + 16, node, rejoin, node);
    }
    sim_after(sim_between(20, 100), NULL, assign, generation);
}

void kafka_leave(struct node *node) {
    if (node->left_group)
        return;
    node->left_group = true;
    node->in_group = false;
    sim_after(sim_latency_ms(), node, revoke_all, node);
    sim_after(45, NULL, kafka_rebalance, NULL);
}

void intake_leave(struct intake *intake) {
    kafka_leave((struct node *)intake);
}

void intake_pause(struct intake *intake, bool control, int32_t partition, bool paused) {
    struct node *node = (struct node *)intake;
    node->readings[control][partition].paused = paused;
    wake(node);
}

static void apply_commit(void *arg) {
    const struct commit *commit = arg;
    if (commit->generation == sim.generation)
        commit->log->committed = commit->offset;
}

void intake_commit(struct intake *intake, bool control, int32_t partition, int64_t offset) {
    struct commit *commit = sim_allocate(sizeof *commit);
    *commit = (struct commit){&sim.logs[control][partition], (size_t)offset, ((struct node *)intake)->generation};
    /* A late commit for a log that has been replaced cannot be prevented. The replies show that it did no harm. */
    for (size_t i = 0; i < commit->offset && !commit->log->losses; i++)
        if (commit->log->entries[i] && !commit->log->entries[i]->reply)
            sim_violation("the offset of j%d was committed before its reply", commit->log->entries[i]->job->number);
    sim_after(200, NULL, apply_commit, commit);
}

void intake_restart(struct intake *intake, bool control, int32_t partition, int64_t offset) {
    struct node *node = (struct node *)intake;
    if (!can_lose_records() && !sim.rollbacks)
        sim_violation("%s read a partition again that had not changed", node->id);
    sim_trace("%s reads %d:%d again from %lld", node->id, control, partition, (long long)offset);
    set_position(node, control, partition, (size_t)offset);
    intake_commit(intake, control, partition, offset);
    wake(node);
}

bool intake_has_more(struct intake *intake, const struct record_place *place) {
    return (size_t)place->offset + 1 < sim.logs[place->control][place->partition].length;
}

static void answer_probe(void *arg) {
    const struct probing *probing = arg;
    bool failed = probing->node->dead || probing->failed;
    struct probe_answer answer = {probing->records, probing->count, probing->fingerprint};
    const struct backlog *backlog = fleet_backlog(probing->node->fleet, 0);
    size_t deferred = backlog_deferred(backlog).records;
    probing->done(probing->arg, &answer, failed ? sim_error(ERROR_TRANSIENT) : NULL);
    if (probing->mistaken && backlog_deferred(backlog).records < deferred)
        sim_violation("%s took a record of a replaced partition for one that it had deferred", probing->node->id);
}

static struct entry *entry_at(const struct log *log, int64_t offset) {
    return (size_t)offset < log->length ? log->entries[offset] : NULL;
}

static bool has_changed(const struct probing *probing, int64_t offset) {
    return entry_at(probing->log, offset) != given[probing->node - sim.nodes][probing->order.partition][offset];
}

static void take_anchor(void *arg) {
    struct probing *probing = arg;
    const struct entry *entry = entry_at(probing->log, probing->order.anchor);
    probing->failed = probing->node->kafka_cut_until_ms > sim.now_ms;
    probing->mistaken = probing->mistaken && has_changed(probing, probing->order.anchor);
    if (entry)
        record_fingerprint(probing->fingerprint, &entry->record);
    sim_after(sim_latency_ms(), probing->node, answer_probe, probing);
}

/* The log may change between this and the anchor. Some answers are cut short, as by the limit on bytes. */
static void take_records(void *arg) {
    struct probing *probing = arg;
    int64_t wanted = (int64_t)probing->order.count;
    probing->count = (size_t)(sim_chance(25) ? sim_between(1, wanted) : wanted);
    probing->records = (struct record **)sim_allocate(probing->count * sizeof(struct record *));
    for (size_t i = 0; i < probing->count; i++) {
        struct entry *entry = entry_at(probing->log, probing->order.offsets[i]);
        sim_trace("%s fetches 0:%d:%lld again", probing->node->id, probing->order.partition,
                  (long long)probing->order.offsets[i]);
        probing->mistaken |= has_changed(probing, probing->order.offsets[i]);
        probing->records[i] = entry ? &entry->record : NULL;
    }
    sim_after(sim_latency_ms(), NULL, take_anchor, probing);
}

void intake_probe(struct intake *intake, bool control, const struct probe_order *order, probed_fn *done, void *arg) {
    struct probing *probing = sim_allocate(sizeof *probing);
    *probing = (struct probing){.node = (struct node *)intake,
                                .log = &sim.logs[control][order->partition],
                                .order = *order,
                                .done = done,
                                .arg = arg};
    size_t size = order->count * sizeof *order->offsets;
    probing->order.offsets = size ? memcpy(sim_allocate(size), order->offsets, size) : NULL;
    sim_after(sim_latency_ms(), NULL, order->count ? take_records : take_anchor, probing);
}

bool kafka_is_settled(void) {
    FOR_LOGS (topic, partition)
        if (sim.logs[topic][partition].committed < sim.logs[topic][partition].length)
            return false;
    for (size_t i = 0; i < sim.entry_count; i++)
        if (!sim.entries[i].reply && !sim.entries[i].deleted)
            return false;
    return !sim.unsent;
}

static bool belongs_to(const json_t *result, const struct planned *job) {
    return value_get_int(value_get(result, "value"), "job", job->number) == job->number;
}

static void take_reply(struct entry *entry, json_t *body) {
    if (value_has_text(body, "type", "tool_call")) {
        workload_saw_call(entry->job);
    } else if (value_get(body, "value") && !belongs_to(body, entry->job)) {
        sim_violation("j%d got the result of another job", entry->job->number);
    } else if (!entry->reply) {
        scoped_text char *text = sim_verbose ? json_dumps(body, JSON_COMPACT) : NULL;
        sim_trace("reply to %zu: %.600s", entry->index, text);
        entry->reply = body;
        entry->replied_at_ms = sim.now_ms;
        workload_replied(entry);
    } else if (!check_results_agree(entry->job, entry->reply, body) && !entry->forgettable) {
        sim_violation("two replies to one record of j%d differ: %s, then %s", entry->job->number,
                      value_get_text(entry->reply, "status"), value_get_text(body, "status"));
    }
}

static void acknowledge(void *arg) {
    struct sending *sending = arg;
    bool failed = sending->node->dead || (has(CUTS) && sim_chance(5));
    sending->done(sending->arg, failed ? sim_error(ERROR_TRANSIENT) : NULL);
}

static void arrive(void *arg) {
    struct sending *sending = arg;
    struct node *node = sending->node;
    if (!node->dead && node->kafka_cut_until_ms > sim.now_ms) {
        sim_after(silence_ms(node), node, arrive, sending);
        return;
    }
    if (sending->entry && (!node->dead || sim_chance(50)))
        take_reply(sending->entry, sending->body);
    if (sending->done)
        sim_after(sim_latency_ms(), node, acknowledge, sending);
}

void producer_send(struct producer *producer, const struct message *message, done_fn *done, void *arg) {
    struct sending *sending = sim_allocate(sizeof *sending);
    *sending = (struct sending){.node = (struct node *)producer, .done = done, .arg = arg};
    if (message->header_count) { /* An audit record has none. */
        size_t index;
        memcpy(&index, message->headers[0].value, sizeof index);
        sending->entry = &sim.entries[index];
        json_t *body = codec_decode(ENCODING_JSON, message->value, message->value_len, &(struct error){0});
        sending->body = sim_keep(body ? body : value_pack("{ss}", "status", message->topic));
    }
    sim_after(sim_latency_ms(), NULL, arrive, sending);
}

size_t producer_pending_bytes(const struct producer *producer) {
    return 0;
}
