#include <assert.h>
#include <sys/param.h>

#include "worker/run/internal.h"

#define GUEST_SLACK_MS 50000   /* Past the job's own time. The guest promises 45 s. */
#define STORING_SLACK_MS 60000 /* How long storing may go without progress, beyond the time allowed for its bytes. */
#define CALL_TICK_MS 500
#define CHUNKS_TOTAL_BYTES (4 * MIB)
#define CHUNK_MIN_BYTES (32 * KIB)
#define CHUNK_MAX_BYTES MIB
#define LIVE_MAX_NAMES 64

struct runner *runner_open(uv_loop_t *loop, const struct settings *settings, struct store *store, struct error *err) {
    struct packages *packages = packages_open(loop, settings, err);
    if (!packages)
        return NULL;
    struct runner *runner = memory_zeroed(sizeof *runner);
    *runner = (struct runner){.loop = loop, .settings = settings, .store = store, .packages = packages};
    store_start_expiry(store);
    return runner;
}

void runner_close(struct runner *runner) {
    packages_close(runner->packages);
    free(runner);
}

int64_t run_now_ms(const struct run *run) {
    return (int64_t)uv_now(run->runner->loop);
}

int64_t run_disk_bytes(const struct run *run) {
    return (run->order.disk_mb ? run->order.disk_mb : run->runner->settings->caps.disk_mb) * (int64_t)MIB;
}

/* Transfers share the memory by taking smaller steps. Taking turns instead would let a slow guest hold up the rest. */
size_t run_chunk_bytes(const struct run *run) {
    size_t share = CHUNKS_TOTAL_BYTES / (run->runner->transfers + 1);
    return share < CHUNK_MIN_BYTES ? CHUNK_MIN_BYTES : share > CHUNK_MAX_BYTES ? CHUNK_MAX_BYTES : share;
}

static int send_frame(struct run *run, json_t *frame, struct error *err) {
    scoped_json json_t *taken = frame;
    json_object_set_new(taken, run->route ? "route" : "count",
                        json_integer(run->route ? run->route : run->order.count));
    return link_send(run->order.link, taken, err);
}

void run_send(struct run *run, json_t *frame) {
    struct error too_large; /* Never set: a frame holds at most one record or one chunk. */
    send_frame(run, frame, &too_large);
}

void run_progress(struct run *run, int64_t earned_ms) {
    int64_t wait_ms = run->phase == RUN_STORING ? STORING_SLACK_MS + earned_ms : run->order.timeout_ms + GUEST_SLACK_MS;
    run->limit_ms += earned_ms;
    int64_t deadline_ms = MIN(run_now_ms(run) + wait_ms, run->limit_ms);
    if (deadline_ms > run->deadline_ms)
        run->deadline_ms = deadline_ms;
}

static void stop(struct run *run) {
    if (run->phase == RUN_OVER)
        return;
    run->phase = RUN_OVER;
    uv_timer_stop(&run->timer);
    if (run->route) {
        if (!run->released)
            run_send(run, value_pack("{ss}", "type", "release"));
        link_remove_route(run->order.link, run->route);
    } else {
        link_listen(run->order.link, NULL, NULL);
    }
    inputs_stop(run);
    installs_stop(run);
    outputs_stop(run);
}

void run_finish(struct run *run) {
    assert(run->phase == RUN_STORING);
    stop(run);
    scoped_json json_t *result = json_incref(run->draft.result);
    draft_clear(&run->draft);
    run->hooks->finished(run->arg, result);
}

void run_fail(struct run *run, const struct error *err) {
    stop(run);
    run->hooks->failed(run->arg, err);
}

static void send_due_calls(struct run *run) {
    for (const json_t *due; run->phase == RUN_RUNNING && (due = events_next_due(&run->events, run_now_ms(run)));) {
        scoped_json json_t *event = json_incref((json_t *)due); /* The hook may answer it. */
        run->hooks->event(run->arg, event);
    }
}

static void on_deadline(struct run *run) {
    struct error err = run->unsent;
    if (run->phase == RUN_STORING) {
        outputs_time_out(run);
    } else if (inputs_time_out(run)) {
        run->deadline_ms = run->limit_ms = run_now_ms(run) + GUEST_SLACK_MS;
    } else {
        if (!err.kind)
            error_set(&err, ERROR_TRANSIENT, "the sandbox gave no result, long after the job's time was up");
        run_fail(run, &err);
    }
}

static void on_timer(uv_timer_t *timer) {
    struct run *run = timer->data;
    if (run_now_ms(run) >= run->deadline_ms) {
        on_deadline(run);
    } else if (run->phase == RUN_STORING) {
        outputs_wake(run);
    } else {
        inputs_wake(run);
        send_due_calls(run);
    }
    run_schedule(run);
}

void run_schedule(struct run *run) {
    if (run->phase == RUN_OVER)
        return;
    int64_t now_ms = run_now_ms(run);
    int64_t at_ms = outputs_next_retry_ms(run);
    at_ms = MIN(at_ms, MIN(run->deadline_ms, run->inputs.retry_at_ms));
    if (run->events.open)
        at_ms = MIN(at_ms, now_ms - now_ms % CALL_TICK_MS + CALL_TICK_MS);
    uv_timer_start(&run->timer, on_timer, at_ms > now_ms ? (uint64_t)(at_ms - now_ms) : 0, 0);
}

/* Leaves out whatever cannot be a program's name. */
static json_t *read_live(const json_t *frame) {
    json_t *live = NULL, *name;
    size_t index;
    json_array_foreach (value_get(frame, "live"), index, name) {
        if (index >= LIVE_MAX_NAMES || !value_is_text(name) || json_string_length(name) > NAME_MAX_BYTES)
            continue;
        live = live ? live : must(json_array());
        json_array_append(live, name);
    }
    return live;
}

