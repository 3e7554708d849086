/* Saves a guest's state to the store. The guest names each piece by a key, and sends the data of those that the
 * session's last checkpoint lacks. The manifest is stored last, so a checkpoint either is whole or has no name. Keys
 * are not verified: a false one harms only its own session. A snapshot is taken once the guest has sent all. */
#include <string.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/checkpoint/snapshot_cache.h"
#include "worker/checkpoint/snapshot_save.h"

#define INLINE_PIECE_BYTES (32 * KIB)
#define INLINE_TOTAL_BYTES (64 * KIB)
#define RETRY_FOR_MS 3000

struct write {
    struct save *save;
    struct piece *piece; /* NULL for the manifest. */
    struct buffer bytes;
    struct write *next;
};

struct save {
    struct transfer transfer;
    struct manifest *base, *made;
    bool renewed, asked, listed, delivered;
    int64_t credit_bytes; /* What the guest may still send. */
    size_t writes;
    size_t inherited_bytes; /* Of the base's inline pieces. */
    struct write *failed;   /* To be tried again. */
    unsigned retries;
    int64_t failing_since_ms;
    char *uri;
    struct snapshot_save *snapshot_save; /* While that is under way. */
    struct snapshot *snapshot;
};

static void write_free(struct write *write) {
    write->save->writes--;
    buffer_free(&write->bytes);
    free(write);
}

/* If the checkpoint was never delivered, nothing refers to it, so the objects stored only for it are deleted. */
static void clean_up(struct transfer *transfer) {
    struct save *save = (struct save *)transfer;
    for (struct write *next; save->failed; save->failed = next) {
        next = save->failed->next;
        write_free(save->failed);
    }
    if (save->snapshot_save)
        snapshot_save_abandon(save->snapshot_save);
    snapshot_release_soon(transfer->all, save->snapshot);
    if (!save->delivered) {
        struct batch *batch = batch_new(transfer->all, transfer->space, store_delete);
        for (const struct piece *piece = save->made->pieces; piece; piece = piece->hh.next) {
            const struct piece *inherited = manifest_find(save->base, piece->key);
            if (!inherited || strcmp(inherited->sha256, piece->sha256) != 0)
                batch_add(batch, piece->sha256);
        }
        batch_add_snapshot(batch, save->made->snapshot);
        batch_add(batch, save->uri ? object_name_of(save->uri) : "");
        batch_run(batch, NULL, NULL);
    }
    manifest_release(save->base);
    manifest_release(save->made);
    free(save->uri);
}

static void on_written(void *arg, const char *uri, const struct error *err);

static void write_start(struct write *write) {
    struct transfer *transfer = transfer_hold(&write->save->transfer);
    store_put(transfer->all->store, transfer->space, write->bytes.data, write->bytes.len, on_written, write);
}

static struct write *write_new(struct save *save, struct piece *piece) {
    struct write *write = memory_zeroed(sizeof *write);
    *write = (struct write){.save = save, .piece = piece};
    save->writes++;
    return write;
}

static void retry(struct transfer *transfer) {
    struct save *save = (struct save *)transfer;
    for (; save->failed; save->failed = save->failed->next)
        write_start(save->failed);
}

static void on_write_failed(struct save *save, const struct error *err) {
    int64_t now_ms = clock_steady_ms();
    if (!save->failing_since_ms)
        save->failing_since_ms = now_ms;
    if (err->kind == ERROR_FULL || now_ms - save->failing_since_ms >= RETRY_FOR_MS)
        transfer_fail(&save->transfer, ERROR_TRANSIENT, "the store did not take the checkpoint: %s", err->message);
    else
        transfer_wake_in(&save->transfer, backoff_ms(save->retries++, RETRY_FOR_MS / 4));
}

static void deliver(struct save *save, const char *uri) {
    transfer_end(&save->transfer, &(struct transfer_outcome){.uri = uri, .snapshot = save->made->snapshot}, NULL);
}

/* Equal archives do not imply equal memory, so the base is never reused if either checkpoint has a snapshot. */
static bool is_same_as_base(const struct save *save) {
    const struct manifest *base = save->base;
    return base && !save->renewed && (base->shared || !save->made->shared) && !base->snapshot &&
           !save->made->snapshot && manifest_same_content(base, save->made);
}

static void conclude_if_ready(struct save *save) {
    if (!save->listed || save->writes || save->snapshot_save)
        return;
    if (is_same_as_base(save)) {
        deliver(save, save->transfer.base);
        return;
    }
    struct write *write = write_new(save, NULL);
    manifest_encode(save->made, &write->bytes);
    write_start(write);
}

