#include "worker/fleet/task/result.h"

#include <assert.h>

#include "common/wire/reply.h"
#include "worker/fleet/task/claim.h"

#define HISTORY_MAX_BYTES (8 * MIB) /* Past that, older entries come without their output. */

/* One pending wait of a task. The store may call back after the fleet has closed, so a cancelled call keeps no pointer
 * into the fleet. */
struct result_call {
    struct task *task; /* NULL once cancelled. */
    result_fn *done;
    int64_t reserved_bytes; /* Counted as a reply's, for a result that is being loaded. */
    size_t index, bytes;    /* The history entry that is being loaded, and the bytes loaded so far. */
};

static struct result_call *call_open(struct task *task, result_fn *done) {
    assert(!task->result_call);
    task->result_call = memory_zeroed(sizeof *task->result_call);
    *task->result_call = (struct result_call){.task = task, .done = done};
    return task->result_call;
}

void result_cancel(struct task *task) {
    struct result_call *call = task->result_call;
    if (!call)
        return;
    scheduler_count(task->tasks->services.scheduler, task->tenant, USAGE_REPLY_BYTES, -call->reserved_bytes);
    call->task = NULL;
    task->result_call = NULL;
}

/* Returns true, for a step that turns out to have nothing to wait for. */
static bool call_close(struct result_call *call) {
    if (call->task)
        result_cancel(call->task);
    free(call);
    return true;
}

static void call_finish(struct result_call *call) {
    struct result_call finished = *call;
    call_close(call);
    if (finished.task)
        finished.done(finished.task);
}

/* False if the result is not a pointer into the store. */
static bool start_load(struct result_call *call, const json_t *result, loaded_fn *loaded) {
    const struct tenant *tenant = call->task->tenant;
    const char *uri = value_get_text(result, "stored");
    if (uri)
        store_get(tenant->context->io.store, tenant->namespace, uri, RECORD_MAX_BYTES, loaded, call);
    return uri;
}

static json_t *decode_loaded(const void *bytes, size_t len, const struct error *err) {
    scoped_json json_t *result = err ? NULL : codec_decode(ENCODING_MSGPACK, bytes, len, &(struct error){0});
    return value_get_text(result, "status") ? json_incref(result) : NULL;
}

static void on_stored(void *arg, const char *uri, const struct error *err) {
    struct result_call *call = arg;
    if (call->task && !err) { /* If the store fails, Redis keeps the whole result. */
        struct claim *claim = call->task->claim;
        scoped_json json_t *pointer = value_pack("{sssOss}", "id", call->task->id, "status",
                                                 json_object_get(claim->result, "status"), "stored", uri);
        codec_encode(ENCODING_MSGPACK, pointer, &claim->pointer);
    }
    call_finish(call);
}

bool result_store(struct task *task, result_fn *done) {
    struct buffer *packed = &task->claim->packed;
    codec_encode(ENCODING_MSGPACK, task->claim->result, packed);
    if (packed->len <= RESULT_INLINE_MAX_BYTES)
        return true;
    store_put(task->tenant->context->io.store, task->tenant->namespace, packed->data, packed->len, on_stored,
              call_open(task, done));
    return false;
}

static void on_entry_loaded(void *arg, const void *bytes, size_t len, const struct error *err);

/* Goes from the newest entry, which is the last, to the oldest. False once none is left to load. */
static bool load_next_entry(struct result_call *call) {
    while (call->task && call->index) {
        json_t *entry = json_array_get(call->task->claim->history, --call->index);
        bool loading = call->bytes < HISTORY_MAX_BYTES && start_load(call, entry, on_entry_loaded);
        if (json_object_del(entry, "stored") == 0) /* The loaded entry, if it comes, replaces this one. */
            json_object_set_new(entry, "omitted", json_true());
        if (loading)
            return true;
    }
    return false;
}

static void on_entry_loaded(void *arg, const void *bytes, size_t len, const struct error *err) {
    struct result_call *call = arg;
    json_t *result = call->task ? decode_loaded(bytes, len, err) : NULL;
    if (result) {
        json_array_set_new(call->task->claim->history, call->index, result);
        call->bytes += len;
    }
    if (!load_next_entry(call))
        call_finish(call);
}

bool result_load_history(struct task *task, const struct script_reply *verdict, result_fn *done) {
    if (task_job(task)->op != OP_HISTORY)
        return true;
    json_t *history = task->claim->history = must(json_array());
    for (size_t i = verdict->blob_count; i--;)
        json_array_append_new(history, script_blob(verdict, i));
    struct result_call *call = call_open(task, done);
    call->index = json_array_size(history);
    return !load_next_entry(call) && call_close(call);
}

/* Takes result, which is NULL if it could not be read. */
static void set_result(struct task *task, json_t *result) {
    json_decref(task->result);
    task->result = result ? result
                          : result_failure("unavailable", "StoreUnavailable",
                                           "the id has a result already, which could not be read");
}

/* Whether to retry the store rather than reply with an error. The record may have had a reply already, and a second
 * reply must match the first. */
static bool should_wait_for_store(struct task *task, const struct error *err) {
    return err && err->kind == ERROR_TRANSIENT && !task->repeated &&
           task_failing_for_ms(task) < task->tenant->context->settings->unreachable_timeout_ms;
}

static void on_result_loaded(void *arg, const void *bytes, size_t len, const struct error *err) {
    struct result_call *call = arg;
    if (call->task && should_wait_for_store(call->task, err)) {
        json_decref(call->task->result);
        call->task->result = NULL;
    } else if (call->task) {
        set_result(call->task, decode_loaded(bytes, len, err));
    }
    call_finish(call);
}

static void on_destroyed(void *call, const struct error *err) {
    call_finish(call);
}

bool result_take(struct task *task, const struct script_reply *verdict, result_fn *done) {
    const struct task_services *services = &task->tasks->services;
    struct result_call *call = call_open(task, done);
    task->repeated = value_get_flag(verdict->answer, "repeated");
    set_result(task, script_blob(verdict, 0));
    if (start_load(call, task->result, on_result_loaded)) {
        call->reserved_bytes = RECORD_MAX_BYTES;
        scheduler_count(services->scheduler, task->tenant, USAGE_REPLY_BYTES, call->reserved_bytes);
        return false;
    }
    /* The reply to a `close` means that the sandbox is gone, if this worker can see to that. */
    return !reaper_carry_out(services->reaper, verdict, on_destroyed, call) && call_close(call);
}
