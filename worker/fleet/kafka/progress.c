#include "worker/fleet/kafka/progress.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/redis/call.h"

#define NOTES_PER_CALL 2000
#define PROBE_RETRY_MS 250
#define MAX_SPANS 64 /* The most that wait to be checked. Beyond that, the next span grows instead. */
/* How often an idle partition is checked. If a recreated topic happens to end at the consumer's offset, no record
 * arrives to prompt a check. */
#define IDLE_CHECK_MS 5000

/* What was read and answered between two updates. It counts once `before` has been found unchanged. */
struct span {
    struct anchor before, last;
    int64_t floor;
    uint64_t answered; /* The number of replies up to its end. */
};

enum stage {
    STAGE_OPENING,   /* Must tell Redis that this worker is the reader, and get the anchors. */
    STAGE_MATCHING,  /* Looking for the newest anchor whose record is unchanged. */
    STAGE_REWINDING, /* Must tell Redis to forget everything after that anchor. */
    STAGE_READING,
};

struct progress {
    const struct tenant *tenant;
    struct intake *intake;
    bool control;
    int32_t number;
    const struct progress_hooks *hooks;
    void *arg;

    enum stage stage;
    bool assigned;
    bool reassigned; /* The partition was assigned again. Reopen it after noting the previous assignment's replies. */
    bool doubted;    /* `last` must be fetched again before more is read. */
    /* The intake went back to a lower offset. If there is no anchor to check, the partition counts as changed. */
    bool went_back;
    bool refuted;   /* A record is known to have changed, so the next check fails whatever it finds. */
    bool changed;   /* A record that was read, or an anchor, is no longer there. */
    bool busy;      /* One call to Kafka or to Redis is under way at a time. */
    bool failing;   /* The last fetch got no answer. */
    bool deferring; /* The partition had deferred records at the last update. */
    char token[17]; /* Redis takes notes only from the latest reader to open. */

    json_t *anchors;    /* While matching: those from Redis that are left, newest first. */
    int64_t restart_at; /* Where to read from instead of the committed offset, or -1. */

    int64_t first_offset; /* Of this assignment's records, or -1. */
    struct anchor last;   /* The record with the highest offset that this reader or Redis knows. */
    struct span newest;   /* The most recently made span. */
    struct buffer spans;  /* Not yet checked, oldest first. */
    struct span checked;
    bool must_note; /* Redis has yet to hear of all of `checked`. */
    int64_t checked_at_ms, probe_at_ms;

    struct buffer unnoted; /* The record_place of each reply that Redis has yet to hear of. */
    uint64_t noted;        /* The number of replies that Redis has noted. */
    size_t noting;         /* How many entries of `unnoted` are in the call under way. */
};

static const struct anchor no_anchor = {.offset = -1};

static void step(struct progress *progress);

static void forget_reading(struct progress *progress) {
    buffer_free(&progress->spans);
    buffer_free(&progress->unnoted);
    progress->noted = 0;
    progress->first_offset = -1;
    progress->last = no_anchor;
    progress->newest = progress->checked = (struct span){.before = no_anchor, .last = no_anchor};
    progress->must_note = progress->doubted = progress->went_back = progress->refuted = false;
    progress->stage = STAGE_OPENING;
}

struct progress *progress_open(const struct tenant *tenant, struct intake *intake, bool control, int32_t number,
                               const struct progress_hooks *hooks, void *arg) {
    struct progress *progress = memory_zeroed(sizeof *progress);
    *progress = (struct progress){
        .tenant = tenant, .intake = intake, .control = control, .number = number, .hooks = hooks, .arg = arg};
    forget_reading(progress);
    return progress;
}

void progress_close(struct progress *progress) {
    assert(!progress->busy);
    forget_reading(progress);
    json_decref(progress->anchors);
    free(progress);
}

/* Whether this worker has the partition, and has not been assigned it anew since the `open` call. */
static bool is_reader(const struct progress *progress) {
    return progress->assigned && !progress->reassigned;
}