static void take_result(struct run *run, json_t *frame) {
    const struct job *job = run->order.job;
    struct draft_order order = {.id = job->id,
                                .encoding = job->encoding,
                                .disk_bytes = run_disk_bytes(run),
                                .history = run->order.history,
                                .path = value_get_text(job->body, "path"),
                                .install_refusal = job->op == OP_INSTALL ? run->installs.refusal : NULL};
    struct error err;
    if (draft_read(&run->draft, frame, &order, &err) < 0) {
        error_wrap(&err, "the sandbox sent a bad result");
        run_fail(run, &err);
        return;
    }
    inputs_stop(run);
    installs_stop(run);
    events_clear(&run->events);
    run->live = read_live(frame);
    run->released = !value_get_flag(frame, "held");
    run->phase = RUN_STORING;
    run->deadline_ms = run->limit_ms = run_now_ms(run) + STORING_SLACK_MS;
    outputs_advance(run);
}

static void take_call(struct run *run, json_t *frame) {
    json_t *answer = events_read_call(&run->events, frame, run_now_ms(run));
    if (answer)
        run_send(run, answer);
    send_due_calls(run);
}

static void take_running_frame(struct run *run, json_t *frame) {
    if (value_has_text(frame, "type", "result")) {
        take_result(run, frame);
    } else if (value_has_text(frame, "type", "event")) {
        scoped_json json_t *event = events_read_output(&run->events, frame, run_now_ms(run));
        if (event)
            run->hooks->event(run->arg, event);
    } else if (value_has_text(frame, "type", "tool_call")) {
        take_call(run, frame);
    } else if (value_has_text(frame, "type", "resolve")) {
        installs_resolve(run, frame);
    } else if (value_has_text(frame, "type", "input")) {
        inputs_request(run, frame);
    } else if (value_has_text(frame, "type", "acted")) {
        bool first = run->route && !run->acted;
        run->acted = true;
        if (first && run->hooks->acted)
            run->hooks->acted(run->arg);
    } else if (value_has_text(frame, "type", "mismatch")) {
        struct error err;
        error_set(&err, ERROR_STALE, "this is job %lld of the sandbox, but it says that its last was %lld",
                  (long long)run->order.count, (long long)value_get_int(frame, "last", -1));
        run_fail(run, &err);
    }
}

static void on_frame(void *arg, json_t *frame) {
    struct run *run = arg;
    if (value_has_text(frame, "type", "defect") && value_get_text(frame, "message")) {
        struct error err;
        error_set(&err, ERROR_INVALID, "the guest has a defect: %.400s", value_get_text(frame, "message"));
        run_fail(run, &err);
        return;
    }
    if (!run->route && value_get_int(frame, "count", -1) != run->order.count)
        return;
    if (run->phase == RUN_RUNNING)
        take_running_frame(run, frame);
    else if (value_has_text(frame, "type", "chunk"))
        outputs_take_chunk(run, frame);
    run_schedule(run);
}

struct run *run_start(struct runner *runner, const struct run_order *order, const struct run_hooks *hooks, void *arg) {
    struct run *run = memory_zeroed(sizeof *run);
    run->runner = runner;
    run->order = *order;
    run->hooks = hooks;
    run->arg = arg;
    run->events.job = order->job;
    run->events.started_ms = run_now_ms(run);
    run->inputs.retry_at_ms = NEVER;
    if (order->concurrent)
        run->order.timeout_ms += (int64_t)(json_number_value(value_get(order->job->body, "wait_s")) * 1000);
    run->deadline_ms = run->limit_ms = run_now_ms(run) + run->order.timeout_ms + GUEST_SLACK_MS;
    uv_timer_init(runner->loop, &run->timer);
    run->timer.data = run;
    if (order->concurrent)
        run->route = link_add_route(order->link, on_frame, run);
    else
        link_listen(order->link, on_frame, run);
    json_t *frame = value_pack("{sssIsO*sIsssIsbsO}", "type", "run", "era", (json_int_t)order->era, "notes",
                               order->notes, "epoch", (json_int_t)order->epoch, "id", order->job->id, "timeout_ms",
                               (json_int_t)order->timeout_ms, "cancelled", order->cancelled, "job", order->job->body);
    if (send_frame(run, frame, &run->unsent) < 0)
        run->deadline_ms = 0;
    run_schedule(run);
    return run;
}

const json_t *run_live(const struct run *run) {
    return run->live;
}

void run_cancel(struct run *run) {
    if (run->phase != RUN_RUNNING || run->cancelled)
        return;
    run->cancelled = true;
    run_send(run, value_pack("{ss}", "type", "cancel"));
    run->deadline_ms = run->limit_ms = MIN(run->deadline_ms, run_now_ms(run) + GUEST_SLACK_MS);
    run_schedule(run);
}

void run_answer(struct run *run, const json_t *body) {
    json_t *answer = run->phase == RUN_RUNNING ? events_answer(&run->events, body) : NULL;
    if (answer)
        run_send(run, answer);
}

void run_acknowledge(struct run *run, json_t *note) {
    assert(!run->route);
    run_send(run, value_pack("{sssIso*}", "type", "ack", "era", (json_int_t)run->order.era, "note", note));
}

static void on_closed(uv_handle_t *timer) {
    struct run *run = timer->data;
    events_clear(&run->events);
    draft_clear(&run->draft);
    json_decref(run->live);
    free(run);
}

void run_close(struct run *run) {
    stop(run);
    uv_close((uv_handle_t *)&run->timer, on_closed);
}
