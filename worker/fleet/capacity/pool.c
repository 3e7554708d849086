#include "worker/fleet/capacity/pool.h"

#include <assert.h>
#include <stdio.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/backend_table.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/wire/policy.h"
#include "worker/fleet/redis/stored.h"
#include "worker/sandbox/proof.h"

#define REFILL_PAUSE_MS 5000  /* After a spare has failed. */
#define SHRINK_AFTER_MS 30000 /* Without a miss, what the pool has grown by is halved. */
#define SETTLE_MS 1000        /* After which a new sandbox uses about as much memory as it is going to. */
#define SUSPEND_MAX_MS 5000   /* A suspended session's sandbox should be gone by then. */

#define SNAPSHOT_ATTEMPTS 2

/* An observed sandbox's link is an observer's, because a save has taken its owner's. */
enum stage { STAGE_RESERVED, STAGE_CREATING, STAGE_LINKING, STAGE_RESTORING, STAGE_OBSERVED, STAGE_READY };

struct held_sandbox {
    struct pool *pool;
    enum stage stage;
    struct sandbox_ref ref; /* Only the id, until it is created. */
    struct sandbox_request request;
    struct link *link;
    struct transfer *restore;
    struct snapshot_fetch *fetch; /* A part of its creation. */
    char *lost; /* What the restore could not bring back, as JSON. NULL unless it has been restored. */
    struct borrower *borrower;
    bool bound;       /* Redis has given it to a session. */
    bool pooled;      /* It is one of the spares that wait for a job. */
    bool sessionless; /* It serves a job with no session. */
    bool closed;      /* It is off the table, and is freed once its creation ends. */

    /* From its options. */
    char backend[sizeof((struct sandbox_ref){0}).backend];
    int64_t memory_mb;
    bool durable;

    char *session;               /* If that is durable, unless Redis has refused to suspend it since its last job. */
    int64_t suspending_until_ms; /* Redis has been asked to do that. */
    int64_t used_at_ms;          /* When a job last returned it. */
    bool unmeasured;             /* The site's free memory may not show it yet. */
    int64_t ready_at_ms;
    int64_t counted[USAGE_OFFERS]; /* What the scheduler has been told of it. */
    struct held_sandbox *unmeasured_prev, *unmeasured_next;
    UT_hash_handle hh;
};

struct pool {
    struct tenant *tenant;
    struct scheduler *scheduler;
    struct reaper *reaper;
    struct held_sandbox *sandboxes; /* By id. */
    struct held_sandbox *unmeasured;
    int64_t creating, refill_at_ms;
    int64_t extra_spares, shrink_at_ms; /* Wanted beyond --pool-size, because jobs found the pool empty. */
};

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

/* Tells the scheduler of a change in any of the fields that it reads here. */
static void recount(struct held_sandbox *sandbox, bool exists) {
    bool reclaimable = sandbox->pooled || sandbox->sessionless || sandbox->closed || sandbox->session;
    int64_t uses[COUNT_OF(sandbox->counted)] = {
        [USAGE_SANDBOXES] = 1,
        [USAGE_SPARES] = sandbox->pooled,
        [USAGE_READY_SPARES] = sandbox->pooled && sandbox->stage == STAGE_READY,
        [USAGE_RECLAIMABLE] = reclaimable,
        [USAGE_RECLAIMABLE_MB] = reclaimable ? sandbox->memory_mb : 0,
        [USAGE_SUSPENDABLE] = sandbox->session && !sandbox->borrower && !sandbox->closed,
        [USAGE_LIMITS_MB] = sandbox->memory_mb,
        [USAGE_UNMEASURED_MB] = sandbox->unmeasured ? room_allowance_mb(sandbox->memory_mb) : 0,
    };
    for (enum usage usage = 0; usage < COUNT_OF(uses); usage++) {
        int64_t change = (exists ? uses[usage] : 0) - sandbox->counted[usage];
        sandbox->counted[usage] += change;
        if (change)
            scheduler_count(sandbox->pool->scheduler, sandbox->pool->tenant, usage, change);
    }
}

static struct site_capacity site_of(const struct held_sandbox *sandbox) {
    return sandboxes_capacity(sandbox->pool->tenant->context->io.sandboxes, sandbox->backend);
}

static void set_measured(struct held_sandbox *sandbox) {
    if (sandbox->unmeasured)
        DL_DELETE2(sandbox->pool->unmeasured, sandbox, unmeasured_prev, unmeasured_next);
    sandbox->unmeasured = false;
}

