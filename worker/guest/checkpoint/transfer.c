#include "worker/guest/checkpoint/transfer.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/guest/checkpoint/piece_cache.h"
#include "worker/guest/files/disk.h"

#define TURN_MS 10                /* Then the loop gets a turn, to answer pings. */
#define KEYS_MAX_BYTES (64 * KIB) /* In one frame. */
#define CREDIT_MAX_BYTES ((int64_t)8 << 20)

void transfer_init(struct transfer *transfer, struct job *job) {
    const char *state = job->sandbox->config->state;
    *transfer = (struct transfer){.job = job,
                                  .packages_folder = text_format("%s/packages", state),
                                  .home_folder = text_format("%s/home", state),
                                  .cache = piece_cache_open()};
    variables_init(&transfer->variables, job->sandbox, job->kernels);
}

/* Only a session with a `workdir` option has that root, and release 0.1.0 gets no such session. */
static void set_roots(struct transfer *transfer) {
    const struct sandbox *sandbox = transfer->job->sandbox;
    const char *state = sandbox->config->state, *workdir = sandbox->workdir.path;
    enum root_kind kind = sandbox->writable ? ROOT_OWNED : ROOT_PLAIN;
    struct archive_root *root = transfer->roots;
    if (sandbox->writable)
        *root++ = (struct archive_root){.name = "image", .path = "/", .kind = ROOT_IMAGE, .skipped = state};
    else
        *root++ = (struct archive_root){.name = "workspace", .path = sandbox->workspace.path};
    if (!sandbox->writable && (path_below("/tmp", workdir) || path_below("/dev/shm", workdir)))
        *root++ = (struct archive_root){
            .name = "workdir", .path = workdir, .skipped = path_below(workdir, state) ? state + strlen(workdir) : NULL};
    *root++ = (struct archive_root){.name = "packages", .path = transfer->packages_folder, .kind = kind};
    if (!sandbox->writable)
        *root++ = (struct archive_root){.name = "home", .path = transfer->home_folder};
    *root++ =
        (struct archive_root){.name = "variables", .path = transfer->variables.folder, .rewritten = true, .kind = kind};
    *root = (struct archive_root){0};
}

static void act_as_root(const struct transfer *transfer) {
    static const struct user root;
    sandbox_act_as(transfer->job->sandbox, &root);
}

/* Empty for a sandbox that is not writable, whose checkpoint does not rest on its image. */
static const char *image_id(const struct transfer *transfer) {
    const struct sandbox *sandbox = transfer->job->sandbox;
    return !sandbox->writable ? "" : sandbox->image_id ? sandbox->image_id : "unknown";
}

static void discard_variables(struct transfer *transfer) {
    variables_discard(&transfer->variables);
    disk_overlook(NULL);
}

