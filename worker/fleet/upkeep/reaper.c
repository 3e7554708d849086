#include "worker/fleet/upkeep/reaper.h"

#include <assert.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/upkeep/rescues.h"

#define REAP_INTERVAL_MS 500
#define MAX_ORDERS 16 /* Taken from Redis and not yet carried out. */
#define SWEEP_BATCH 500
#define EMBEDDED_MAX_RESULTS 10000
#define FORGET_BATCH 500
#define RETIRED_LEASES 6 /* A replaced checkpoint is kept for this many leases, in case Redis goes back in time. */

/* What Redis has yet to be told. */
struct report {
    json_t *destroyed, *discarded;
};

struct reaper {
    struct tenant *tenant;
    destroyed_fn *destroyed;
    void *arg;
    struct report unsent, sending;
    struct rescues rescues; /* Of sessions that their deadlines suspend. */
    /* `saving` maps a sandbox's id to the session being saved. `failed` lists the sessions that cannot be saved, and is
     * sent to Redis only once. */
    json_t *saving, *failed;
    json_t *results;       /* The times of reaper_note_result(), by id, the oldest first. */
    size_t reported_saves; /* In the call that is under way. */
    bool reaping;          /* `sending` is on its way to Redis. */
    int64_t destroying, reap_at_ms, sweep_at_ms;
    char swept_fleet[FLEET_ID_SIZE]; /* The label that is being listed, or empty. */
};

struct order {
    struct reaper *reaper;
    char *text; /* The ref exactly as Redis has it, which is the order's name there. */
    struct sandbox_ref ref;
    done_fn *done;
    void *arg;
};

static struct report report_open(void) {
    return (struct report){must(json_array()), must(json_array())};
}

static void report_close(struct report *report) {
    json_decref(report->destroyed);
    json_decref(report->discarded);
}

static void on_rescue_ended(void *arg, const char *sandbox_id, const struct error *err) {
    struct reaper *reaper = arg;
    if (err && (err->kind == ERROR_INVALID || err->kind == ERROR_GONE))
        json_array_append(reaper->failed, json_object_get(reaper->saving, sandbox_id));
    json_object_del(reaper->saving, sandbox_id);
    reaper->reap_at_ms = 0;
}

struct reaper *reaper_open(struct tenant *tenant, destroyed_fn *destroyed, void *arg) {
    struct reaper *reaper = memory_zeroed(sizeof *reaper);
    *reaper = (struct reaper){.tenant = tenant, .destroyed = destroyed, .arg = arg, .unsent = report_open()};
    reaper->rescues = rescues_open(tenant, on_rescue_ended, reaper);
    reaper->saving = must(json_object());
    reaper->failed = must(json_array());
    reaper->results = must(json_object());
    return reaper;
}

static void reap(struct reaper *reaper);

static void on_destroyed(void *arg, const struct error *err) {
    struct order *order = arg;
    struct reaper *reaper = order->reaper;
    struct context *context = reaper->tenant->context;
    reaper->destroying--;
    if (!err) {
        json_array_append_new(reaper->unsent.destroyed, json_string(order->text));
        reap(reaper);
        reaper->destroyed(reaper->arg, order->ref.id);
    } else if (!context->stopped) { /* The order stays in Redis, and falls due again. */
        fleet_log_outage(&context->backend_logged_at_ms, order->ref.backend, err);
    }
    if (order->done)
        order->done(order->arg, err);
    free(order->text);
    free(order);
}

static void destroy(struct reaper *reaper, const char *ref, done_fn *done, void *arg) {
    struct order *order = memory_zeroed(sizeof *order);
    *order = (struct order){.reaper = reaper, .text = text_copy(ref), .ref = stored_ref(ref), .done = done, .arg = arg};
    reaper->destroying++;
    sandboxes_dismiss(reaper->tenant->context->io.sandboxes, &order->ref, reaper->tenant->secret);
    sandboxes_destroy(reaper->tenant->context->io.sandboxes, &order->ref, on_destroyed, order);
}

void reaper_destroy_now(struct reaper *reaper, const struct sandbox_ref *ref) {
    assert(reaper->tenant->context->settings->embedded);
    scoped_text char *text = stored_ref_text(ref);
    destroy(reaper, text, NULL, NULL);
}