/* With a NULL id, it is a new sandbox, and gets one. */
static struct held_sandbox *sandbox_open(struct pool *pool, const char *id, const char *options) {
    const struct context *context = pool->tenant->context;
    scoped_json json_t *decoded = strcmp(options, context->default_options_text) == 0
                                      ? json_incref(context->default_options)
                                      : stored_value(options);
    const char *backend = value_get_text(decoded, "backend");
    struct held_sandbox *sandbox = memory_zeroed(sizeof *sandbox);
    *sandbox = (struct held_sandbox){.pool = pool,
                                     .request.options = text_copy(options),
                                     .memory_mb = value_get_int(decoded, "memory_mb", 0),
                                     .durable = value_get_flag(decoded, "durable")};
    (void)snprintf(sandbox->backend, sizeof sandbox->backend, "%s", backend ? backend : "");
    (void)snprintf(sandbox->ref.id, sizeof sandbox->ref.id, "%s", id ? id : "sandfleet-");
    if (!id) {
        random_hex(sandbox->ref.id + strlen(sandbox->ref.id), 20);
        proof_mark_id(sandbox->ref.id, sizeof sandbox->ref.id, pool->tenant->context->settings, decoded);
    }
    sandbox->unmeasured = !id && site_of(sandbox).free_mb >= 0;
    if (sandbox->unmeasured)
        DL_APPEND2(pool->unmeasured, sandbox, unmeasured_prev, unmeasured_next);
    HASH_ADD_STR(pool->sandboxes, ref.id, sandbox);
    return sandbox;
}

static void lend(struct held_sandbox *sandbox, struct borrower *borrower) {
    assert(sandbox->borrower == borrower || (!sandbox->borrower && !borrower->sandbox));
    sandbox->pooled = false;
    sandbox->sessionless = borrower->sessionless;
    if (sandbox->durable && !sandbox->sessionless && !sandbox->session)
        sandbox->session = text_copy(borrower->session);
    sandbox->suspending_until_ms = 0;
    sandbox->borrower = borrower;
    borrower->sandbox = sandbox;
    recount(sandbox, true);
}

static void lend_spare(struct held_sandbox *sandbox, struct borrower *borrower, const struct sandbox_request *request) {
    text_replace(&sandbox->request.checkpoint, request->checkpoint);
    sandbox->request.snapshot = request->snapshot;
    sandbox->request.stated = json_incref(request->stated);
    lend(sandbox, borrower);
}

static void end_loan(struct held_sandbox *sandbox) {
    if (sandbox->borrower)
        sandbox->borrower->sandbox = NULL;
    sandbox->borrower = NULL;
    sandbox->used_at_ms = clock_steady_ms();
    recount(sandbox, true);
}

static void sandbox_free(struct held_sandbox *sandbox) {
    struct pool *pool = sandbox->pool;
    if (!sandbox->bound && sandbox->stage != STAGE_RESERVED)
        reaper_discard(pool->reaper, &sandbox->ref);
    recount(sandbox, false);
    free(sandbox->session);
    free(sandbox->request.options);
    free(sandbox->request.checkpoint);
    json_decref(sandbox->request.stated);
    free(sandbox->lost);
    free(sandbox);
}

static void sandbox_close(struct held_sandbox *sandbox) {
    end_loan(sandbox);
    sandbox->pooled = false;
    set_measured(sandbox);
    HASH_DEL(sandbox->pool->sandboxes, sandbox);
    if (sandbox->restore)
        transfer_abandon(sandbox->restore);
    if (sandbox->fetch) {
        snapshot_fetch_abandon(sandbox->fetch);
        sandbox->pool->creating--;
        sandbox->stage = STAGE_LINKING;
    }
    if (sandbox->link)
        link_close(sandbox->link);
    sandbox->closed = true;
    recount(sandbox, true);
    if (sandbox->stage != STAGE_CREATING)
        sandbox_free(sandbox);
}

static void sandbox_fail(struct held_sandbox *sandbox, const struct error *err) {
    const struct borrower *borrower = sandbox->borrower;
    if (sandbox->pooled)
        sandbox->pool->refill_at_ms = clock_steady_ms() + REFILL_PAUSE_MS;
    sandbox_close(sandbox);
    if (borrower)
        borrower->hooks->failed(borrower->owner, err);
}