void transfer_abandon(struct transfer *transfer) {
    if (transfer->state == TRANSFER_NONE)
        return;
    packer_close(transfer->packer);
    unpacker_close(transfer->unpacker);
    json_decref(transfer->known);
    json_decref(transfer->id);
    buffer_free(&transfer->keys);
    transfer->packer = NULL;
    transfer->unpacker = NULL;
    transfer->known = transfer->id = NULL;
    transfer->state = TRANSFER_NONE;
    variables_cancel(&transfer->variables);
    if (!transfer->variables.kernel)
        discard_variables(transfer);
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

/* The failure is transient, so that the checkpoint stays for a worker that has its image. */
static void begin_restore(struct transfer *transfer, const json_t *frame) {
    const char *image = value_get_text(frame, "image") ? value_get_text(frame, "image") : "";
    if (strcmp(image, image_id(transfer)) != 0) {
        struct error err;
        error_set(&err, ERROR_TRANSIENT, "the checkpoint is of the image %.80s, and sandbox.image now names %.80s",
                  image, image_id(transfer));
        fail(transfer, &err);
        return;
    }
    transfer->restored = true;
    transfer->unpacker = unpacker_open(transfer->roots);
    disk_overlook("/");
    if (transfer->job->sandbox->writable) /* They started from files that are about to change. */
        kernels_end_all(transfer->job->kernels);
}

static void begin(struct transfer *transfer, const json_t *frame, bool restoring) {
    const struct job *job = transfer->job;
    transfer->state = restoring ? TRANSFER_RECEIVING : TRANSFER_QUEUED;
    transfer->id = json_incref(value_get(frame, "transfer"));
    set_roots(transfer);
    struct error err;
    if (job->state == JOB_RUNNING || value_get_int(frame, "count", -1) != job->count ||
        (restoring && (job->count || transfer->restored))) {
        error_set(&err, ERROR_TRANSIENT, "it is out of step with the sandbox, which has had %lld jobs",
                  (long long)job->count);
        fail(transfer, &err);
    } else if (restoring) {
        begin_restore(transfer, frame);
    } else {
        size_t len;
        const char *keys = value_bytes(value_get(frame, "known"), &len);
        transfer->known = must(json_object());
        for (size_t at = 0; at + GUEST_KEY_BYTES <= len; at += GUEST_KEY_BYTES)
            json_object_setn_nocheck(transfer->known, keys + at, GUEST_KEY_BYTES, json_true());
        transfer->joins_keys = value_get_flag(frame, "join_keys");
        transfer->credit_bytes = 0;
        add_credit(transfer, frame);
    }
}

static void send_keys(struct transfer *transfer) {
    struct buffer *keys = &transfer->keys;
    if (keys->len)
        send_new(transfer, value_pack("{ssso}", "type", "pieces", "keys", value_binary(keys->data, keys->len)));
    keys->len = 0;
}

static void send_piece(struct transfer *transfer, const struct packed_piece *piece) {
    bool is_known = json_object_getn(transfer->known, piece->key, GUEST_KEY_BYTES);
    if (is_known && transfer->joins_keys) {
        buffer_append(&transfer->keys, piece->key, GUEST_KEY_BYTES);
        if (transfer->keys.len >= KEYS_MAX_BYTES)
            send_keys(transfer);
        return;
    }
    send_keys(transfer);
    json_t *frame = value_pack("{ssso}", "type", "piece", "key", value_binary(piece->key, GUEST_KEY_BYTES));
    if (!is_known) {
        json_object_setn_nocheck(transfer->known, piece->key, GUEST_KEY_BYTES, json_true());
        json_object_set_new(frame, "data", value_binary(piece->bytes, piece->len));
        transfer->credit_bytes -= (int64_t)piece->len;
    }
    send_new(transfer, frame);
}

static void send_pieces(struct transfer *transfer, int64_t until_ms) {
    struct error err;
    enum packer_step step = PACKER_SEARCHING;
    act_as_root(transfer);
    while (step > PACKER_ENDED && transfer->credit_bytes > 0 && clock_steady_ms() < until_ms) {
        struct packed_piece piece;
        step = packer_next(transfer->packer, &piece, &err);
        if (step == PACKER_PIECE)
            send_piece(transfer, &piece);
    }
    sandbox_act_as_own_user(transfer->job->sandbox);
    send_keys(transfer);
    const char *image = image_id(transfer);
    if (step == PACKER_FAILED)
        fail(transfer, &err);
    else if (step == PACKER_ENDED)
        finish(transfer, value_pack("{ssss*}", "type", "saved", "image", *image ? image : NULL));
}

static void take_piece(struct transfer *transfer, const json_t *frame) {
    size_t len;
    const char *bytes = value_bytes(value_get(frame, "data"), &len);
    struct error err;
    act_as_root(transfer);
    int fed = unpacker_feed(transfer->unpacker, bytes, len, &err);
    sandbox_act_as_own_user(transfer->job->sandbox);
    if (fed < 0)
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
    disk_overlook(transfer->variables.folder);
    disk_accept();
    sandbox_restore_workdir(transfer->job->sandbox, &(struct failure){0}); /* Kernels start there. */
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
        discard_variables(transfer);
    } else if (progress < 0) {
        fail(transfer, &err);
    } else if (transfer->state == TRANSFER_LOADING) {
        finish(transfer, value_pack("{sssO}", "type", "restored", "lost", variables->lost));
    } else {
        transfer->state = TRANSFER_SENDING;
        act_as_root(transfer);
        transfer->packer = packer_open(transfer->roots, transfer->cache, transfer->known);
        sandbox_act_as_own_user(transfer->job->sandbox);
    }
}

void transfer_advance(struct transfer *transfer) {
    if (transfer->state == TRANSFER_NONE && !transfer->variables.kernel)
        return;
    int64_t now_ms = clock_steady_ms();
    advance_kernels(transfer, now_ms);
    if (transfer->state == TRANSFER_QUEUED && !transfer->variables.kernel) {
        transfer->state = TRANSFER_SAVING;
        disk_overlook(transfer->variables.folder);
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
