#include "worker/fleet/upkeep/evictions.h"

#include <assert.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/upkeep/rescues.h"

#define ASK_INTERVAL_MS 250

struct evictions {
    struct tenant *tenant;
    struct reaper *reaper;
    evicted_fn *evicted;
    void *arg;
    struct rescues rescues;
    /* Sandboxes that ended before they were saved. Redis is told only once, since the next job would find out
     * anyway. */
    json_t *gone;
    int64_t ask_at_ms;
    bool asking;
    size_t reported; /* The saves in the call that is under way. */
};

static void on_rescue_ended(void *arg, const char *sandbox_id, const struct error *err) {
    struct evictions *evictions = arg;
    if (err && err->kind == ERROR_GONE)
        json_array_append_new(evictions->gone, json_string(sandbox_id));
    evictions->ask_at_ms = 0;
}

struct evictions *evictions_open(struct tenant *tenant, struct reaper *reaper, evicted_fn *evicted, void *arg) {
    struct evictions *evictions = memory_zeroed(sizeof *evictions);
    *evictions = (struct evictions){.tenant = tenant,
                                    .reaper = reaper,
                                    .evicted = evicted,
                                    .arg = arg,
                                    .rescues = rescues_open(tenant, on_rescue_ended, evictions),
                                    .gone = must(json_array())};
    return evictions;
}

static void on_answer(void *arg, const struct script_reply *reply, const struct error *err) {
    struct evictions *evictions = arg;
    const struct tenant *tenant = evictions->tenant;
    evictions->asking = false;
    if (!script_says(reply, "evicting") || tenant->context->leaving || tenant->context->stopped)
        return;
    while (evictions->reported--)
        json_array_remove(evictions->rescues.saved, 0);
    size_t index;
    json_t *item;
    json_array_foreach (value_get(reply->answer, "moved"), index, item)
        log_info("evicted", "{sssssO}", "namespace", tenant->namespace, "session",
                 strchr(value_get_text(item, "session"), ':') + 1, "saved", value_get(item, "saved"));
    reaper_carry_out(evictions->reaper, reply, NULL, NULL);
    json_array_foreach (value_get(reply->answer, "sessions"), index, item)
        rescues_start(&evictions->rescues, item);
}

/* Whether any save is under way, or has ended and is not yet reported. */
static bool has_rescues(const struct evictions *evictions) {
    return evictions->rescues.running || json_array_size(evictions->rescues.saved) || json_array_size(evictions->gone);
}

void evictions_tick(struct evictions *evictions) {
    struct tenant *tenant = evictions->tenant;
    struct rescues *rescues = &evictions->rescues;
    if (evictions->asking || clock_steady_ms() < evictions->ask_at_ms || !tenant->joined || !script_can_call(tenant))
        return;
    scoped_json json_t *ids = sandboxes_evicted(tenant->context->io.sandboxes);
    if (!ids && !has_rescues(evictions))
        return;
    for (size_t i = 0; i < json_array_size(ids); i++)
        evictions->evicted(evictions->arg, json_string_value(json_array_get(ids, i)));
    evictions->asking = true;
    evictions->ask_at_ms = clock_steady_ms() + ASK_INTERVAL_MS;
    evictions->reported = json_array_size(rescues->saved);
    size_t limit = RESCUES_MAX - rescues_count(rescues);
    json_t *args = value_pack("{sO*sososOsI}", "evicted", ids, "saving", rescues_sandboxes(rescues), "gone",
                              evictions->gone, "saved", rescues->saved, "limit", (json_int_t)limit);
    evictions->gone = must(json_array());
    script_call(tenant, SCRIPT_EVICT, args, NULL, 0, on_answer, evictions);
}

/* A draining worker waits for this, since it may be the only one that has heard of an eviction. */
bool evictions_are_idle(const struct evictions *evictions) {
    scoped_json json_t *ids = sandboxes_evicted(evictions->tenant->context->io.sandboxes);
    return !ids && !has_rescues(evictions);
}

void evictions_abandon(struct evictions *evictions) {
    rescues_abandon(&evictions->rescues);
}

void evictions_close(struct evictions *evictions) {
    assert(!evictions->asking);
    rescues_close(&evictions->rescues);
    json_decref(evictions->gone);
    free(evictions);
}