static void on_restored(void *arg, const struct transfer_outcome *outcome, const struct error *err) {
    struct held_sandbox *sandbox = arg;
    const struct borrower *borrower = sandbox->borrower;
    struct scheduler *scheduler = sandbox->pool->scheduler;
    assert(borrower && !sandbox->bound);
    sandbox->restore = NULL;
    if (err) {
        sandbox_close(sandbox);
        borrower->hooks->restore_failed(borrower->owner, err);
    } else {
        sandbox->stage = STAGE_READY;
        sandbox->ready_at_ms = clock_steady_ms();
        sandbox->lost = stored_text(outcome->lost);
        borrower->hooks->ready(borrower->owner);
    }
    scheduler_run(scheduler);
}

/* A sandbox is restored before any session has it, so no session is ever half restored. False if there is no need. */
static bool start_restore(struct held_sandbox *sandbox) {
    if (sandbox->bound || sandbox->lost || !sandbox->request.checkpoint)
        return false;
    const struct tenant *tenant = sandbox->pool->tenant;
    scoped_json json_t *options = stored_value(sandbox->request.options);
    struct transfer_order order = tenant_transfer_order(tenant, sandbox->link, options);
    order.base = sandbox->request.checkpoint;
    sandbox->stage = STAGE_RESTORING;
    sandbox->restore = checkpoint_restore(tenant->context->io.checkpoints, &order, on_restored, sandbox);
    return true;
}

static void on_linked(void *arg) {
    struct held_sandbox *sandbox = arg;
    struct scheduler *scheduler = sandbox->pool->scheduler;
    sandbox->stage = STAGE_READY;
    sandbox->ready_at_ms = clock_steady_ms();
    recount(sandbox, true);
    if (sandbox->borrower && !start_restore(sandbox))
        sandbox->borrower->hooks->ready(sandbox->borrower->owner);
    scheduler_run(scheduler);
}

static void give_up_snapshot(struct held_sandbox *sandbox, const struct error *err) {
    log_warn("snapshot_unusable", "{ssssss}", "namespace", sandbox->pool->tenant->namespace, "session",
             strchr(sandbox->borrower->session, ':') + 1, "error", err->message);
    sandbox->request.snapshot = false;
}

static void start_creation(struct held_sandbox *sandbox);

/* If the sandbox was to come from a snapshot and that is of no use, lends another for the ordinary checkpoint. That has
 * another id, since a failed creation may leave a sandbox behind. */
static bool fall_back_to_checkpoint(struct held_sandbox *failed, const struct error *err) {
    struct borrower *borrower = failed->borrower;
    if (!borrower || failed->bound || !failed->lost || !failed->request.snapshot ||
        (err->kind == ERROR_TRANSIENT && ++borrower->failed_snapshots < SNAPSHOT_ATTEMPTS))
        return false;
    give_up_snapshot(failed, err);
    end_loan(failed);
    struct held_sandbox *sandbox = sandbox_open(failed->pool, NULL, failed->request.options);
    lend_spare(sandbox, borrower, &failed->request);
    sandbox_close(failed);
    start_creation(sandbox);
    return true;
}

static void on_broken(void *arg, const struct error *err);

static void on_observing(void *sandbox) {}

/* A sandbox that is being saved to make room takes that room until it has gone. */
static void observe(struct held_sandbox *sandbox) {
    static const struct link_hooks hooks = {.ready = on_observing, .broken = on_broken};
    const struct tenant *tenant = sandbox->pool->tenant;
    struct link_hello hello = {.secret = tenant->secret, .observer = true};
    link_close(sandbox->link);
    sandbox->stage = STAGE_OBSERVED;
    sandbox->link = link_open(tenant->context->io.sandboxes, &sandbox->ref, &hello, &hooks, sandbox);
}

static void on_broken(void *arg, const struct error *err) {
    struct held_sandbox *sandbox = arg;
    struct pool *pool = sandbox->pool;
    if (err->kind == ERROR_STALE && sandbox->suspending_until_ms && sandbox->stage == STAGE_READY &&
        backend_table_has_snapshots(sandbox->ref.backend)) {
        observe(sandbox);
        return;
    }
    if (fall_back_to_checkpoint(sandbox, err))
        return;
    struct error why = *err;
    if (!sandbox->bound) /* Only a failure to create says that the job's options are at fault. */
        why.kind = ERROR_SYSTEM;
    if (sandbox->borrower && err->kind != ERROR_STALE && err->kind != ERROR_GONE)
        fleet_log_outage(&pool->tenant->context->backend_logged_at_ms, sandbox->ref.backend, err);
    sandbox_fail(sandbox, &why);
    scheduler_run(pool->scheduler);
}

