#include "worker/fleet/capacity/pool.h"

#include <assert.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/policy.h"
#include "worker/fleet/capacity/held_sandbox.h"
#include "worker/fleet/redis/stored.h"

#define SHRINK_AFTER_MS 30000 /* extra_spares is halved after this long in which no job found the pool empty. */
#define SETTLE_MS 1000        /* After this long, a new sandbox uses about as much memory as it is going to. */
#define SUSPEND_MAX_MS 5000   /* A suspended session's sandbox should be gone by then. */
#define RESTORE_PAUSE_MS 1000 /* How long the pool creates no spares after a restore has taken a spare. */

struct pool *pool_open(struct tenant *tenant, struct scheduler *scheduler, struct reaper *reaper) {
    struct pool *pool = memory_zeroed(sizeof *pool);
    *pool = (struct pool){.tenant = tenant, .scheduler = scheduler, .reaper = reaper};
    return pool;
}

void pool_close(struct pool *pool) {
    assert(!pool->sandboxes && !pool->creating);
    free(pool);
}

static struct held_sandbox *find(const struct pool *pool, const char *id) {
    struct held_sandbox *sandbox;
    HASH_FIND_STR(pool->sandboxes, id, sandbox);
    return sandbox;
}

static int64_t spare_count(const struct pool *pool) {
    return scheduler_used(pool->scheduler, pool->tenant, USAGE_SPARES);
}

static struct held_sandbox *find_spare(const struct pool *pool, enum stage least) {
    for (struct held_sandbox *sandbox = pool->spares; sandbox; sandbox = sandbox->spare_next)
        if (sandbox->stage >= least)
            return sandbox;
    return NULL;
}

/* A job that states sandbox options gets no spare: only creating a sandbox tells whether the backend can enforce those
 * options. */
static bool fits_spares(const struct pool *pool, const struct sandbox_request *request) {
    return strcmp(request->options, pool->tenant->context->default_options_text) == 0 &&
           !json_object_size(request->stated) && !request->snapshot;
}

struct sandbox_kind pool_kind_of(const struct pool *pool, const struct sandbox_request *request, json_t **options) {
    const struct context *context = pool->tenant->context;
    bool usual = strcmp(request->options, context->default_options_text) == 0;
    *options = usual ? json_incref(context->default_options) : stored_value(request->options);
    const char *backend = value_get_text(*options, "backend"), *image = value_get_text(*options, "image");
    scoped_json json_t *only_backend = value_pack("{ss?}", "backend", backend);
    scoped_json json_t *defaults = usual ? NULL : policy_options(context->settings, only_backend);
    int64_t memory_mb = value_get_int(*options, "memory_mb", 0);
    return (struct sandbox_kind){.backend = backend ? backend : "",
                                 .image = usual || (image && value_has_text(defaults, "image", image)) ? NULL : image,
                                 .memory_mb = memory_mb > 0 ? memory_mb : 1,
                                 .fits_spares = fits_spares(pool, request)};
}

/* A fork's copies are restored at about the same time, and creating new spares then would compete with them for the
 * CPU. At least one tick passes between two pauses, so a stream of restores cannot keep the pool empty. */
static void pause_refill(struct pool *pool) {
    int64_t now_ms = clock_steady_ms();
    if (now_ms >= pool->refill_at_ms + (int64_t)2 * FLEET_TICK_MS)
        pool->refill_at_ms = now_ms + RESTORE_PAUSE_MS;
}

bool pool_provide(struct borrower *borrower, const struct sandbox_request *request) {
    struct pool *pool = borrower->pool;
    const struct settings *settings = pool->tenant->context->settings;
    struct held_sandbox *spare = fits_spares(pool, request) ? find_spare(pool, STAGE_READY) : NULL;
    held_sandbox_lend_spare(spare ? spare : held_sandbox_open(pool, NULL, request->options), borrower, request);
    if (spare) {
        pool->tenant->counters.pool_hits++;
        if (request->checkpoint)
            pause_refill(pool);
        return !held_sandbox_start_restore(spare);
    }
    if (settings->pool_size && fits_spares(pool, request)) {
        pool->extra_spares += pool->extra_spares < settings->pool_size * (settings->pool_growth - 1);
        pool->shrink_at_ms = clock_steady_ms() + SHRINK_AFTER_MS;
    }
    pool->tenant->counters.pool_misses++;
    held_sandbox_start_creation(borrower->sandbox);
    return false;
}

