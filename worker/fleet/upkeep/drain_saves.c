#include "worker/fleet/upkeep/drain_saves.h"

#include <assert.h>

#include "common/base/clock.h"
#include "worker/fleet/upkeep/rescues.h"

/* The time between passes while jobs still run, since each job may leave a session to save. */
#define ASK_INTERVAL_MS 250
#define NAMES_PER_CALL 32

struct drain_saves {
    struct tenant *tenant;
    struct reaper *reaper;
    bool (*has_tasks)(void *arg);
    void *arg;
    struct rescues rescues;
    int64_t ask_at_ms, unsaved;
    int64_t gone; /* Sessions whose sandbox had gone before the drain, which it therefore does not lose. */
    bool asking, done;

    size_t reported; /* The saves in the call that is under way. */

    /* A pass looks at every session once. Its first call lists them, and each later one looks at a few. */
    json_t *unseen; /* The names that this pass has yet to get to, with the next one last. */
    bool final;     /* This pass began with no job or save running, and has found no session to save so far. */
};

static void on_rescue_ended(void *arg, const char *sandbox_id, const struct error *err) {
    struct drain_saves *saves = arg;
    saves->gone += err && err->kind == ERROR_GONE;
    saves->ask_at_ms = 0;
    drain_saves_tick(saves);
}

struct drain_saves *drain_saves_open(struct tenant *tenant, struct reaper *reaper, bool (*has_tasks)(void *arg),
                                     void *arg) {
    struct drain_saves *saves = memory_zeroed(sizeof *saves);
    *saves = (struct drain_saves){.tenant = tenant,
                                  .reaper = reaper,
                                  .has_tasks = has_tasks,
                                  .arg = arg,
                                  .rescues = rescues_open(tenant, on_rescue_ended, saves),
                                  .unsaved = -1,
                                  .unseen = must(json_array())};
    return saves;
}

static void on_answer(void *arg, const struct script_reply *reply, const struct error *err) {
    struct drain_saves *saves = arg;
    saves->asking = false;
    if (!script_says(reply, "save") || value_get(reply->answer, "waiting")) {
        json_array_clear(saves->unseen); /* The pass has missed some, so another must begin. */
        saves->final = false;
    }
    if (!script_says(reply, "save") || saves->tenant->context->leaving || saves->tenant->context->stopped)
        return;
    while (saves->reported--)
        json_array_remove(saves->rescues.saved, 0);
    reaper_carry_out(saves->reaper, reply, NULL, NULL);
    size_t count;
    json_t *session;
    json_array_foreach (value_get(reply->answer, "sessions"), count, session)
        rescues_start(&saves->rescues, session);
    const json_t *rest = value_get(reply->answer, "rest");
    for (size_t i = json_array_size(rest); i > 0; i--)
        json_array_append(saves->unseen, json_array_get(rest, i - 1));
    saves->final &= !count;
    if (json_array_size(saves->unseen))
        drain_saves_tick(saves);
    else
        saves->done = saves->final;
}

/* NULL if a new pass is to begin. */
static json_t *take_next_names(struct drain_saves *saves) {
    size_t left = json_array_size(saves->unseen);
    json_t *names = left ? must(json_array()) : NULL;
    for (; left > 0 && json_array_size(names) < NAMES_PER_CALL; left--) {
        json_array_append(names, json_array_get(saves->unseen, left - 1));
        json_array_remove(saves->unseen, left - 1);
    }
    return names;
}

void drain_saves_tick(struct drain_saves *saves) {
    const struct context *context = saves->tenant->context;
    if (!rescues_may_snapshot(&saves->rescues))
        rescues_skip_snapshots(&saves->rescues);
    if (!context->draining || context->leaving || drain_saves_are_done(saves) || saves->asking ||
        !saves->tenant->joined)
        return;
    size_t running = rescues_count(&saves->rescues);
    bool in_pass = json_array_size(saves->unseen) > 0;
    if (!in_pass)
        saves->final = !saves->has_tasks(saves->arg) && !running;
    if (running == RESCUES_MAX || (!in_pass && !saves->final && clock_steady_ms() < saves->ask_at_ms))
        return;
    saves->asking = true;
    saves->ask_at_ms = clock_steady_ms() + ASK_INTERVAL_MS;
    saves->reported = json_array_size(saves->rescues.saved);
    int64_t draining_ms = clock_steady_ms() - context->drain_began_ms;
    /* Wait up to half a lease (2.5 heartbeats) to hear from another worker, unless that leaves too little time to
     * save. */
    bool may_wait =
        draining_ms < context->settings->lease_ms / 2 && draining_ms < context->settings->drain_timeout_ms / 4;
    json_t *args = value_pack("{sOsIsIsbsb}", "saved", saves->rescues.saved, "limit",
                              (json_int_t)(RESCUES_MAX - running), "draining_ms", (json_int_t)draining_ms, "may_wait",
                              may_wait, "may_snapshot", rescues_may_snapshot(&saves->rescues));
    json_object_update_new(args, value_pack("{so*}", "names", take_next_names(saves)));
    script_call(saves->tenant, SCRIPT_DRAIN, args, NULL, 0, on_answer, saves);
}

static void on_counted(void *arg, const struct script_reply *reply, const struct error *err) {
    struct drain_saves *saves = arg;
    if (!script_says(reply, "counted") || saves->tenant->context->stopped)
        return;
    reaper_carry_out(saves->reaper, reply, NULL, NULL);
    int64_t unsaved = value_get_int(reply->answer, "unsaved", 0);
    saves->unsaved = unsaved > saves->gone ? unsaved - saves->gone : 0;
}

void drain_saves_finish(struct drain_saves *saves) {
    const struct context *context = saves->tenant->context;
    drain_saves_abandon(saves);
    if (context->settings->embedded) {
        saves->unsaved = 0;
    } else if (script_can_call(saves->tenant)) {
        json_t *args = value_pack("{sOsIsb}", "saved", saves->rescues.saved, "draining_ms",
                                  (json_int_t)(clock_steady_ms() - context->drain_began_ms), "last", true);
        script_call(saves->tenant, SCRIPT_DRAIN, args, NULL, 0, on_counted, saves);
    }
}

int64_t drain_saves_unsaved(const struct drain_saves *saves) {
    return saves->unsaved;
}

bool drain_saves_are_done(const struct drain_saves *saves) {
    return saves->done || saves->tenant->context->settings->embedded || !script_can_call(saves->tenant);
}

void drain_saves_abandon(struct drain_saves *saves) {
    rescues_abandon(&saves->rescues);
}

void drain_saves_close(struct drain_saves *saves) {
    assert(!saves->asking);
    rescues_close(&saves->rescues);
    json_decref(saves->unseen);
    free(saves);
}