static void start_link(struct held_sandbox *sandbox, int64_t epoch) {
    static const struct link_hooks hooks = {.ready = on_linked, .broken = on_broken};
    scoped_json json_t *options = stored_value(sandbox->request.options);
    struct link_hello hello = {
        .epoch = epoch, .secret = sandbox->pool->tenant->secret, .options = options, .preload = sandbox->pooled};
    sandbox->stage = STAGE_LINKING;
    sandbox->link = link_open(sandbox->pool->tenant->context->io.sandboxes, &sandbox->ref, &hello, &hooks, sandbox);
}

static void end_creation(struct held_sandbox *sandbox, const struct error *err) {
    struct pool *pool = sandbox->pool;
    assert(sandbox->stage == STAGE_CREATING);
    pool->creating--;
    sandbox->stage = STAGE_LINKING;
    if (sandbox->closed)
        sandbox_free(sandbox);
    else if (!err)
        start_link(sandbox, 0);
    else if (!fall_back_to_checkpoint(sandbox, err))
        sandbox_fail(sandbox, err);
    scheduler_run(pool->scheduler);
}

static void on_created(void *arg, const struct sandbox_ref *ref, const struct error *err) {
    struct held_sandbox *sandbox = arg;
    struct context *context = sandbox->pool->tenant->context;
    if (!err) {
        sandbox->ref = *ref;
    } else if (err->kind != ERROR_INVALID && !sandbox->lost && !context->stopped) {
        scoped_json json_t *options = stored_value(sandbox->request.options);
        fleet_log_outage(&context->backend_logged_at_ms, value_get_text(options, "backend"), err);
    }
    end_creation(sandbox, err);
}

static void create(struct held_sandbox *sandbox, struct snapshot *snapshot) {
    const struct tenant *tenant = sandbox->pool->tenant;
    scoped_json json_t *options = stored_value(sandbox->request.options);
    struct sandbox_spec spec = {.id = sandbox->ref.id,
                                .fleet = tenant->fleet_id,
                                .namespace = tenant->namespace,
                                .secret = tenant->secret,
                                .options = options,
                                .stated = sandbox->request.stated,
                                .snapshot = snapshot};
    text_replace(&sandbox->lost, snapshot ? "[]" : NULL);
    sandboxes_create(tenant->context->io.sandboxes, &spec, on_created, sandbox);
}

/* A store that does not answer is no reason to lose what only the snapshot has. */
static void on_fetched(void *arg, struct snapshot *snapshot, const struct error *err) {
    struct held_sandbox *sandbox = arg;
    sandbox->fetch = NULL;
    if (err && err->kind == ERROR_TRANSIENT) {
        sandbox->pool->creating--;
        sandbox->stage = STAGE_RESTORING;
        on_restored(sandbox, NULL, err);
        return;
    }
    if (err)
        give_up_snapshot(sandbox, err);
    create(sandbox, snapshot);
}

static void on_registered(void *arg, const struct script_reply *reply, const struct error *err) {
    struct held_sandbox *sandbox = arg;
    const struct tenant *tenant = sandbox->pool->tenant;
    if (sandbox->closed || !script_says(reply, "registered")) {
        struct error why;
        error_set(&why, err && err->kind == ERROR_FULL ? ERROR_FULL : ERROR_STALE, "Redis did not take the sandbox");
        end_creation(sandbox, &why);
        return;
    }
    if (sandbox->request.snapshot)
        sandbox->fetch = checkpoint_fetch_snapshot(tenant->context->io.checkpoints, tenant->namespace,
                                                   sandbox->request.checkpoint, on_fetched, sandbox);
    else
        create(sandbox, NULL);
}

/* Redis hears of the sandbox first, so that the sweep never takes it for an orphan. */
static void start_creation(struct held_sandbox *sandbox) {
    sandbox->stage = STAGE_CREATING;
    sandbox->pool->creating++;
    script_call(sandbox->pool->tenant, SCRIPT_REGISTER, value_pack("{ss}", "sandbox", sandbox->ref.id), NULL, 0,
                on_registered, sandbox);
}