bool progress_is_trusted(const struct progress *progress) {
    return is_reader(progress) && progress->stage == STAGE_READING && !progress->doubted;
}

static void go_on(struct progress *progress) {
    if (progress_is_trusted(progress) && !progress->tenant->context->stopped)
        progress->hooks->trusted(progress->arg);
    step(progress);
}

/* Takes args. */
static void call(struct progress *progress, const char *name, json_t *args, script_fn *done) {
    json_object_update_new(args,
                           value_pack("{sssoss}", "step", name, "log",
                                      record_log_name(progress->control, progress->number), "token", progress->token));
    progress->busy = true;
    script_call(progress->tenant, SCRIPT_PROGRESS, args, NULL, 0, done, progress);
}

static struct anchor anchor_at(const json_t *anchors, size_t index) {
    const json_t *value = json_array_get(anchors, index);
    const char *fingerprint = value_get_text(value, "fingerprint");
    struct anchor anchor = {.offset = value_get_int(value, "offset", -1)};
    (void)snprintf(anchor.fingerprint, sizeof anchor.fingerprint, "%s", fingerprint ? fingerprint : "");
    return anchor;
}

static void push_span(struct progress *progress, int64_t floor) {
    progress->newest = (struct span){.before = progress->newest.last,
                                     .last = progress->last,
                                     .floor = floor,
                                     .answered = progress->noted + progress->unnoted.len / sizeof(struct record_place)};
    buffer_append(&progress->spans, &progress->newest, sizeof progress->newest);
}

/* Call once the partition is known to hold `anchor`, and so to match all that Redis has noted. */
static void start_reading(struct progress *progress, struct anchor anchor) {
    if (!is_reader(progress)) { /* The backlog's floor may predate a replacement, so it must not be noted. */
        forget_reading(progress);
        return;
    }
    if (progress->restart_at >= 0 && progress->first_offset < 0) {
        progress->hooks->restarted(progress->arg);
        intake_restart(progress->intake, progress->control, progress->number, progress->restart_at);
    }
    if (progress->must_note) { /* Another reader may have written to Redis since, so check this span again. */
        progress->checked.before = progress->checked.last;
        struct buffer spans = {0};
        buffer_append(&spans, &progress->checked, sizeof progress->checked);
        buffer_append(&spans, progress->spans.data, progress->spans.len);
        buffer_free(&progress->spans);
        progress->spans = spans;
        progress->must_note = false;
    }
    if (anchor.offset > progress->last.offset)
        progress->last = anchor;
    if (progress->newest.last.offset < 0)
        progress->newest.last = progress->last;
    progress->changed = false;
    progress->checked_at_ms = clock_steady_ms();
    progress->stage = STAGE_READING;
}

static void on_opened(void *arg, const struct script_reply *reply, const struct error *err) {
    struct progress *progress = arg;
    progress->busy = false;
    if (err)
        return;
    json_decref(progress->anchors);
    progress->anchors = json_incref(value_get(reply->answer, "anchors"));
    progress->restart_at = value_get_int(reply->answer, "restart_at", -1);
    progress->stage = STAGE_MATCHING;
    step(progress);
}

static void on_rewound(void *arg, const struct script_reply *reply, const struct error *err) {
    struct progress *progress = arg;
    progress->busy = false;
    if (!script_says(reply, "rewound")) { /* Reopen with a new token, which voids this call if it arrives late. */
        progress->stage = STAGE_OPENING;
        return;
    }
    progress->restart_at = value_get_int(reply->answer, "restart_at", 0);
    log_warn("partition_replaced", "{sssssisI}", "namespace", progress->tenant->namespace, "topic",
             record_topic_suffix(&(struct record_place){.control = progress->control}), "partition", progress->number,
             "restart_at", (json_int_t)progress->restart_at);
    forget_reading(progress);
    if (!progress->tenant->context->stopped)
        start_reading(progress, anchor_at(progress->anchors, 0));
    go_on(progress);
}

