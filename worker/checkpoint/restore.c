/* Restores a checkpoint into a new guest: reads its manifest, and sends the guest its pieces in order. Each object
 * is verified before the guest sees it, and no kernel loads anything until all have been. */
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/checkpoint/transfer.h"

#define LOST_NAME_MAX_BYTES 800
#define LOST_TAIL_BYTES 64 /* Room for the entry that counts the rest. */
#define FETCH_MAX_PIECES 16
#define FETCH_TOTAL_PIECES 32 /* Read-ahead shared by all transfers. Each still gets at least its window. */

struct slot {
    struct restore *restore;
    const struct piece *piece;
    json_t *data; /* NULL until it has come. */
};

struct restore {
    struct transfer transfer;
    struct manifest *manifest;
    struct slot slots[FETCH_MAX_PIECES];
    size_t fetched, sent, unpacked;
    bool loading;
};

static void clean_up(struct transfer *transfer) {
    struct restore *restore = (struct restore *)transfer;
    for (size_t i = 0; i < FETCH_MAX_PIECES; i++)
        json_decref(restore->slots[i].data);
    manifest_release(restore->manifest);
}

static void fail_to_read(struct restore *restore, const struct error *err) {
    transfer_fail(&restore->transfer, err->kind, "read the checkpoint: %s", err->message);
}

static void advance(struct restore *restore);

static void on_fetched(void *arg, const void *bytes, size_t len, const struct error *failure) {
    struct slot *slot = arg;
    struct restore *restore = slot->restore;
    if (!transfer_release(&restore->transfer))
        return;
    struct error err = {0};
    if (failure)
        err = object_read_error(failure);
    else if (object_verify(bytes, len, slot->piece->sha256, &err) == 0 && len != OBJECT_HEAD_BYTES + slot->piece->size)
        error_set(&err, ERROR_GONE, "the object %s has the wrong size", slot->piece->sha256);
    if (err.kind) {
        fail_to_read(restore, &err);
        return;
    }
    slot->data = value_binary((const char *)bytes + OBJECT_HEAD_BYTES, slot->piece->size);
    advance(restore);
}

static void fetch(struct restore *restore) {
    struct transfer *transfer = &restore->transfer;
    struct slot *slot = &restore->slots[restore->fetched % FETCH_MAX_PIECES];
    const struct piece *piece = restore->manifest->order[restore->fetched++];
    *slot = (struct slot){restore, piece, piece->data ? value_binary(piece->data, piece->size) : NULL};
    if (slot->data)
        return;
    scoped_text char *uri = store_uri_of(transfer->all->store, transfer->space, piece->sha256);
    transfer_hold(transfer);
    store_get(transfer->all->store, transfer->space, uri, OBJECT_MAX_BYTES, on_fetched, slot);
}

static void advance(struct restore *restore) {
    struct transfer *transfer = &restore->transfer;
    size_t count = restore->manifest->count;
    /* The store is far and the guest is near, so more pieces are fetched ahead than are sent ahead. */
    size_t window = checkpoints_window(transfer->all);
    size_t ahead = MAX(window, MIN(FETCH_MAX_PIECES, FETCH_TOTAL_PIECES / transfer->all->transfers));
    while (restore->fetched < count && restore->fetched - restore->unpacked < ahead)
        fetch(restore);
    for (; restore->sent < restore->fetched && restore->sent - restore->unpacked < window; restore->sent++) {
        struct slot *slot = &restore->slots[restore->sent % FETCH_MAX_PIECES];
        if (!slot->data)
            return;
        transfer_send(transfer, value_pack("{ssso}", "type", "piece", "data", slot->data));
        slot->data = NULL;
    }
    if (restore->sent == count && !restore->loading) {
        restore->loading = true;
        transfer_send(transfer, value_pack("{ss}", "type", "load"));
    }
}

/* As many of the guest's names as fit. */
static json_t *lost_names(const json_t *given) {
    json_t *names = must(json_array());
    scoped_buffer struct buffer text = {0};
    size_t count = json_array_size(given);
    for (size_t i = 0; i < count; i++) {
        json_t *name = json_array_get(given, i);
        if (!value_is_text(name) || json_string_length(name) > LOST_NAME_MAX_BYTES)
            continue;
        codec_encode(ENCODING_JSON, name, &text);
        buffer_append(&text, ", ", 2);
        if (text.len > CHECKPOINT_LOST_MAX_BYTES - LOST_TAIL_BYTES)
            break;
        json_array_append(names, name);
    }
    if (json_array_size(names) < count)
        json_array_append_new(names, json_sprintf("... and %zu more", count - json_array_size(names)));
    return names;
}

static void take_frame(struct transfer *transfer, const json_t *frame) {
    struct restore *restore = (struct restore *)transfer;
    if (value_has_text(frame, "type", "unpacked") && restore->unpacked < restore->sent) {
        restore->unpacked++;
        advance(restore);
    } else if (value_has_text(frame, "type", "restored") && restore->loading) {
        scoped_json json_t *lost = lost_names(value_get(frame, "lost"));
        transfer_end(transfer, &(struct transfer_outcome){.uri = transfer->base, .lost = lost}, NULL);
    }
}

static void on_manifest(void *arg, struct manifest *manifest, const struct error *err) {
    struct restore *restore = arg;
    struct transfer *transfer = arg;
    if (!transfer_release(transfer))
        return;
    if (err) {
        fail_to_read(restore, err);
        return;
    }
    restore->manifest = manifest_hold(manifest);
    checkpoint_keep(transfer->all, transfer->namespace, transfer->base);
    transfer_send(transfer, value_pack("{sssiss*}", "type", "restore", "count", 0, "image", manifest->image));
    advance(restore);
}

/* Never from memory: a checkpoint that has been retired must not come back. */
static void begin(struct transfer *transfer) {
    manifest_cache_read(transfer->all, transfer->space, transfer->base, on_manifest, transfer_hold(transfer));
}

struct transfer *checkpoint_restore(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                    void *arg) {
    static const struct transfer_kind kind = {begin, take_frame, NULL, clean_up, ERROR_GONE};
    struct restore *restore = memory_zeroed(sizeof *restore);
    return transfer_start(&restore->transfer, &kind, all, order, done, arg);
}
