#include "worker/fleet/task/claim.h"

#include <assert.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/reply.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/task/concurrent.h"
#include "worker/fleet/task/notes.h"
#include "worker/fleet/task/session_changes.h"
#include "worker/sandbox/out_of_memory.h"

void claim_close_run(struct task *task) {
    struct claim *claim = task->claim;
    if (claim->save)
        transfer_abandon(claim->save);
    claim->save = NULL;
    if (claim->run)
        run_close(claim->run);
    claim->run = NULL;
}

static void claim_close(struct task *task) {
    struct claim *claim = task->claim;
    if (!claim)
        return;
    claim_close_run(task);
    observer_detach(&task->observer);
    task->claim = NULL;
    json_t *values[] = {claim->options,    claim->record, claim->lost,  claim->history,
                        claim->open_calls, claim->ending, claim->result};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        json_decref(values[i]);
    buffer_free(&claim->packed);
    buffer_free(&claim->pointer);
    free(claim->checkpoint);
    free(claim->live);
    free(claim);
}

void claim_release(struct task *task) {
    claim_close(task);
    pool_return(&task->borrower);
    ticket_release_slot(task->ticket);
}

/* For a session's usual job, this parses nothing. */
static void read_sandbox(struct task *task, const json_t *answer) {
    const struct context *context = task->tenant->context;
    const struct sandbox_ref *held = pool_find_ref(task->tasks->services.pool, value_get_text(answer, "sandbox"));
    task->claim->ref = held ? *held : stored_ref(value_get_text(answer, "ref"));
    task->claim->options = value_has_text(answer, "options", context->default_options_text)
                               ? json_incref(context->default_options)
                               : stored_value(value_get_text(answer, "options"));
}

void claim_open(struct task *task, const struct script_reply *verdict) {
    const json_t *answer = verdict->answer;
    const char *found = value_get_text(answer, "found");
    claim_close(task);
    struct claim *claim = task->claim = memory_zeroed(sizeof *claim);
    *claim = (struct claim){.era = value_get_int(answer, "era", 0),
                            .epoch = value_get_int(answer, "epoch", 0),
                            .count = value_get_int(answer, "count", 0),
                            .attempt = value_get_int(answer, "attempt", 1),
                            .inherited = value_get_flag(answer, "inherited"),
                            .cancelled = value_get_flag(answer, "cancelled"),
                            .durable = value_get_flag(answer, "durable"),
                            .may_rerun = value_get_flag(answer, "may_rerun"),
                            .record = json_incref(value_get(answer, "record")),
                            .open_calls = must(json_object())};
    read_sandbox(task, answer);
    if (!value_get(claim->options, "writable") && !value_get(claim->options, "workdir"))
        task_make_paths_relative(task);
    (void)snprintf(claim->session_state, sizeof claim->session_state, "%s", found ? found : "kept");
    text_replace(&claim->checkpoint, value_get_text(answer, "checkpoint"));
    if (value_get_text(answer, "lost"))
        claim->lost = stored_value(value_get_text(answer, "lost"));
    task->renew_epoch = false;
    if (task->concurrent)
        return;
    ticket_take_slot(task->ticket);
    task->tenant->counters.adopted_jobs += claim->inherited;
    task->tenant->counters.adopted_sessions += value_get_flag(answer, "moved");
    if (claim->inherited)
        log_info("adopted", "{ssssss?ssss*}", "namespace", task->tenant->namespace, "id", task->id, "session",
                 task_job(task)->session, "sandbox", claim->ref.id, TRACE_HEADER, task_trace(task));
}

bool claim_link(struct task *task) {
    const struct claim *claim = task->claim;
    if (task->concurrent)
        return observer_attach(task->tasks->services.observers, &task->observer, &claim->ref, claim->options);
    return pool_attach(&task->borrower, &claim->ref, claim->options, claim->epoch);
}

/* From the record's own time, so that the wait in Kafka counts, unless the producer's clock is ahead. */
static int64_t time_queued_ms(const struct task *task) {
    int64_t sent_ms = task->record->place.time_ms;
    int64_t waited_ms =
        clock_wall_ms() - (sent_ms > 0 && sent_ms < task->received_at_ms ? sent_ms : task->received_at_ms);
    return waited_ms > 0 ? waited_ms : 0;
}

void claim_run(struct task *task, const struct run_hooks *hooks) {
    struct claim *claim = task->claim;
    assert(!claim->run && ticket_has_slot(task->ticket) != task->concurrent);
    scoped_json json_t *notes = task->concurrent ? NULL : notes_for_run(task);
    concurrent_shorten_wait(task);
    struct run_order order = {.namespace = task->tenant->namespace,
                              .job = task_job(task),
                              .link = task->concurrent ? observer_link(&task->observer) : pool_link(&task->borrower),
                              .concurrent = task->concurrent,
                              .era = claim->era,
                              .epoch = claim->epoch,
                              .notes = notes,
                              .count = claim->count,
                              .timeout_ms = task_timeout_ms(task),
                              .cancelled = claim->cancelled,
                              .history = claim->history,
                              .disk_mb = value_get_int(claim->options, "disk_mb", 0)};
    if (strcmp(task->sent_to, claim->ref.id) != 0) {
        task->queued_ms = time_queued_ms(task);
        task->failing_since_ms = 0;
    }
    memcpy(task->sent_to, claim->ref.id, sizeof task->sent_to);
    claim->polled_at_ms = clock_steady_ms();
    claim->run = run_start(task->tenant->context->io.runner, &order, hooks, task);
}