static void on_noted(void *arg, const struct script_reply *reply, const struct error *err) {
    struct progress *progress = arg;
    progress->busy = false;
    if (err || progress->tenant->context->stopped)
        return;
    if (script_says(reply, "noted")) {
        buffer_consume(&progress->unnoted, progress->noting * sizeof(struct record_place));
        progress->noted += progress->noting;
        progress->must_note = progress->noted < progress->checked.answered;
        if (!progress->must_note && progress->checked.floor && is_reader(progress))
            intake_commit(progress->intake, progress->control, progress->number, progress->checked.floor);
        if (!progress->unnoted.len)
            buffer_free(&progress->unnoted);
    } else if (is_reader(progress)) { /* Redis has lost data, or a worker wrongly thinks itself the reader. */
        progress->stage = STAGE_OPENING;
    } else { /* The next reader finds these records pinned, and replies again. */
        forget_reading(progress);
    }
    step(progress);
}

static void note(struct progress *progress) {
    const struct span *span = &progress->checked;
    size_t waiting = span->answered - progress->noted;
    progress->noting = waiting < NOTES_PER_CALL ? waiting : NOTES_PER_CALL;
    json_t *records = must(json_array());
    const struct record_place *places = (const void *)progress->unnoted.data;
    for (size_t i = 0; i < progress->noting; i++) {
        json_array_append_new(records, json_integer(places[i].offset));
        json_array_append_new(records, json_integer(places[i].time_ms));
    }
    /* Sends the floor only with the span's last replies. If the floor passed a record that is not yet noted, a crash
     * would leave that record's pin in Redis for ever. */
    int64_t floor = waiting > NOTES_PER_CALL ? 0 : span->floor;
    call(progress, "note",
         value_pack("{sosbsIsIs{sIss}}", "records", records, "deferring", progress->deferring, "from",
                    (json_int_t)progress->first_offset, "floor", (json_int_t)floor, "anchor", "offset",
                    (json_int_t)span->last.offset, "fingerprint", span->last.fingerprint),
         on_noted);
}

/* The anchor that must be fetched next. */
static struct anchor anchor_to_check(const struct progress *progress) {
    if (progress->stage == STAGE_MATCHING)
        return anchor_at(progress->anchors, 0);
    return progress->spans.len ? ((const struct span *)progress->spans.data)->before : progress->last;
}

static void take_check(struct progress *progress, bool unchanged) {
    progress->checked_at_ms = clock_steady_ms();
    unchanged &= !progress->refuted || progress->stage == STAGE_MATCHING;
    progress->changed |= !unchanged;
    if (progress->stage == STAGE_MATCHING) {
        if (!unchanged)
            json_array_remove(progress->anchors, 0);
        else if (progress->changed)
            progress->stage = STAGE_REWINDING;
        else
            start_reading(progress, anchor_at(progress->anchors, 0));
    } else if (!unchanged) {
        forget_reading(progress);
    } else if (progress->spans.len) {
        progress->checked = *(const struct span *)progress->spans.data;
        buffer_consume(&progress->spans, sizeof(struct span));
        progress->must_note = true;
    } else {
        progress->doubted = progress->went_back = false;
    }
    go_on(progress);
}

static void on_probed(void *arg, const struct probe_answer *answer, const struct error *err) {
    struct progress *progress = arg;
    progress->busy = false;
    progress->failing = err && err->kind != ERROR_GONE;
    struct context *context = progress->tenant->context;
    progress->probe_at_ms = progress->failing ? clock_steady_ms() + PROBE_RETRY_MS : 0;
    if (progress->failing && !context->stopped)
        fleet_log_outage(&context->kafka_logged_at_ms, "kafka", err);
    const char *fingerprint = err ? NULL : answer->fingerprint;
    /* If retention has removed the anchor, it has removed all before it too, and nothing noted can be read again. */
    if (!progress->failing)
        take_check(progress, err || strcmp(fingerprint, anchor_to_check(progress).fingerprint) == 0);
}

