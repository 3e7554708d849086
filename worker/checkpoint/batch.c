#include "worker/checkpoint/batch.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define BATCH_WIDTH 3
#define NAME_BYTES 65

struct batch {
    struct checkpoints *all;
    char *space;
    store_change_fn *change;
    struct buffer names;
    size_t next, running;
    struct error err; /* Its kind is 0 until something fails. */
    done_fn *done;
    void *arg;
};

struct batch *batch_new(struct checkpoints *all, const char *space, store_change_fn *change) {
    struct batch *batch = memory_zeroed(sizeof *batch);
    *batch = (struct batch){.all = checkpoints_hold(all), .space = text_copy(space), .change = change};
    return batch;
}

void batch_add(struct batch *batch, const char *sha256) {
    if (strlen(sha256) + 1 == NAME_BYTES)
        buffer_append(&batch->names, sha256, NAME_BYTES);
}

void batch_add_snapshot(struct batch *batch, const struct stored_snapshot *snapshot) {
    for (size_t i = 0; snapshot && i < snapshot->object_count; i++)
        batch_add(batch, snapshot->objects[i]);
}

static void on_changed(void *arg, const struct error *err);

static void batch_advance(struct batch *batch) {
    struct store *store = batch->all->store;
    if (!store)
        error_set(&batch->err, ERROR_TRANSIENT, "the worker is stopping");
    for (; !batch->err.kind && batch->next < batch->names.len && batch->running < BATCH_WIDTH; batch->running++) {
        scoped_text char *uri = store_uri_of(store, batch->space, batch->names.data + batch->next);
        batch->next += NAME_BYTES;
        batch->change(store, batch->space, uri, on_changed, batch);
    }
    if (batch->running)
        return;
    if (batch->done)
        batch->done(batch->arg, batch->err.kind ? &batch->err : NULL);
    checkpoints_release(batch->all);
    buffer_free(&batch->names);
    free(batch->space);
    free(batch);
}

static void on_changed(void *arg, const struct error *err) {
    struct batch *batch = arg;
    batch->running--;
    if (err)
        batch->err = *err;
    batch_advance(batch);
}

void batch_run(struct batch *batch, done_fn *done, void *arg) {
    batch->done = done;
    batch->arg = arg;
    batch_advance(batch);
}

bool batch_renewal_is_due(const struct checkpoints *all, const struct manifest *manifest) {
    return clock_wall_ms() - manifest->fresh_ms >= store_checkpoint_slack_ms(all->settings) / 2;
}

struct batch *batch_new_renewal(struct checkpoints *all, const char *space, const struct manifest *manifest) {
    struct batch *batch = batch_new(all, space, store_renew);
    for (const struct piece *piece = manifest->pieces; piece; piece = piece->hh.next)
        batch_add(batch, piece->sha256);
    return batch;
}