json_t *pool_describe_spare(const struct borrower *borrower) {
    const struct held_sandbox *sandbox = borrower->sandbox;
    if (!sandbox || sandbox->bound || sandbox->stage != STAGE_READY)
        return NULL;
    scoped_json json_t *options = stored_value(sandbox->request.options);
    scoped_text char *ref = stored_ref_text(&sandbox->ref);
    json_int_t idle_ms = (json_int_t)(json_number_value(value_get(options, "idle_timeout_s")) * 1000);
    return value_pack("{sssssssssIss*ss*so*}", "id", sandbox->ref.id, "ref", ref, "site", sandbox->ref.site, "options",
                      sandbox->request.options, "idle_ms", idle_ms, "checkpoint",
                      sandbox->lost ? sandbox->request.checkpoint : NULL, "lost", sandbox->lost, "snapshot",
                      sandbox->request.snapshot ? json_true() : NULL);
}

const struct sandbox_ref *pool_find_ref(const struct pool *pool, const char *id) {
    const struct held_sandbox *sandbox = id ? find(pool, id) : NULL;
    return sandbox && sandbox->bound ? &sandbox->ref : NULL;
}

struct link *pool_find_link(const struct pool *pool, const char *id) {
    const struct held_sandbox *sandbox = find(pool, id);
    return sandbox && sandbox->stage == STAGE_READY ? sandbox->link : NULL;
}

bool pool_attach(struct borrower *borrower, const struct sandbox_ref *ref, const json_t *options, int64_t epoch) {
    struct held_sandbox *sandbox = find(borrower->pool, ref->id);
    if (borrower->sandbox != sandbox)
        pool_return(borrower);
    if (sandbox && sandbox->borrower && sandbox->borrower != borrower) {
        struct error why;
        error_set(&why, ERROR_STALE, "the session has gone on to another job");
        held_sandbox_fail(sandbox, &why);
        sandbox = NULL;
    }
    if (!sandbox) {
        scoped_text char *text = stored_text(options);
        sandbox = held_sandbox_open(borrower->pool, ref->id, text);
        sandbox->ref = *ref;
        held_sandbox_start_link(sandbox, epoch);
    } else if (sandbox->stage == STAGE_OBSERVED) {
        link_close(sandbox->link);
        held_sandbox_start_link(sandbox, epoch);
    }
    sandbox->bound = true;
    held_sandbox_lend(sandbox, borrower);
    return sandbox->stage == STAGE_READY;
}

struct link *pool_link(const struct borrower *borrower) {
    assert(borrower->sandbox && borrower->sandbox->stage == STAGE_READY);
    return borrower->sandbox->link;
}

void pool_return(struct borrower *borrower) {
    if (borrower->sandbox && borrower->sandbox->bound)
        held_sandbox_end_loan(borrower->sandbox);
    pool_disconnect(borrower);
}

void pool_disconnect(struct borrower *borrower) {
    if (borrower->sandbox)
        held_sandbox_close(borrower->sandbox);
}

void pool_forget_destroyed(struct pool *pool, const char *id) {
    struct held_sandbox *sandbox = find(pool, id);
    struct error why;
    error_set(&why, ERROR_GONE, "the sandbox was destroyed");
    if (sandbox)
        held_sandbox_fail(sandbox, &why);
}

void pool_disconnect_all(struct pool *pool, const struct error *why) {
    while (pool->sandboxes)
        held_sandbox_fail(pool->sandboxes, why);
}

void pool_destroy_all(struct pool *pool) {
    while (pool->sandboxes) {
        struct held_sandbox *sandbox = pool->sandboxes;
        assert(!sandbox->borrower);
        if (sandbox->bound)
            reaper_destroy_now(pool->reaper, &sandbox->ref);
        held_sandbox_close(sandbox);
    }
}

bool pool_evict_spare(struct pool *pool) {
    struct held_sandbox *sandbox = find_spare(pool, STAGE_READY);
    if (!sandbox)
        return false;
    held_sandbox_close(sandbox);
    return true;
}

void pool_discard_spare(struct pool *pool, const char *id) {
    struct held_sandbox *sandbox = find(pool, id);
    if (sandbox && sandbox->pooled)
        held_sandbox_close(sandbox);
}