static json_t *map_in(json_t *result, const char *name) {
    if (!json_is_object(json_object_get(result, name)))
        json_object_set_new(result, name, json_object());
    return json_object_get(result, name);
}

/* Whether the job must stop because its sandbox is being evicted, rather than because a caller cancelled it. A worker
 * that adopts the job reaches the same answer. */
static bool is_evicted(const struct task *task) {
    return !task->claim->cancelled && !task->concurrent &&
           sandboxes_is_out_of_time(task->tenant->context->io.sandboxes, task->claim->ref.id);
}

/* A job that may run again is left to run, since it loses nothing if its sandbox ends first. */
void claim_stop_if_evicted(struct task *task) {
    if (task->claim->may_rerun || !is_evicted(task))
        return;
    task->claim->evicted = true;
    run_cancel(task->claim->run);
}

static void complete_result(struct task *task, json_t *result) {
    const struct claim *claim = task->claim;
    if (value_has_text(result, "status", "cancelled") && (claim->evicted || is_evicted(task))) {
        json_object_del(result, "exit_code");
        json_object_update_new(result, result_failure("interrupted", "SandboxEvicted",
                                                      "the job was stopped because its sandbox is being evicted"));
    }
    json_object_update_new(result, value_pack("{ssss}", "id", task->id, "session_state", claim->session_state));
    json_object_update_new(map_in(result, "ran_on"),
                           value_pack("{sssssO?sssI}", "worker", task->tenant->context->worker_id, "backend",
                                      claim->ref.backend, "image", value_get(claim->options, "image"), "sandbox",
                                      claim->ref.id, "attempt", (json_int_t)claim->attempt));
    json_object_set_new(map_in(result, "metrics"), "queued_ms", json_integer(task->queued_ms));
    if (claim->lost)
        json_object_set(result, "lost", claim->lost);
}

/* A run gives these statuses only if none of the job's code has started. */
static bool says_nothing_ran(const json_t *result) {
    return value_has_text(result, "status", "rejected") || value_has_text(result, "status", "unavailable");
}

static bool needs_checkpoint(struct task *task) {
    const struct claim *claim = task->claim;
    enum op op = task_job(task)->op;
    if (says_nothing_ran(claim->result))
        return false;
    if (op_traits(op)->saves)
        return value_has_text(claim->result, "status", "ok");
    return claim->durable && (!claim->checkpoint || op_traits(op)->changes_state);
}

bool claim_save(struct task *task, json_t *result, transfer_fn *saved) {
    struct claim *claim = task->claim;
    struct checkpoints *checkpoints = task->tenant->context->io.checkpoints;
    assert(!claim->result);
    complete_result(task, result);
    claim->result = json_incref(result);
    if (run_live(claim->run))
        claim->live = stored_text(run_live(claim->run));
    if (!needs_checkpoint(task)) {
        if (claim->checkpoint)
            checkpoint_keep(checkpoints, task->tenant->namespace, claim->checkpoint);
        return true;
    }
    struct transfer_order order = tenant_transfer_order(task->tenant, pool_link(&task->borrower), claim->options);
    order.count = claim->count;
    order.base = claim->checkpoint;
    order.shared = task_job(task)->op == OP_FORK;
    order.snapshot = op_traits(task_job(task)->op)->saves;
    claim->save = checkpoint_save(checkpoints, &order, saved, task);
    return false;
}

static void report_failed_save(struct task *task, const struct error *err) {
    log_warn("checkpoint_failed", "{ssssssss*}", "namespace", task->tenant->namespace, "id", task->id, "error",
             err->message, TRACE_HEADER, task_trace(task));
    task->tenant->counters.failed_checkpoints++;
    scoped_json json_t *failure =
        result_failure(err->kind == ERROR_TRANSIENT ? "unavailable" : "rejected", "CheckpointFailed", err->message);
    if (op_traits(task_job(task)->op)->saves)
        json_object_update(task->claim->result, failure);
    else /* The job's own outcome stands. */
        json_object_set(task->claim->result, "checkpoint_error", json_object_get(failure, "error"));
}

void claim_conclude(struct task *task, const struct transfer_outcome *saved, const struct error *err) {
    struct claim *claim = task->claim;
    const char *checkpoint = saved ? saved->uri : NULL;
    const struct job *job = task_job(task);
    const struct op_traits *op = op_traits(job->op);
    assert(!claim->ending);
    claim->save = NULL;
    if (err)
        report_failed_save(task, err);
    bool uses_id = !says_nothing_ran(claim->result);
    const char *history = op->discards ? "clear" : op->in_history && !task->sessionless ? "add" : NULL;
    claim->ending = value_pack("{sbss*sbss*ss*sO*}", "uses_id", uses_id, "live", claim->live, "unchanged",
                               !uses_id || !op->changes_state, "history", history, "checkpoint", checkpoint, "into",
                               checkpoint ? value_get(job->body, "into") : NULL);
    json_t *changes = value_has_text(claim->result, "status", "ok") ? session_changes_of(job) : NULL;
    if (changes)
        json_object_set_new(claim->ending, "changes", changes);
    if (saved && saved->snapshot)
        json_object_set_new(claim->ending, "snapshot", json_true());
}