bool reaper_carry_out(struct reaper *reaper, const struct script_reply *reply, done_fn *done, void *arg) {
    const struct tenant *tenant = reaper->tenant;
    size_t index;
    json_t *ref, *pair;
    json_array_foreach (value_get(reply->answer, "retired"), index, pair)
        checkpoint_retire(tenant->context->io.checkpoints, tenant->namespace,
                          json_string_value(json_array_get(pair, 0)), json_string_value(json_array_get(pair, 1)));
    json_array_foreach (value_get(reply->answer, "destroy"), index, ref)
        destroy(reaper, json_string_value(ref), index ? NULL : done, arg);
    return index > 0;
}

void reaper_discard(struct reaper *reaper, const struct sandbox_ref *ref) {
    scoped_text char *text = ref->site[0] ? stored_ref_text(ref) : NULL;
    json_array_append_new(reaper->unsent.discarded, value_pack("{ssss*}", "id", ref->id, "ref", text));
    reaper->reap_at_ms = 0;
}

void reaper_note_result(struct reaper *reaper, const char *id, int64_t sent_at_ms) {
    if (!reaper->tenant->context->settings->embedded)
        return;
    json_object_del(reaper->results, id);
    json_object_set_new(reaper->results, id, json_integer(sent_at_ms));
    if (json_object_size(reaper->results) >= EMBEDDED_MAX_RESULTS + FORGET_BATCH)
        reap(reaper);
}

/* Removes and returns the oldest results beyond EMBEDDED_MAX_RESULTS, or NULL if there are none. If the call that tells
 * Redis to forget them fails, they expire as they would in a fleet. */
static json_t *take_oldest_results(struct reaper *reaper) {
    json_t *oldest = json_object_size(reaper->results) > EMBEDDED_MAX_RESULTS ? must(json_object()) : NULL;
    while (json_object_size(reaper->results) > EMBEDDED_MAX_RESULTS) {
        void *first = json_object_iter(reaper->results);
        json_object_set(oldest, json_object_iter_key(first), json_object_iter_value(first));
        json_object_del(reaper->results, json_object_iter_key(first));
    }
    return oldest;
}

/* Logs the event for each name, without a session key's prefix. Returns the number of names. */
static size_t log_each(const struct tenant *tenant, const json_t *names, const char *event, const char *field) {
    size_t index;
    json_t *name;
    json_array_foreach (names, index, name) {
        const char *text = json_string_value(name), *colon = strchr(text, ':');
        log_info(event, "{ssss}", "namespace", tenant->namespace, field, colon ? colon + 1 : text);
    }
    return index;
}

static void follow_deadlines(struct reaper *reaper, const json_t *answer) {
    const struct tenant *tenant = reaper->tenant;
    for (size_t i = 0; value_get_flag(answer, "looked") && i < reaper->reported_saves; i++)
        json_array_remove(reaper->rescues.saved, 0);
    size_t index;
    json_t *item;
    json_array_foreach (value_get(answer, "passed"), index, item)
        log_info("deadline_passed", "{sssssO}", "namespace", tenant->namespace, "session",
                 strchr(value_get_text(item, "session"), ':') + 1, "action", value_get(item, "action"));
    if (tenant->context->leaving || tenant->context->stopped)
        return;
    json_array_foreach (value_get(answer, "to_save"), index, item) {
        struct sandbox_ref ref = stored_ref(value_get_text(item, "ref"));
        json_object_set(reaper->saving, ref.id, value_get(item, "session"));
        rescues_start(&reaper->rescues, item);
    }
    json_array_foreach (value_get(answer, "unreached"), index, item) {
        struct sandbox_ref ref = stored_ref(json_string_value(item));
        sandboxes_discover(tenant->context->io.sandboxes, &ref);
    }
}

static void on_reaped(void *arg, const struct script_reply *reply, const struct error *err) {
    struct reaper *reaper = arg;
    struct tenant *tenant = reaper->tenant;
    reaper->reaping = false;
    if (script_says(reply, "reaped")) {
        tenant->counters.reaped += log_each(tenant, value_get(reply->answer, "reaped"), "reaped", "session");
        reaper_carry_out(reaper, reply, NULL, NULL);
        follow_deadlines(reaper, reply->answer);
        if (value_get_flag(reply->answer, "more") || json_array_size(reaper->unsent.destroyed))
            reaper->reap_at_ms = 0;
        if (value_get_flag(reply->answer, "deferred"))
            json_array_extend(reaper->unsent.discarded, reaper->sending.discarded);
    } else {
        json_array_extend(reaper->unsent.destroyed, reaper->sending.destroyed);
        json_array_extend(reaper->unsent.discarded, reaper->sending.discarded);
    }
    report_close(&reaper->sending);
}

static bool can_call(const struct tenant *tenant) {
    return tenant->joined && !tenant->context->leaving && script_can_call(tenant);
}

