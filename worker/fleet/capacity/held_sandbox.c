#include "worker/fleet/capacity/held_sandbox.h"

#include <assert.h>
#include <stdio.h>
#include <utlist.h>

#include "common/base/backend_table.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "worker/fleet/redis/stored.h"
#include "worker/sandbox/proof.h"

#define REFILL_PAUSE_MS 5000 /* How long the pool creates no spares after a spare has failed. */
#define SNAPSHOT_ATTEMPTS 2

void held_sandbox_recount(struct held_sandbox *sandbox, bool exists) {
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
    bool is_spare = exists && sandbox->pooled;
    if (is_spare && !sandbox->counted[USAGE_SPARES])
        DL_APPEND2(sandbox->pool->spares, sandbox, spare_prev, spare_next);
    else if (!is_spare && sandbox->counted[USAGE_SPARES])
        DL_DELETE2(sandbox->pool->spares, sandbox, spare_prev, spare_next);
    for (enum usage usage = 0; usage < COUNT_OF(uses); usage++) {
        int64_t change = (exists ? uses[usage] : 0) - sandbox->counted[usage];
        sandbox->counted[usage] += change;
        if (change)
            scheduler_count(sandbox->pool->scheduler, sandbox->pool->tenant, usage, change);
    }
}

struct site_capacity held_sandbox_site(const struct held_sandbox *sandbox) {
    return sandboxes_capacity(sandbox->pool->tenant->context->io.sandboxes, sandbox->backend);
}

void held_sandbox_set_measured(struct held_sandbox *sandbox) {
    if (sandbox->unmeasured)
        DL_DELETE2(sandbox->pool->unmeasured, sandbox, unmeasured_prev, unmeasured_next);
    sandbox->unmeasured = false;
}

struct held_sandbox *held_sandbox_open(struct pool *pool, const char *id, const char *options) {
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
    sandbox->unmeasured = !id && held_sandbox_site(sandbox).free_mb >= 0;
    if (sandbox->unmeasured)
        DL_APPEND2(pool->unmeasured, sandbox, unmeasured_prev, unmeasured_next);
    HASH_ADD_STR(pool->sandboxes, ref.id, sandbox);
    return sandbox;
}

void held_sandbox_lend(struct held_sandbox *sandbox, struct borrower *borrower) {
    assert(sandbox->borrower == borrower || (!sandbox->borrower && !borrower->sandbox));
    sandbox->pooled = false;
    sandbox->sessionless = borrower->sessionless;
    if (sandbox->durable && !sandbox->sessionless && !sandbox->session)
        sandbox->session = text_copy(borrower->session);
    sandbox->suspending_until_ms = 0;
    sandbox->borrower = borrower;
    borrower->sandbox = sandbox;
    held_sandbox_recount(sandbox, true);
}

void held_sandbox_lend_spare(struct held_sandbox *sandbox, struct borrower *borrower,
                             const struct sandbox_request *request) {
    text_replace(&sandbox->request.checkpoint, request->checkpoint);
    sandbox->request.snapshot = request->snapshot;
    sandbox->request.stated = json_incref(request->stated);
    sandbox->pool->lent_for_one_job = borrower->sessionless;
    held_sandbox_lend(sandbox, borrower);
}

void held_sandbox_end_loan(struct held_sandbox *sandbox) {
    if (sandbox->borrower)
        sandbox->borrower->sandbox = NULL;
    sandbox->borrower = NULL;
    sandbox->used_at_ms = clock_steady_ms();
    held_sandbox_recount(sandbox, true);
}

static void sandbox_free(struct held_sandbox *sandbox) {
    struct pool *pool = sandbox->pool;
    if (!sandbox->bound && sandbox->stage != STAGE_RESERVED)
        reaper_discard(pool->reaper, &sandbox->ref);
    held_sandbox_recount(sandbox, false);
    free(sandbox->session);
    free(sandbox->request.options);
    free(sandbox->request.checkpoint);
    json_decref(sandbox->request.stated);
    free(sandbox->lost);
    free(sandbox);
}

void held_sandbox_close(struct held_sandbox *sandbox) {
    held_sandbox_end_loan(sandbox);
    sandbox->pooled = false;
    held_sandbox_set_measured(sandbox);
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
    held_sandbox_recount(sandbox, true);
    if (sandbox->stage != STAGE_CREATING)
        sandbox_free(sandbox);
}