static void on_suspended(void *arg, const struct script_reply *reply, const struct error *err) {
    struct pool *pool = arg;
    if (!script_says(reply, "suspended") || pool->tenant->context->stopped)
        return;
    size_t index;
    const json_t *item;
    json_array_foreach (value_get(reply->answer, "suspended"), index, item)
        log_info("suspended", "{ssss}", "namespace", pool->tenant->namespace, "session",
                 strchr(json_string_value(item), ':') + 1);
    pool->tenant->counters.suspended += index;
    json_array_foreach (value_get(reply->answer, "kept"), index, item) {
        struct held_sandbox *sandbox = find(pool, json_string_value(item));
        if (sandbox && !sandbox->borrower && sandbox->suspending_until_ms) {
            text_replace(&sandbox->session, NULL);
            held_sandbox_recount(sandbox, true);
        }
    }
    reaper_carry_out(pool->reaper, reply, NULL, NULL);
}

/* Returns the durable sandbox that has been idle longest, or NULL. Sandboxes that are already being suspended are
 * skipped, and counted in *suspending. */
static struct held_sandbox *find_longest_idle(const struct pool *pool, int64_t *suspending) {
    struct held_sandbox *longest = NULL;
    *suspending = 0;
    for (struct held_sandbox *sandbox = pool->sandboxes; sandbox; sandbox = sandbox->hh.next) {
        if (!sandbox->session || sandbox->borrower)
            continue;
        if (sandbox->suspending_until_ms > clock_steady_ms())
            ++*suspending;
        else if (!longest || sandbox->used_at_ms < longest->used_at_ms)
            longest = sandbox;
    }
    return longest;
}

int64_t pool_suspend_idle(struct pool *pool, int64_t count) {
    scoped_json json_t *idle = must(json_array());
    int64_t suspending;
    for (struct held_sandbox *sandbox; (sandbox = find_longest_idle(pool, &suspending)) && suspending < count;) {
        sandbox->suspending_until_ms = clock_steady_ms() + SUSPEND_MAX_MS;
        json_array_append_new(idle, value_pack("{ssss}", "session", sandbox->session, "sandbox", sandbox->ref.id));
    }
    if (json_array_size(idle))
        script_call(pool->tenant, SCRIPT_SUSPEND, value_pack("{sO}", "idle", idle), NULL, 0, on_suspended, pool);
    return suspending;
}

static void note_measured(struct pool *pool) {
    struct held_sandbox *sandbox, *next;
    DL_FOREACH_SAFE2 (pool->unmeasured, sandbox, next, unmeasured_next) {
        if (sandbox->stage == STAGE_READY &&
            held_sandbox_site(sandbox).measured_at_ms >= sandbox->ready_at_ms + SETTLE_MS) {
            held_sandbox_set_measured(sandbox);
            held_sandbox_recount(sandbox, true);
        }
    }
}

static bool has_room_for_spare(const struct pool *pool) {
    const struct settings *settings = pool->tenant->context->settings;
    struct sandbox_kind kind = {.backend = settings->backend, .memory_mb = settings->defaults.memory_mb};
    return !scheduler_waiting(pool->scheduler, pool->tenant, NEED_SANDBOX) &&
           room_left(scheduler_room(pool->scheduler), pool->tenant, &kind);
}

void pool_tick(struct pool *pool) {
    const struct context *context = pool->tenant->context;
    note_measured(pool);
    if (clock_steady_ms() >= pool->shrink_at_ms) {
        pool->extra_spares /= 2;
        pool->shrink_at_ms = clock_steady_ms() + SHRINK_AFTER_MS;
    }
    int64_t wanted = context->draining ? 0 : context->settings->pool_size + pool->extra_spares;
    for (struct held_sandbox *sandbox; spare_count(pool) > wanted && (sandbox = find_spare(pool, STAGE_RESERVED));)
        held_sandbox_close(sandbox);
    while (spare_count(pool) < wanted && pool->tenant->joined && clock_steady_ms() >= pool->refill_at_ms &&
           has_room_for_spare(pool)) {
        struct held_sandbox *sandbox = held_sandbox_open(pool, NULL, context->default_options_text);
        sandbox->pooled = true;
        held_sandbox_recount(sandbox, true);
        held_sandbox_start_creation(sandbox);
    }
}

bool pool_is_creating(const struct pool *pool) {
    return pool->creating > 0;
}