static void reap(struct reaper *reaper) {
    if (reaper->reaping || !can_call(reaper->tenant))
        return;
    reaper->reaping = true;
    reaper->reap_at_ms = clock_steady_ms() + REAP_INTERVAL_MS;
    reaper->sending = reaper->unsent;
    reaper->unsent = report_open();
    bool full = reaper->tenant->context->draining || reaper->destroying > MAX_ORDERS;
    const struct settings *settings = reaper->tenant->context->settings;
    json_t *args =
        value_pack("{sOsOsIsI}", "destroyed", reaper->sending.destroyed, "discarded", reaper->sending.discarded,
                   "limit", (json_int_t)(full ? 0 : MAX_ORDERS - reaper->destroying), "retired_ms",
                   (json_int_t)(settings->embedded ? 0 : RETIRED_LEASES * settings->lease_ms));
    reaper->reported_saves = json_array_size(reaper->rescues.saved);
    size_t saves = reaper->tenant->context->draining ? 0 : RESCUES_MAX - rescues_count(&reaper->rescues);
    json_object_update_new(args, value_pack("{sosOsIsI}", "saving", rescues_sessions(&reaper->rescues), "saved",
                                            reaper->rescues.saved, "saves", (json_int_t)saves, "unreachable_ms",
                                            (json_int_t)settings->unreachable_timeout_ms));
    json_object_update_new(args,
                           value_pack("{soso*}", "failed", reaper->failed, "forget", take_oldest_results(reaper)));
    reaper->failed = must(json_array());
    script_call(reaper->tenant, SCRIPT_REAP, args, NULL, 0, on_reaped, reaper);
}

static void on_swept(void *arg, const struct script_reply *reply, const struct error *err) {
    struct reaper *reaper = arg;
    if (!script_says(reply, "swept"))
        return;
    reaper->tenant->counters.swept += log_each(reaper->tenant, value_get(reply->answer, "orphans"), "swept", "sandbox");
    reaper->reap_at_ms = 0;
}

static void on_listed(void *arg, const struct sandbox_ref *refs, size_t count) {
    struct reaper *reaper = arg;
    for (size_t at = 0; at < count && can_call(reaper->tenant);) {
        json_t *listed = must(json_array());
        while (at < count && json_array_size(listed) < SWEEP_BATCH) {
            scoped_text char *text = stored_ref_text(&refs[at++]);
            json_array_append_new(listed, json_string(text));
        }
        json_t *args = value_pack("{sssosI}", "fleet", reaper->swept_fleet, "listed", listed, "unreachable_ms",
                                  (json_int_t)reaper->tenant->context->settings->unreachable_timeout_ms);
        script_call(reaper->tenant, SCRIPT_SWEEP, args, NULL, 0, on_swept, reaper);
    }
    reaper->swept_fleet[0] = '\0';
}

static bool has_reported_all(const struct reaper *reaper) {
    return !reaper->destroying && !reaper->reaping && !json_array_size(reaper->unsent.destroyed) &&
           !json_array_size(reaper->unsent.discarded);
}

void reaper_tick(struct reaper *reaper) {
    const struct tenant *tenant = reaper->tenant;
    const struct context *context = tenant->context;
    int64_t now_ms = clock_steady_ms();
    if (now_ms >= reaper->reap_at_ms || (context->draining && !has_reported_all(reaper)))
        reap(reaper);
    if (now_ms >= reaper->sweep_at_ms && !reaper->swept_fleet[0] && !context->draining && can_call(tenant) &&
        !context->settings->embedded) {
        reaper->sweep_at_ms = now_ms + context->settings->sweep_interval_ms;
        memcpy(reaper->swept_fleet, tenant->fleet_id, sizeof reaper->swept_fleet);
        sandboxes_list(context->io.sandboxes, reaper->swept_fleet, tenant->namespace, on_listed, reaper);
    }
}

bool reaper_is_destroying(const struct reaper *reaper) {
    return reaper->destroying > 0;
}

bool reaper_is_idle(const struct reaper *reaper) {
    return has_reported_all(reaper) && !reaper->rescues.running && !json_array_size(reaper->rescues.saved);
}

void reaper_stop(struct reaper *reaper) {
    rescues_abandon(&reaper->rescues);
}

void reaper_close(struct reaper *reaper) {
    assert(!reaper->destroying && !reaper->reaping);
    report_close(&reaper->unsent);
    rescues_close(&reaper->rescues);
    json_decref(reaper->saving);
    json_decref(reaper->failed);
    json_decref(reaper->results);
    free(reaper);
}
