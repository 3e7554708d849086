#include "worker/checkpoint/snapshot_save.h"

#include <string.h>

#include "worker/checkpoint/snapshot_cache.h"
#include "worker/offload/files.h"

#define RUNTIME_BYTES ((int64_t)256 << 20) /* How far a snapshot may exceed a checkpoint's size limit. */

struct snapshot_save {
    struct checkpoints *all;
    char *space;
    int64_t max_bytes;
    struct snapshot *files;
    struct stored_snapshot *stored;
    size_t next, uploads;
    struct error err; /* Its kind is 0 until something fails. */
    snapshot_saved_fn *done;
    void *arg;
};

/* One object, which a thread reads and the store then takes. */
struct upload {
    struct snapshot_save *save;
    size_t index;
    struct buffer bytes;
    struct error err;
};

static void finish(struct snapshot_save *save) {
    if (!save->err.kind) {
        save->done(save->arg, save->stored, save->files, NULL);
    } else {
        struct batch *batch = batch_new(save->all, save->space, store_delete);
        batch_add_snapshot(batch, save->stored);
        batch_run(batch, NULL, NULL);
        free(save->stored);
        if (save->done)
            save->done(save->arg, NULL, NULL, &save->err);
    }
    snapshot_release_soon(save->all, save->files);
    checkpoints_release(save->all);
    free(save->space);
    free(save);
}

static void advance(struct snapshot_save *save);

static void on_stored(void *arg, const char *uri, const struct error *err) {
    struct upload *upload = arg;
    struct snapshot_save *save = upload->save;
    if (!err)
        memcpy(save->stored->objects[upload->index], object_name_of(uri), 64);
    else if (!save->err.kind)
        error_set(&save->err, ERROR_TRANSIENT, "the store did not take it: %s", err->message);
    buffer_free(&upload->bytes);
    free(upload);
    save->uploads--;
    advance(save);
}

static void read_part(void *arg) {
    struct upload *upload = arg;
    struct snapshot_part part = stored_snapshot_part(upload->save->stored, upload->index);
    object_encode("", 0, &upload->bytes);
    if (files_read(upload->save->files->files[part.file].fd, part.offset, part.len, &upload->bytes, &upload->err) ==
            0 &&
        upload->bytes.len != OBJECT_HEAD_BYTES + part.len)
        error_set(&upload->err, ERROR_SYSTEM, "one of its files has shrunk");
}

static void on_read(void *arg) {
    struct upload *upload = arg;
    const struct snapshot_save *save = upload->save;
    if (!save->all->store)
        error_set(&upload->err, ERROR_TRANSIENT, "the worker is stopping");
    if (upload->err.kind) {
        on_stored(upload, NULL, &upload->err);
        return;
    }
    store_put(save->all->store, save->space, upload->bytes.data, upload->bytes.len, on_stored, upload);
    buffer_free(&upload->bytes);
}

static void advance(struct snapshot_save *save) {
    while (!save->err.kind && save->next < save->stored->object_count &&
           save->uploads < checkpoints_window(save->all)) {
        struct upload *upload = memory_zeroed(sizeof *upload);
        *upload = (struct upload){.save = save, .index = save->next++};
        save->uploads++;
        threads_run(checkpoints_threads(save->all), read_part, on_read, upload);
    }
    if (!save->uploads)
        finish(save);
}

static void on_taken(void *arg, struct snapshot *files, const struct error *err) {
    struct snapshot_save *save = arg;
    save->files = snapshot_hold(files);
    if (err)
        save->err = *err;
    else if (!save->err.kind)
        save->stored = stored_snapshot_plan(files, save->max_bytes, &save->err);
    advance(save);
}

struct snapshot_save *snapshot_save_start(const struct transfer *transfer, snapshot_saved_fn *done, void *arg) {
    struct snapshot_save *save = memory_zeroed(sizeof *save);
    *save = (struct snapshot_save){.all = checkpoints_hold(transfer->all),
                                   .space = text_copy(transfer->space),
                                   .max_bytes = transfer->max_bytes + RUNTIME_BYTES,
                                   .done = done,
                                   .arg = arg};
    link_snapshot(transfer->order.link, transfer->order.count, on_taken, save);
    return save;
}

void snapshot_save_abandon(struct snapshot_save *save) {
    save->done = NULL;
    error_set(&save->err, ERROR_STALE, "it was abandoned");
}