static void check(struct progress *progress) {
    int64_t offset = anchor_to_check(progress).offset;
    /* Nothing can replace a topic of the embedded stack. */
    if (offset < 0 || progress->tenant->context->settings->embedded) {
        take_check(progress, progress->last.offset >= 0 || !progress->went_back || progress->stage == STAGE_MATCHING);
        return;
    }
    if (clock_steady_ms() < progress->probe_at_ms)
        return;
    progress->busy = true;
    struct probe_order order = {.partition = progress->number, .anchor = offset};
    intake_probe(progress->intake, progress->control, &order, on_probed, progress);
}

/* Starts the next call, if none is under way. A call that fails is tried again at the next update. */
static void step(struct progress *progress) {
    if (progress->busy || !script_can_call(progress->tenant))
        return;
    bool reading = progress->stage == STAGE_READING;
    if (reading && progress->must_note) {
        note(progress);
    } else if (reading && (progress->spans.len || (progress->doubted && is_reader(progress)))) {
        check(progress);
    } else if (!progress->assigned) {
        return;
    } else if (progress->reassigned || progress->stage == STAGE_OPENING) {
        if (progress->reassigned)
            forget_reading(progress);
        progress->changed &= !progress->reassigned;
        progress->reassigned = false;
        random_hex(progress->token, sizeof progress->token - 1);
        call(progress, "open", must(json_object()), on_opened);
    } else if (progress->stage == STAGE_MATCHING) {
        check(progress);
    } else if (progress->stage == STAGE_REWINDING) {
        call(progress, "rewind", value_pack("{sI}", "keep", (json_int_t)anchor_at(progress->anchors, 0).offset),
             on_rewound);
    }
}

void progress_assign(struct progress *progress) {
    progress->assigned = progress->reassigned = true;
    step(progress);
}

void progress_revoke(struct progress *progress) {
    progress->assigned = false;
}

void progress_doubt(struct progress *progress) {
    progress->doubted = true;
    step(progress);
}

void progress_went_back(struct progress *progress) {
    progress->went_back = true;
    progress_doubt(progress);
}

void progress_refute(struct progress *progress) {
    progress->refuted = true;
    progress_doubt(progress);
}

struct anchor progress_last_anchor(const struct progress *progress) {
    return progress->last;
}

void progress_read(struct progress *progress, const struct record *record) {
    assert(progress_is_trusted(progress));
    if (progress->first_offset < 0)
        progress->first_offset = record->place.offset;
    if (record->place.offset <= progress->last.offset)
        return;
    progress->last.offset = record->place.offset;
    record_fingerprint(progress->last.fingerprint, record);
    if (progress->newest.last.offset < 0)
        progress->newest.last = progress->last;
}

void progress_answered(struct progress *progress, const struct record_place *place) {
    if (progress->first_offset >= 0) /* Otherwise it was read from a partition that has since been replaced. */
        buffer_append(&progress->unnoted, place, sizeof *place);
}

static bool has_news(const struct progress *progress, int64_t floor) {
    const struct span *newest = &progress->newest;
    return floor != newest->floor || progress->last.offset != newest->last.offset ||
           progress->noted + progress->unnoted.len / sizeof(struct record_place) != newest->answered;
}

void progress_update(struct progress *progress, int64_t floor, bool deferring) {
    progress->deferring = deferring;
    /* Add no span while `doubted` is set: a check of `last` may be under way, and its answer would be mistaken for the
     * span's. */
    bool may_add = progress->stage == STAGE_READING && !progress->reassigned && !progress->doubted &&
                   progress->spans.len < MAX_SPANS * sizeof(struct span);
    if (may_add && has_news(progress, floor))
        push_span(progress, floor);
    else if (progress_is_trusted(progress) && clock_steady_ms() - progress->checked_at_ms >= IDLE_CHECK_MS)
        progress->doubted = true;
    step(progress);
}

bool progress_is_noted(const struct progress *progress, int64_t floor) {
    return progress->failing || progress->stage != STAGE_READING || progress->reassigned ||
           (!progress->must_note && !progress->spans.len && (progress->doubted || !has_news(progress, floor)));
}