/* Tops the guest's credit up to the window, less what the store has yet to take. */
static int64_t new_credit(struct save *save) {
    size_t window = checkpoints_window(save->transfer.all);
    int64_t wanted = window > save->writes ? (int64_t)((window - save->writes) * MIB) : 0;
    int64_t added = wanted > save->credit_bytes ? wanted - save->credit_bytes : 0;
    save->credit_bytes += added;
    return added;
}

static void grant_credit(struct save *save) {
    int64_t added = save->listed ? 0 : new_credit(save);
    if (added)
        transfer_send(&save->transfer, value_pack("{sssI}", "type", "credit", "credit", (json_int_t)added));
}

static void on_written(void *arg, const char *uri, const struct error *err) {
    struct write *write = arg;
    struct save *save = write->save;
    if (err) {
        LL_PREPEND(save->failed, write);
    } else {
        if (write->piece)
            memcpy(write->piece->sha256, object_name_of(uri), 64);
        else
            save->uri = text_copy(uri);
        write_free(write);
        save->failing_since_ms = save->failed ? save->failing_since_ms : 0;
    }
    if (!transfer_release(&save->transfer))
        return;
    if (err) {
        on_write_failed(save, err);
    } else if (!save->uri) {
        grant_credit(save);
        conclude_if_ready(save);
    } else if (strlen(uri) > CHECKPOINT_URI_MAX_BYTES) {
        transfer_fail(&save->transfer, ERROR_INVALID, "--store is too long for a checkpoint's uri, of at most %d bytes",
                      CHECKPOINT_URI_MAX_BYTES);
    } else {
        save->delivered = true;
        manifest_cache_put(save->transfer.all, uri, save->made);
        if (save->snapshot && save->made->shared)
            snapshot_cache_put(save->transfer.all, uri, save->snapshot);
        deliver(save, uri);
    }
}

static void on_snapshot_saved(void *arg, struct stored_snapshot *stored, struct snapshot *files,
                              const struct error *err) {
    struct save *save = arg;
    save->snapshot_save = NULL;
    save->made->snapshot = stored;
    save->snapshot = snapshot_hold(files);
    if (save->transfer.ended)
        return;
    if (err)
        log_warn("snapshot_failed", "{ssss}", "namespace", save->transfer.namespace, "error", err->message);
    conclude_if_ready(save);
}

static struct piece *store_piece(struct save *save, const char *key, const char *data, size_t len) {
    struct piece *piece = manifest_define(save->made, key, len, NULL);
    piece->place = save->made->shared ? PIECE_SHARED : PIECE_OWN;
    struct write *write = write_new(save, piece);
    object_encode(data, len, &write->bytes);
    write_start(write);
    return piece;
}

/* Reuses a piece of the base, or returns NULL if the base lacks it. Unchanged inline pieces move to the store when the
 * manifest is nearly full, to leave room for pieces that change. */
static struct piece *inherit(struct save *save, const char *key) {
    const struct piece *old = manifest_find(save->base, key);
    if (!old)
        return NULL;
    if (old->place == PIECE_INLINE) {
        save->inherited_bytes += old->size;
        bool stays = save->inherited_bytes <= INLINE_TOTAL_BYTES - INLINE_PIECE_BYTES &&
                     save->made->inline_bytes + old->size <= INLINE_TOTAL_BYTES;
        return stays ? manifest_define(save->made, key, old->size, old->data)
                     : store_piece(save, key, old->data, old->size);
    }
    struct piece *piece = manifest_define(save->made, key, old->size, NULL);
    piece->place = save->made->shared ? PIECE_SHARED : old->place;
    memcpy(piece->sha256, old->sha256, sizeof piece->sha256);
    if (!save->renewed)
        save->made->fresh_ms = save->base->fresh_ms;
    return piece;
}

/* NULL if the guest may not send this. */
static struct piece *accept_data(struct save *save, const char *key, const char *data, size_t len) {
    if (!len || len > GUEST_PIECE_MAX_BYTES || save->credit_bytes <= 0)
        return NULL;
    save->credit_bytes -= (int64_t)len;
    bool small = len <= INLINE_PIECE_BYTES && save->made->inline_bytes + len <= INLINE_TOTAL_BYTES;
    return small ? manifest_define(save->made, key, len, data) : store_piece(save, key, data, len);
}

static void wake(struct transfer *transfer) {
    retry(transfer);
    conclude_if_ready((struct save *)transfer);
}

void checkpoint_skip_snapshot(struct transfer *transfer) {
    struct save *save = (struct save *)transfer;
    transfer->order.snapshot = false;
    if (!save->snapshot_save)
        return;
    log_warn("snapshot_failed", "{ssss}", "namespace", transfer->namespace, "error", "there is no time left for it");
    snapshot_save_abandon(save->snapshot_save);
    save->snapshot_save = NULL;
    transfer_wake_in(transfer, 0);
}

