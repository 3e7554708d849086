#include "worker/fleet/task/signals.h"

#include <assert.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/wire/frame.h"
#include "worker/fleet/kafka/replies.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/task/claim.h"

#define POLL_INTERVAL_MS 1000 /* Mail asks for a poll at once, but may be lost. */
#define PULL_EVENT_INTERVAL_MS 5000

void signals_send_event(void *owner, const json_t *event) {
    struct task *task = owner;
    json_t *open_calls = task->claim->open_calls;
    const char *call = value_get_text(event, "call");
    reply_send_event(task->tenant, task->record, task_job(task), event);
    if (call && !json_object_get(open_calls, call) && json_object_size(open_calls) < GUEST_MAX_OPEN_CALLS) {
        json_object_set_new(open_calls, call, json_true());
        signals_poll(task);             /* The answer may have come first. */
        ticket_lend_slot(task->ticket); /* The tool may need to run a job. */
        scheduler_run(task->tasks->services.scheduler);
    }
}

void signals_tell_of_pull(struct task *task) {
    scoped_json json_t *options = stored_value(task->wanted.options);
    const char *image = value_get_text(options, "image");
    if (clock_steady_ms() - task->told_of_pull_at_ms < PULL_EVENT_INTERVAL_MS ||
        !sandboxes_is_pulling(task->tenant->context->io.sandboxes, value_get_text(options, "backend"), image))
        return;
    task->told_of_pull_at_ms = clock_steady_ms();
    scoped_json json_t *event = value_pack("{sssiss}", "type", "pulling", "seq", 0, "image", image);
    reply_send_event(task->tenant, task->record, task_job(task), event);
}

static void on_signals(void *arg, const struct script_reply *reply, const struct error *err) {
    struct task *task = arg;
    task->polling = false;
    if (!task_release(task) || task->state != TASK_RUNNING || err)
        return;
    struct claim *claim = task->claim;
    claim->may_rerun = value_get_flag(reply->answer, "may_rerun");
    claim->cancelled |= value_get_flag(reply->answer, "cancelled");
    if (claim->cancelled)
        run_cancel(claim->run);
    for (size_t i = 0; i < reply->blob_count; i++) {
        scoped_json json_t *answer = script_blob(reply, i);
        const char *call = value_get_text(answer, "call");
        if (call && json_object_del(claim->open_calls, call) == 0)
            run_answer(claim->run, answer);
    }
    if (!json_object_size(claim->open_calls) && !task->concurrent)
        ticket_take_slot(task->ticket);
    if (task->hinted)
        signals_poll(task);
}

void signals_poll(struct task *task) {
    assert(task->state == TASK_RUNNING);
    task->hinted = task->polling;
    if (task->polling)
        return;
    task->polling = true;
    task->claim->polled_at_ms = clock_steady_ms();
    json_t *calls = must(json_array()), *value;
    const char *call;
    json_object_foreach (task->claim->open_calls, call, value)
        json_array_append_new(calls, json_string(call));
    json_t *args = value_pack("{ssssss*sosi}", "id", task->id, "session", task->session, "user", task_job(task)->user,
                              "calls", calls, "max_open", GUEST_MAX_OPEN_CALLS);
    if (!task->concurrent) /* A concurrent job holds no permit. */
        task_add_caps(task, args);
    script_call(task->tenant, SCRIPT_SIGNALS, args, NULL, 0, on_signals, task_retain(task));
}

void signals_tick(struct tasks *tasks) {
    struct task *task;
    DL_FOREACH2 (tasks->running, task, running_next) {
        claim_stop_if_evicted(task);
        if (clock_steady_ms() - task->claim->polled_at_ms >= POLL_INTERVAL_MS)
            signals_poll(task);
    }
}
