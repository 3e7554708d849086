#include "worker/checkpoint/transfer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define KERNELS_MS 360000 /* Long enough for every kernel to use all the time that the guest allows it. */
#define SLOWEST_MS_PER_MB 100

void *transfer_hold(struct transfer *transfer) {
    transfer->holds++;
    return transfer;
}

bool transfer_release(struct transfer *transfer) {
    assert(transfer->holds > 0);
    if (--transfer->holds)
        return !transfer->ended;
    transfer->kind->clean_up(transfer);
    checkpoints_release(transfer->all);
    free(transfer->namespace);
    free(transfer->space);
    free(transfer->base);
    free(transfer);
    return false;
}

void transfer_send(struct transfer *transfer, json_t *frame) {
    struct error impossible; /* The limits on pieces keep every frame small enough. */
    json_object_set_new(frame, "transfer", json_integer(transfer->id));
    link_send(transfer->order.link, frame, &impossible);
    json_decref(frame);
}

static void on_closed(uv_handle_t *timer) {
    transfer_release((struct transfer *)timer);
}

static void stop(struct transfer *transfer, bool early) {
    assert(!transfer->ended);
    transfer->ended = true;
    transfer->all->transfers--;
    if (early)
        transfer_send(transfer, value_pack("{ss}", "type", "abandon"));
    link_listen(transfer->order.link, NULL, NULL);
    uv_close((uv_handle_t *)&transfer->timer, on_closed);
}

void transfer_abandon(struct transfer *transfer) {
    stop(transfer, true);
}

void transfer_end(struct transfer *transfer, const struct transfer_outcome *outcome, const struct error *err) {
    stop(transfer, err != NULL);
    transfer->done(transfer->arg, outcome, err);
}

void transfer_fail(struct transfer *transfer, enum error_kind kind, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    struct error err;
    error_set(&err, kind, "%s", message);
    transfer_end(transfer, NULL, &err);
}

static void on_frame(void *arg, json_t *frame) {
    struct transfer *transfer = arg;
    const char *message = value_get_text(frame, "message");
    bool defect = value_has_text(frame, "type", "defect");
    if (!defect && value_get_int(frame, "transfer", -1) != transfer->id)
        return;
    if (defect || value_has_text(frame, "type", "transfer_failed"))
        transfer_fail(transfer, value_get_flag(frame, "transient") ? ERROR_TRANSIENT : transfer->kind->guest_failure,
                      "in the sandbox: %.400s", message ? message : "");
    else
        transfer->kind->take_frame(transfer, frame);
}

static void on_timer(uv_timer_t *timer) {
    struct transfer *transfer = (struct transfer *)timer;
    bool begun = transfer->begun;
    transfer->begun = true;
    transfer_wake_in(transfer, INT64_MAX);
    if (clock_steady_ms() >= transfer->deadline_ms)
        transfer_fail(transfer, ERROR_TRANSIENT, "the checkpoint took too long");
    else if (!begun)
        transfer->kind->begin(transfer);
    else if (transfer->kind->wake)
        transfer->kind->wake(transfer);
}

void transfer_wake_in(struct transfer *transfer, int64_t delay_ms) {
    int64_t left_ms = MAX(transfer->deadline_ms - clock_steady_ms(), 1);
    uv_timer_start(&transfer->timer, on_timer, (uint64_t)MIN(delay_ms, left_ms), 0);
}

struct transfer *transfer_start(struct transfer *transfer, const struct transfer_kind *kind, struct checkpoints *all,
                                const struct transfer_order *order, transfer_fn *done, void *arg) {
    /* The workspace and the state folder may each hold disk_mb. File names and empty files count towards memory_mb. */
    int64_t max_mb = 2 * order->disk_mb + order->memory_mb;
    *transfer = (struct transfer){.kind = kind,
                                  .all = checkpoints_hold(all),
                                  .order = *order,
                                  .namespace = text_copy(order->namespace),
                                  .space = store_checkpoint_space(order->namespace),
                                  .base = order->base ? text_copy(order->base) : NULL,
                                  .id = ++all->last_transfer,
                                  .max_bytes = max_mb << 20,
                                  .deadline_ms = clock_steady_ms() + KERNELS_MS + max_mb * SLOWEST_MS_PER_MB,
                                  .holds = 1,
                                  .done = done,
                                  .arg = arg};
    transfer->order.namespace = transfer->order.base = NULL;
    all->transfers++;
    link_listen(order->link, on_frame, transfer);
    uv_timer_init(all->loop, &transfer->timer);
    transfer_wake_in(transfer, 0);
    return transfer;
}