/* The key is NULL if the guest gave no proper one. */
static void add_piece(struct save *save, const char *key, const char *data, size_t len) {
    struct piece *piece = key ? manifest_find(save->made, key) : NULL;
    if (key && !piece)
        piece = data ? accept_data(save, key, data, len) : inherit(save, key);
    if (!piece) {
        transfer_fail(&save->transfer, ERROR_INVALID, "the guest broke the protocol");
        return;
    }
    manifest_append(save->made, piece);
    if (save->made->count > MANIFEST_MAX_PIECES || save->made->total_bytes > save->transfer.max_bytes)
        transfer_fail(&save->transfer, ERROR_INVALID, "the state is over the limit of %lld MB or %d pieces",
                      (long long)save->transfer.max_bytes >> 20, MANIFEST_MAX_PIECES);
    else if (save->credit_bytes <= 0)
        grant_credit(save);
}

static void take_piece(struct save *save, const json_t *frame) {
    size_t key_len, len;
    const char *key = value_bytes(value_get(frame, "key"), &key_len);
    const char *data = value_bytes(value_get(frame, "data"), &len);
    add_piece(save, key_len == GUEST_KEY_BYTES ? key : NULL, data, len);
}

static void take_keys(struct save *save, const json_t *frame) {
    size_t len;
    const char *keys = value_bytes(value_get(frame, "keys"), &len);
    for (size_t at = 0; at < len && !save->transfer.ended; at += GUEST_KEY_BYTES)
        add_piece(save, len - at >= GUEST_KEY_BYTES ? keys + at : NULL, NULL, 0);
}

static void take_frame(struct transfer *transfer, const json_t *frame) {
    struct save *save = (struct save *)transfer;
    if (!save->asked || save->listed)
        return;
    if (value_has_text(frame, "type", "piece")) {
        take_piece(save, frame);
    } else if (value_has_text(frame, "type", "pieces")) {
        take_keys(save, frame);
    } else if (value_has_text(frame, "type", "saved") && !save->made->count) {
        transfer_fail(transfer, ERROR_INVALID, "the sandbox has no workspace");
    } else if (json_string_length(value_get(frame, "image")) > MANIFEST_IMAGE_MAX_BYTES) {
        transfer_fail(transfer, ERROR_INVALID, "the guest broke the protocol");
    } else if (value_has_text(frame, "type", "saved")) {
        text_replace(&save->made->image, value_get_text(frame, "image"));
        save->listed = true;
        if (transfer->order.snapshot && link_can_snapshot(transfer->order.link))
            save->snapshot_save = snapshot_save_start(transfer, on_snapshot_saved, save);
        conclude_if_ready(save);
    }
}

static void ask(struct save *save) {
    scoped_buffer struct buffer keys = {0};
    buffer_reserve(&keys, 0);
    for (const struct piece *piece = save->base ? save->base->pieces : NULL; piece; piece = piece->hh.next)
        buffer_append(&keys, piece->key, GUEST_KEY_BYTES);
    save->asked = true;
    transfer_send(&save->transfer,
                  value_pack("{sssIsosIsb}", "type", "save", "count", (json_int_t)save->transfer.order.count, "known",
                             value_binary(keys.data, keys.len), "credit", (json_int_t)new_credit(save), "join_keys",
                             true));
}

static void on_renewed(void *arg, const struct error *err) {
    struct save *save = arg;
    if (!transfer_release(&save->transfer))
        return;
    save->renewed = true;
    if (err) {
        manifest_release(save->base);
        save->base = NULL;
    }
    ask(save);
}

/* A base that cannot be read or renewed costs only a full save. */
static void on_base(void *arg, struct manifest *base, const struct error *err) {
    struct save *save = arg;
    struct transfer *transfer = arg;
    if (!transfer_release(transfer))
        return;
    save->base = base ? manifest_hold(base) : NULL;
    if (base && batch_renewal_is_due(transfer->all, base))
        batch_run(batch_new_renewal(transfer->all, transfer->space, base), on_renewed, transfer_hold(transfer));
    else
        ask(save);
}

static void begin(struct transfer *transfer) {
    if (transfer->base)
        manifest_cache_get(transfer->all, transfer->space, transfer->base, on_base, transfer_hold(transfer));
    else
        ask((struct save *)transfer);
}

struct transfer *checkpoint_save(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                 void *arg) {
    static const struct transfer_kind kind = {begin, take_frame, wake, clean_up, ERROR_INVALID};
    struct save *save = memory_zeroed(sizeof *save);
    save->made = manifest_new();
    save->made->shared = order->shared;
    save->made->fresh_ms = clock_wall_ms();
    return transfer_start(&save->transfer, &kind, all, order, done, arg);
}
