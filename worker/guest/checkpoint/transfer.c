#include "worker/guest/checkpoint/transfer.h"

#include <sys/param.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"

#define TURN_MS 10 /* Then the loop gets a turn, to answer pings. */
#define CREDIT_MAX_BYTES ((int64_t)8 << 20)

void transfer_init(struct transfer *transfer, struct job *job) {
    const char *state = job->sandbox->config->state;
    *transfer = (struct transfer){.job = job,
                                  .roots = {{"workspace", job->sandbox->workspace.path, false},
                                            {"packages", text_format("%s/packages", state), false},
                                            {"home", text_format("%s/home", state), false},
                                            {"variables", NULL, true}}};
    variables_init(&transfer->variables, job->sandbox, job->kernels);
    transfer->roots[3].path = transfer->variables.folder;
}

void transfer_abandon(struct transfer *transfer) {
    if (transfer->state == TRANSFER_NONE)
        return;
    packer_close(transfer->packer);
    unpacker_close(transfer->unpacker);
    json_decref(transfer->known);
    json_decref(transfer->id);
    buffer_free(&transfer->piece);
    transfer->packer = NULL;
    transfer->unpacker = NULL;
    transfer->known = transfer->id = NULL;
    transfer->state = TRANSFER_NONE;
    variables_cancel(&transfer->variables);
    if (!transfer->variables.kernel)
        variables_discard(&transfer->variables);
}

static void send_new(const struct transfer *transfer, json_t *frame) {
    json_object_set(frame, "transfer", transfer->id);
    transfer->emit(transfer->arg, frame);
    json_decref(frame);
}

static void finish(struct transfer *transfer, json_t *frame) {
    send_new(transfer, frame);
    transfer_abandon(transfer);
}

static void fail(struct transfer *transfer, const struct error *err) {
    finish(transfer, value_pack("{sssssb}", "type", "transfer_failed", "message", err->message, "transient",
                                err->kind == ERROR_TRANSIENT));
}

static void add_credit(struct transfer *transfer, const json_t *frame) {
    int64_t credit_bytes = value_get_int(frame, "credit", 0);
    if (credit_bytes > 0)
        transfer->credit_bytes = MIN(transfer->credit_bytes + MIN(credit_bytes, CREDIT_MAX_BYTES), CREDIT_MAX_BYTES);
}

static void begin(struct transfer *transfer, const json_t *frame, bool restoring) {
    const struct job *job = transfer->job;
    transfer->state = restoring ? TRANSFER_RECEIVING : TRANSFER_QUEUED;
    transfer->id = json_incref(value_get(frame, "transfer"));
    struct error err;
    if (job->state == JOB_RUNNING || value_get_int(frame, "count", -1) != job->count ||
        (restoring && (job->count || transfer->restored))) {
        error_set(&err, ERROR_TRANSIENT, "it is out of step with the sandbox, which has had %lld jobs",
                  (long long)job->count);
        fail(transfer, &err);
    } else if (restoring) {
        transfer->restored = true;
        transfer->unpacker = unpacker_open(transfer->roots);
    } else {
        size_t len;
        const char *keys = value_bytes(value_get(frame, "known"), &len);
        transfer->known = must(json_object());
        for (size_t at = 0; at + GUEST_KEY_BYTES <= len; at += GUEST_KEY_BYTES)
            json_object_setn_nocheck(transfer->known, keys + at, GUEST_KEY_BYTES, json_true());
        transfer->credit_bytes = 0;
        add_credit(transfer, frame);
    }
}

static void send_piece(struct transfer *transfer) {
    const struct buffer *piece = &transfer->piece;
    XXH128_canonical_t key;
    _Static_assert(sizeof key == GUEST_KEY_BYTES, "a key is the whole hash");
    XXH128_canonicalFromHash(&key, XXH3_128bits(piece->data, piece->len));
    json_t *frame = value_pack("{ssso}", "type", "piece", "key", value_binary(&key, sizeof key));
    if (!json_object_getn(transfer->known, (const char *)&key, sizeof key)) {
        json_object_setn_nocheck(transfer->known, (const char *)&key, sizeof key, json_true());
        json_object_set_new(frame, "data", value_binary(piece->data, piece->len));
        transfer->credit_bytes -= (int64_t)piece->len;
    }
    send_new(transfer, frame);
}