void claim_detach(struct task *task) {
    claim_close_run(task);
    pool_disconnect(&task->borrower);
    task->claim->ending = value_pack("{sb}", "detach", true);
}

void claim_finish(struct task *task, script_fn *done) {
    const struct claim *claim = task->claim;
    assert(claim->ending);
    json_t *args = task_script_args(task);
    json_object_update(args, claim->ending);
    json_object_set_new(args, "epoch", json_integer(claim->epoch));
    if (task->concurrent)
        json_object_update_new(args, value_pack("{sssI}", "sandbox", claim->ref.id, "count", (json_int_t)claim->count));
    else
        json_object_set_new(args, "claimant", task_claimant(task));
    struct bytes blobs[] = {{claim->packed.data, claim->packed.len}, {claim->pointer.data, claim->pointer.len}};
    script_call(task->tenant, task->concurrent ? SCRIPT_CONCURRENT : SCRIPT_FINISH, args, blobs,
                (size_t)(claim->packed.len > 0) + (claim->pointer.len > 0), done, task_retain(task));
}

enum task_event claim_read_finish(struct task *task, const struct script_reply *reply) {
    const struct claim *claim = task->claim;
    reaper_carry_out(task->tasks->services.reaper, reply, NULL, NULL);
    if (!script_says(reply, "result")) {
        if (value_get_flag(claim->ending, "detach"))
            ticket_release_slot(task->ticket);
        claim_close(task);
        pool_return(&task->borrower);
        /* A concurrent job may have to wait until the current job's owner has found the sandbox gone too. */
        return task->concurrent && script_says(reply, "lost") ? EVENT_NOT_YET : EVENT_OFFER_AGAIN;
    }
    if (claim->run && !task->concurrent)
        run_acknowledge(claim->run, notes_for_acknowledgement(task));
    task->result = json_incref(claim->result);
    task->repeated = value_get_flag(reply->answer, "repeated");
    return EVENT_FINISHED;
}

static bool may_have_started(const struct task *task) {
    return task->claim->inherited || strcmp(task->sent_to, task->claim->ref.id) == 0;
}

static enum task_event give_up_sandbox(struct task *task, const char *cause, const struct error *why) {
    log_warn("sandbox_lost", "{ssssssssssss*}", "namespace", task->tenant->namespace, "id", task->id, "sandbox",
             task->claim->ref.id, "cause", cause, "error", why->message, TRACE_HEADER, task_trace(task));
    task->tenant->counters.lost++;
    bool unstarted = !may_have_started(task);
    if (unstarted && ++task->failed_sandboxes >= MAX_FAILED_SANDBOXES && !task->refusal)
        task->refusal = result_failure("unavailable", "BackendUnavailable", why->message);
    task->failing_since_ms = 0;
    claim_close_run(task);
    pool_disconnect(&task->borrower);
    task->claim->ending = value_pack("{sssb}", "cause", cause, "unstarted", unstarted);
    return EVENT_GIVEN_UP;
}

enum task_event claim_judge_failed_run(struct task *task, const struct error *why) {
    if (task->concurrent)
        return concurrent_judge_failure(task, why, true);
    return give_up_sandbox(task, why->kind == ERROR_STALE ? "StateMismatch" : "SandboxUnresponsive", why);
}

enum task_event claim_judge_broken_link(struct task *task, const struct error *why) {
    struct claim *claim = task->claim;
    if (task->concurrent)
        return concurrent_judge_failure(task, why, may_have_started(task));
    claim_close_run(task);
    if (sandbox_is_out_of_memory(why) && may_have_started(task))
        return give_up_sandbox(task, "SandboxOutOfMemory", why);
    if (why->kind == ERROR_GONE || why->kind == ERROR_INVALID)
        return give_up_sandbox(task, why->kind == ERROR_GONE ? "SandboxGone" : "SandboxUnresponsive", why);

    /* Nothing is known of the sandbox, so the job is offered again, until that has gone on for too long. */
    bool started = may_have_started(task);
    int64_t limit_ms = task->tenant->context->settings->unreachable_timeout_ms + (started ? task_timeout_ms(task) : 0);
    task->renew_epoch = why->kind == ERROR_STALE;
    task->hinted = false;
    if (task_failing_for_ms(task) < limit_ms)
        return EVENT_DISCONNECTED;
    if (started || claim->checkpoint)
        return give_up_sandbox(task, "SandboxUnreachable", why);
    claim->result = result_failure("unavailable", "SandboxUnreachable", why->message);
    claim->ending = value_pack("{sO}", "refusal", claim->result);
    return EVENT_GIVEN_UP;
}
