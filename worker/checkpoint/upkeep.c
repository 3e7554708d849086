/* Deletes replaced checkpoints and renews current ones, in the background. Nobody waits for either, so a failure is
 * only logged; what is not deleted here expires. */
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/checkpoint/batch.h"
#include "worker/checkpoint/manifest_cache.h"

#define MAX_UPKEEPS 1024 /* Past this the store is not keeping up, and expiry does the deleting. */

struct upkeep {
    struct checkpoints *all;
    char *space, *uri, *successor;
    struct manifest *manifest;
    int64_t began_ms;
    /* The upkeep that retires our successor. It starts only after we have read the successor's manifest. */
    struct upkeep *follower;
    struct upkeep *prev, *next;
};

static struct upkeep *upkeep_new(struct checkpoints *all, const char *namespace, const char *uri) {
    struct upkeep *upkeep = memory_zeroed(sizeof *upkeep);
    *upkeep = (struct upkeep){.all = checkpoints_hold(all),
                              .space = store_checkpoint_space(namespace),
                              .uri = text_copy(uri),
                              .began_ms = clock_wall_ms()};
    all->upkeeps++;
    return upkeep;
}

static void upkeep_end(struct upkeep *upkeep, const char *event, const struct error *err) {
    if (err && upkeep->all->store)
        log_warn(event, "{ssss}", "checkpoint", object_name_of(upkeep->uri), "error", err->message);
    upkeep->all->upkeeps--;
    checkpoints_release(upkeep->all);
    manifest_release(upkeep->manifest);
    free(upkeep->space);
    free(upkeep->uri);
    free(upkeep->successor);
    free(upkeep);
}

static void on_retired(void *upkeep, const struct error *err) {
    upkeep_end(upkeep, "retire_failed", err && err->kind != ERROR_GONE ? err : NULL);
}

static void on_old(void *arg, struct manifest *old, const struct error *err);

static void start_reading(struct upkeep *upkeep) {
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "the worker is stopping");
    if (upkeep->all->store)
        manifest_cache_get(upkeep->all, upkeep->space, upkeep->uri, on_old, upkeep);
    else
        on_old(upkeep, NULL, &err);
}

static void end_reading(struct upkeep *upkeep) {
    DL_DELETE(upkeep->all->retiring, upkeep);
    if (upkeep->follower)
        start_reading(upkeep->follower);
}

/* Without the successor's manifest, any piece may still be needed. */
static void on_successor(void *arg, struct manifest *successor, const struct error *err) {
    struct upkeep *upkeep = arg;
    struct batch *batch = batch_new(upkeep->all, upkeep->space, store_delete);
    for (const struct piece *piece = upkeep->manifest->pieces; piece && !err; piece = piece->hh.next) {
        const struct piece *kept = manifest_find(successor, piece->key);
        if (piece->place == PIECE_OWN && !(kept && strcmp(kept->sha256, piece->sha256) == 0))
            batch_add(batch, piece->sha256);
    }
    batch_add_snapshot(batch, upkeep->manifest->snapshot);
    batch_add(batch, object_name_of(upkeep->uri));
    end_reading(upkeep);
    batch_run(batch, on_retired, upkeep);
}

static void on_old(void *arg, struct manifest *old, const struct error *err) {
    struct upkeep *upkeep = arg;
    if (err || old->shared) {
        end_reading(upkeep);
        on_retired(upkeep, err);
        return;
    }
    upkeep->manifest = manifest_hold(old);
    manifest_cache_remove(upkeep->all, upkeep->uri);
    if (upkeep->successor)
        manifest_cache_get(upkeep->all, upkeep->space, upkeep->successor, on_successor, upkeep);
    else
        on_successor(upkeep, NULL, NULL);
}

void checkpoint_retire(struct checkpoints *all, const char *namespace, const char *old, const char *successor) {
    if (all->upkeeps >= MAX_UPKEEPS)
        return;
    struct upkeep *upkeep = upkeep_new(all, namespace, old);
    text_replace(&upkeep->successor, successor);
    struct upkeep *leader = all->retiring;
    while (leader && (leader->follower || !leader->successor || strcmp(leader->successor, old) != 0))
        leader = leader->next;
    DL_PREPEND(all->retiring, upkeep);
    if (leader)
        leader->follower = upkeep;
    else
        start_reading(upkeep);
}

static void on_renewed(void *arg, const struct error *err) {
    struct upkeep *upkeep = arg;
    if (!err)
        upkeep->manifest->fresh_ms = upkeep->began_ms;
    /* ERROR_GONE is not logged: a successor may have replaced the checkpoint. A real loss shows up at a restore. */
    upkeep_end(upkeep, "renew_failed", err && err->kind != ERROR_GONE ? err : NULL);
}

static void on_current(void *arg, struct manifest *manifest, const struct error *err) {
    struct upkeep *upkeep = arg;
    if (err || !batch_renewal_is_due(upkeep->all, manifest)) {
        upkeep_end(upkeep, "renew_failed", err && err->kind != ERROR_GONE ? err : NULL);
        return;
    }
    upkeep->manifest = manifest_hold(manifest);
    struct batch *batch = batch_new_renewal(upkeep->all, upkeep->space, manifest);
    batch_add(batch, object_name_of(upkeep->uri));
    batch_add_snapshot(batch, manifest->snapshot); /* Last, since a batch stops at a missing object. */
    batch_run(batch, on_renewed, upkeep);
}

void checkpoint_keep(struct checkpoints *all, const char *namespace, const char *uri) {
    struct upkeep *upkeep = upkeep_new(all, namespace, uri);
    manifest_cache_get(all, upkeep->space, uri, on_current, upkeep);
}