static void send_pieces(struct transfer *transfer, int64_t until_ms) {
    while (transfer->credit_bytes > 0 && clock_steady_ms() < until_ms) {
        struct error err;
        int found = packer_next(transfer->packer, &transfer->piece, &err);
        if (found < 0)
            fail(transfer, &err);
        else if (!found)
            finish(transfer, value_pack("{ss}", "type", "saved"));
        if (found <= 0)
            return;
        send_piece(transfer);
    }
}

static void take_piece(struct transfer *transfer, const json_t *frame) {
    size_t len;
    const char *bytes = value_bytes(value_get(frame, "data"), &len);
    struct error err;
    if (unpacker_feed(transfer->unpacker, bytes, len, &err) < 0)
        fail(transfer, &err);
    else
        send_new(transfer, value_pack("{ss}", "type", "unpacked"));
}

static void take_load(struct transfer *transfer) {
    struct error err;
    if (!unpacker_is_whole(transfer->unpacker)) {
        error_set(&err, ERROR_INVALID, "the archive is cut short");
        fail(transfer, &err);
        return;
    }
    transfer->state = TRANSFER_LOADING;
    variables_begin(&transfer->variables, true);
}

static void advance_kernels(struct transfer *transfer, int64_t now_ms) {
    struct variables *variables = &transfer->variables;
    struct error err;
    bool wanted = transfer->state == TRANSFER_SAVING || transfer->state == TRANSFER_LOADING;
    int progress = wanted || variables->kernel ? variables_advance(variables, now_ms, &err) : 0;
    if (!progress)
        return;
    if (!wanted) {
        variables_discard(variables);
    } else if (progress < 0) {
        fail(transfer, &err);
    } else if (transfer->state == TRANSFER_LOADING) {
        finish(transfer, value_pack("{sssO}", "type", "restored", "lost", variables->lost));
    } else {
        transfer->state = TRANSFER_SENDING;
        transfer->packer = packer_open(transfer->roots);
    }
}

void transfer_advance(struct transfer *transfer) {
    if (transfer->state == TRANSFER_NONE && !transfer->variables.kernel)
        return;
    int64_t now_ms = clock_steady_ms();
    advance_kernels(transfer, now_ms);
    if (transfer->state == TRANSFER_QUEUED && !transfer->variables.kernel) {
        transfer->state = TRANSFER_SAVING;
        variables_begin(&transfer->variables, false);
        advance_kernels(transfer, now_ms);
    }
    if (transfer->state == TRANSFER_SENDING)
        send_pieces(transfer, clock_steady_ms() + TURN_MS);
    transfer->job->held = transfer->variables.kernel != NULL;
}

void transfer_take_frame(struct transfer *transfer, const json_t *frame, emit_fn *emit, void *arg) {
    bool restoring = value_has_text(frame, "type", "restore");
    if (restoring || value_has_text(frame, "type", "save")) {
        transfer_abandon(transfer);
        transfer->emit = emit;
        transfer->arg = arg;
        begin(transfer, frame, restoring);
    } else if (value_has_text(frame, "type", "run")) {
        transfer_abandon(transfer);
        return;
    } else if (!json_equal(transfer->id, value_get(frame, "transfer"))) {
        return;
    } else if (value_has_text(frame, "type", "abandon")) {
        transfer_abandon(transfer);
    } else if (value_has_text(frame, "type", "credit")) {
        add_credit(transfer, frame);
    } else if (transfer->state == TRANSFER_RECEIVING && value_has_text(frame, "type", "piece")) {
        take_piece(transfer, frame);
    } else if (transfer->state == TRANSFER_RECEIVING && value_has_text(frame, "type", "load")) {
        take_load(transfer);
    }
    transfer_advance(transfer);
}

void transfer_watch(const struct transfer *transfer, struct watches *watches) {
    if (transfer->variables.kernel)
        watches_wake_at(watches, transfer->variables.wake_ms);
    if (transfer->state == TRANSFER_SENDING && transfer->credit_bytes > 0)
        watches_wake_at(watches, 0);
}