static struct held_sandbox *find_spare(const struct pool *pool, enum stage least) {
    for (struct held_sandbox *sandbox = spare_count(pool) ? pool->sandboxes : NULL; sandbox; sandbox = sandbox->hh.next)
        if (sandbox->pooled && sandbox->stage >= least)
            return sandbox;
    return NULL;
}

/* An option that the job states must be enforced, and only the backend's create can say that it is. */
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

bool pool_provide(struct borrower *borrower, const struct sandbox_request *request) {
    struct pool *pool = borrower->pool;
    const struct settings *settings = pool->tenant->context->settings;
    struct held_sandbox *spare = fits_spares(pool, request) ? find_spare(pool, STAGE_READY) : NULL;
    lend_spare(spare ? spare : sandbox_open(pool, NULL, request->options), borrower, request);
    if (spare) {
        pool->tenant->counters.pool_hits++;
        return !start_restore(spare);
    }
    if (settings->pool_size && fits_spares(pool, request)) {
        pool->extra_spares += pool->extra_spares < settings->pool_size * (settings->pool_growth - 1);
        pool->shrink_at_ms = clock_steady_ms() + SHRINK_AFTER_MS;
    }
    pool->tenant->counters.pool_misses++;
    start_creation(borrower->sandbox);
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
        sandbox_fail(sandbox, &why);
        sandbox = NULL;
    }
    if (!sandbox) {
        scoped_text char *text = stored_text(options);
        sandbox = sandbox_open(borrower->pool, ref->id, text);
        sandbox->ref = *ref;
        start_link(sandbox, epoch);
    } else if (sandbox->stage == STAGE_OBSERVED) {
        link_close(sandbox->link);
        start_link(sandbox, epoch);
    }
    sandbox->bound = true;
    lend(sandbox, borrower);
    return sandbox->stage == STAGE_READY;
}

struct link *pool_link(const struct borrower *borrower) {
    assert(borrower->sandbox && borrower->sandbox->stage == STAGE_READY);
    return borrower->sandbox->link;
}

void pool_return(struct borrower *borrower) {
    if (borrower->sandbox && borrower->sandbox->bound)
        end_loan(borrower->sandbox);
    pool_disconnect(borrower);
}

void pool_disconnect(struct borrower *borrower) {
    if (borrower->sandbox)
        sandbox_close(borrower->sandbox);
}

void pool_forget_destroyed(struct pool *pool, const char *id) {
    struct held_sandbox *sandbox = find(pool, id);
    struct error why;
    error_set(&why, ERROR_GONE, "the sandbox was destroyed");
    if (sandbox)
        sandbox_fail(sandbox, &why);
}

void pool_disconnect_all(struct pool *pool, const struct error *why) {
    while (pool->sandboxes)
        sandbox_fail(pool->sandboxes, why);
}

void pool_destroy_all(struct pool *pool) {
    while (pool->sandboxes) {
        struct held_sandbox *sandbox = pool->sandboxes;
        assert(!sandbox->borrower);
        if (sandbox->bound)
            reaper_destroy_now(pool->reaper, &sandbox->ref);
        sandbox_close(sandbox);
    }
}

bool pool_evict_spare(struct pool *pool) {
    struct held_sandbox *sandbox = find_spare(pool, STAGE_READY);
    if (!sandbox)
        return false;
    sandbox_close(sandbox);
    return true;
}

void pool_discard_spare(struct pool *pool, const char *id) {
    struct held_sandbox *sandbox = find(pool, id);
    if (sandbox && sandbox->pooled)
        sandbox_close(sandbox);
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
            recount(sandbox, true);
        }
    }
    reaper_carry_out(pool->reaper, reply, NULL, NULL);
}

/* Also counts those that are being suspended. */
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
        if (sandbox->stage == STAGE_READY && site_of(sandbox).measured_at_ms >= sandbox->ready_at_ms + SETTLE_MS) {
            set_measured(sandbox);
            recount(sandbox, true);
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
        sandbox_close(sandbox);
    while (spare_count(pool) < wanted && pool->tenant->joined && clock_steady_ms() >= pool->refill_at_ms &&
           has_room_for_spare(pool)) {
        struct held_sandbox *sandbox = sandbox_open(pool, NULL, context->default_options_text);
        sandbox->pooled = true;
        recount(sandbox, true);
        start_creation(sandbox);
    }
}

bool pool_is_creating(const struct pool *pool) {
    return pool->creating > 0;
}