void held_sandbox_fail(struct held_sandbox *sandbox, const struct error *err) {
    const struct borrower *borrower = sandbox->borrower;
    if (sandbox->pooled)
        sandbox->pool->refill_at_ms = clock_steady_ms() + REFILL_PAUSE_MS;
    held_sandbox_close(sandbox);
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
        held_sandbox_close(sandbox);
        borrower->hooks->restore_failed(borrower->owner, err);
    } else {
        sandbox->stage = STAGE_READY;
        sandbox->ready_at_ms = clock_steady_ms();
        sandbox->lost = stored_text(outcome->lost);
        borrower->hooks->ready(borrower->owner);
    }
    scheduler_run(scheduler);
}

static bool needs_restore(const struct held_sandbox *sandbox) {
    return !sandbox->bound && !sandbox->lost && sandbox->request.checkpoint;
}

bool held_sandbox_start_restore(struct held_sandbox *sandbox) {
    if (!needs_restore(sandbox))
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
    held_sandbox_recount(sandbox, true);
    if (sandbox->borrower && !held_sandbox_start_restore(sandbox))
        sandbox->borrower->hooks->ready(sandbox->borrower->owner);
    scheduler_run(scheduler);
}

static void give_up_snapshot(struct held_sandbox *sandbox, const struct error *err) {
    log_warn("snapshot_unusable", "{ssssss}", "namespace", sandbox->pool->tenant->namespace, "session",
             strchr(sandbox->borrower->session, ':') + 1, "error", err->message);
    sandbox->request.snapshot = false;
}

/* If a sandbox could not start from its snapshot, lends the borrower a new sandbox that restores the ordinary
 * checkpoint instead. The new sandbox has its own id, since the failed creation may have left a sandbox behind. */
static bool fall_back_to_checkpoint(struct held_sandbox *failed, const struct error *err) {
    struct borrower *borrower = failed->borrower;
    if (!borrower || failed->bound || !failed->lost || !failed->request.snapshot ||
        (err->kind == ERROR_TRANSIENT && ++borrower->failed_snapshots < SNAPSHOT_ATTEMPTS))
        return false;
    give_up_snapshot(failed, err);
    held_sandbox_end_loan(failed);
    struct held_sandbox *sandbox = held_sandbox_open(failed->pool, NULL, failed->request.options);
    held_sandbox_lend_spare(sandbox, borrower, &failed->request);
    held_sandbox_close(failed);
    held_sandbox_start_creation(sandbox);
    return true;
}

static void on_broken(void *arg, const struct error *err);

static void on_observing(void *sandbox) {}

/* Reconnects as an observer. A sandbox that is being saved to make room must still be counted until it is gone. */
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
    held_sandbox_fail(sandbox, &why);
    scheduler_run(pool->scheduler);
}

void held_sandbox_start_link(struct held_sandbox *sandbox, int64_t epoch) {
    static const struct link_hooks hooks = {.ready = on_linked, .broken = on_broken};
    scoped_json json_t *options = stored_value(sandbox->request.options);
    struct link_hello hello = {.epoch = epoch,
                               .secret = sandbox->pool->tenant->secret,
                               .options = options,
                               .preload = sandbox->pooled,
                               .restoring = needs_restore(sandbox)};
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
        held_sandbox_start_link(sandbox, 0);
    else if (!fall_back_to_checkpoint(sandbox, err))
        held_sandbox_fail(sandbox, err);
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
                                .snapshot = snapshot,
                                .for_one_job =
                                    sandbox->pooled ? sandbox->pool->lent_for_one_job : sandbox->sessionless};
    text_replace(&sandbox->lost, snapshot ? "[]" : NULL);
    sandboxes_create(tenant->context->io.sandboxes, &spec, on_created, sandbox);
}

/* If the store fails transiently, the restore fails and can be retried. Falling back to the ordinary checkpoint would
 * lose the state that only the snapshot holds. */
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

void held_sandbox_start_creation(struct held_sandbox *sandbox) {
    sandbox->stage = STAGE_CREATING;
    sandbox->pool->creating++;
    script_call(sandbox->pool->tenant, SCRIPT_REGISTER, value_pack("{ss}", "sandbox", sandbox->ref.id), NULL, 0,
                on_registered, sandbox);
}
