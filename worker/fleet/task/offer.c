#include "worker/fleet/task/offer.h"

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/job/paths.h"
#include "common/wire/policy.h"
#include "common/wire/reply.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/task/claim.h"
#include "worker/fleet/task/concurrent.h"
#include "worker/fleet/task/handover.h"
#include "worker/fleet/task/session_changes.h"
#include "worker/fleet/task/session_queue.h"
#include "worker/fleet/upkeep/lease.h"

#define HISTORY_LENGTH 50

static void set_flag(json_t *args, const char *name, bool flag) {
    if (flag)
        json_object_set_new(args, name, json_true());
}

static void add_options(json_t *args, struct task *task) {
    const struct context *context = task->tenant->context;
    json_t *stated = task_job(task)->sandbox, *value;
    bool has_deadline = json_number_value(value_get(task_job(task)->body, "deadline_s")) > 0;
    if (!json_object_size(stated) && !has_deadline) /* script_call() gives the default ones. */
        return;
    scoped_json json_t *options = policy_options(context->settings, stated);
    if (has_deadline && !value_get(stated, "idle_timeout_s")) /* So that idleness does not end it sooner. */
        json_object_set_new(options, "idle_timeout_s",
                            json_real((double)context->settings->caps.idle_timeout_ms / 1000));
    scoped_text char *text = stored_text(options);
    json_t *names = must(json_array());
    const char *name;
    json_object_foreach (stated, name, value)
        json_array_append_new(names, json_string(name));
    json_object_update_new(args, value_pack("{ssso}", "options", text, "stated", names));
}

/* For admission.lua. */
static void add_level(json_t *args, const struct job *job) {
    struct error outside;
    if (job_level(job) == 1)
        return;
    json_object_set_new(args, "level", json_integer(job_level(job)));
    if (value_get(job->body, "run_as") || value_get(job->body, "owner"))
        json_object_set_new(args, "needs_writable", json_string(value_get(job->body, "run_as") ? "run_as" : "owner"));
    json_t *changes = session_changes_of(job);
    if (changes)
        json_object_set_new(args, "changes", changes);
    set_flag(args, "outlasts_job", changes || job->op == OP_SUSPEND || job->op == OP_START_INTERPRETER);
    set_flag(args, "fails_if_suspended", value_has_text(job->body, "if_suspended", "fail"));
    if (job_paths_check_default_roots(job->body, &outside) < 0)
        json_object_set_new(args, "outside_default_roots", value_text(outside.message, strlen(outside.message)));
}

static void add_job(json_t *args, struct task *task) {
    const struct context *context = task->tenant->context;
    const struct job *job = task_job(task);
    bool has_slot = ticket_has_slot(task->ticket);
    json_object_set_new(args, "claimant", task_claimant(task));
    json_object_set_new(args, "patience_ms", json_integer(task_patience_ms(task)));
    set_flag(args, "continues", job->continues);
    set_flag(args, "restart", job->restart_if_lost || op_traits(job->op)->discards);
    set_flag(args, "empties", job->op == OP_RESET && !value_get_flag(job->body, "keep_files"));
    set_flag(args, "tools", json_array_size(value_get(job->body, "tools")));
    set_flag(args, "slot", has_slot);
    set_flag(args, "exclusive", ticket_is_exclusive(task->ticket));
    set_flag(args, "may_adopt", !context->draining);
    set_flag(args, "may_move", has_slot && placement_may_adopt(task->tasks->services.placement));
    set_flag(args, "unhealthy", !context_site(context).healthy);
    set_flag(args, "renew_epoch", task->renew_epoch);
    if (task->unusable)
        json_object_set_new(args, "unusable", json_string(task->unusable));
    if (job->op == OP_HISTORY) {
        int64_t limit = value_get_int(job->body, "limit", HISTORY_LENGTH);
        json_object_set_new(args, "history_limit", json_integer(limit < HISTORY_LENGTH ? limit : HISTORY_LENGTH));
    }
    json_t *spare = has_slot ? pool_describe_spare(&task->borrower) : NULL;
    if (spare)
        json_object_set_new(args, "spare", spare);
    add_options(args, task);
    add_level(args, job);
    task_add_caps(task, args);
}

void offer_send(struct task *task, bool early, script_fn *done) {
    const struct job *job = task_job(task);
    json_t *args = task_script_args(task);
    bool is_signal = op_traits(job->op)->signal && !task->refusal;
    scoped_buffer struct buffer answer = {0};
    set_flag(args, "invalid", task->invalid);
    set_flag(args, "early", early);
    if (task->refusal)
        json_object_set(args, "refusal", task->refusal);
    if (!task->invalid && job->expires_at_ms != INT64_MAX)
        json_object_set_new(args, "expires_at_ms", json_integer(job->expires_at_ms));
    if (is_signal) {
        json_object_update_new(args, value_pack("{sOsO*}", "target", value_get(job->body, "target"), "call",
                                                value_get(job->body, "call")));
        if (job->op == OP_TOOL_RESULT)
            codec_encode(ENCODING_MSGPACK, job->body, &answer);
    } else if (!task->invalid) {
        add_job(args, task);
    }
    if (task->concurrent)
        concurrent_add_args(task, args);
    scheduler_count(task->tasks->services.scheduler, task->tenant, USAGE_OFFERS, 1);
    script_call(task->tenant,
                is_signal          ? SCRIPT_CONTROL
                : task->concurrent ? SCRIPT_CONCURRENT
                                   : SCRIPT_OFFER,
                args, &(struct bytes){answer.data, answer.len}, answer.len ? 1 : 0, done, task_retain(task));
}

bool offer_was_answered(struct task *task) {
    scheduler_count(task->tasks->services.scheduler, task->tenant, USAGE_OFFERS, -1);
    return task_release(task);
}

/* After a failure the task waits out its backoff and ignores earlier hints, unless it now has a refusal to record. */
static enum task_event try_again(struct task *task, json_t *refusal) {
    task->hinted = refusal;
    if (refusal) {
        json_decref(task->refusal);
        task->refusal = refusal;
        task->concurrent &= task->claim != NULL; /* offer.lua records refusals. */
    }
    return task->claim ? EVENT_DISCONNECTED : EVENT_NOT_YET;
}

/* `name` is the error that the caller gets if the failures go on for too long. */
static enum task_event judge_failure(struct task *task, const char *name, const struct error *err) {
    const struct settings *settings = task->tenant->context->settings;
    json_t *refusal = NULL;
    if (err->kind == ERROR_INVALID)
        refusal = result_failure("rejected", "OptionUnenforceable", err->message);
    else if (err->kind == ERROR_EXHAUSTED)
        refusal = result_failure("unavailable", "NoSandboxSlot", err->message);
    else if (err->kind == ERROR_FULL && task_failing_for_ms(task) >= settings->slot_timeout_ms)
        refusal = result_failure("unavailable", "RedisFull", "Redis has reached its maxmemory");
    else if (err->kind != ERROR_FULL && err->kind != ERROR_STALE &&
             (task_failing_for_ms(task) >= settings->unreachable_timeout_ms ||
              (err->kind == ERROR_SYSTEM && ++task->failed_sandboxes >= MAX_FAILED_SANDBOXES)))
        refusal = result_failure("unavailable", name, err->message);
    return try_again(task, refusal);
}

enum task_event offer_judge_failed_sandbox(struct task *task, const struct error *err) {
    return judge_failure(task, "BackendUnavailable", err);
}

enum task_event offer_judge_failed_restore(struct task *task, const struct error *err) {
    log_warn("restore_failed", "{ssss?ssss*}", "namespace", task->tenant->namespace, "session", task_job(task)->session,
             "error", err->message, TRACE_HEADER, task_trace(task));
    if (err->kind == ERROR_GONE) {
        text_replace(&task->unusable, task->wanted.checkpoint);
        return EVENT_OFFER_AGAIN;
    }
    struct error why = *err;
    why.kind = ERROR_TRANSIENT;
    return judge_failure(task, "StoreUnavailable", &why);
}

enum task_event offer_judge_wait(struct task *task, enum wait_status status, const char *limit) {
    if (status == WAIT_RETURN_JOB)
        return task_is_read_here(task) ? EVENT_OVERDUE : EVENT_END;
    if (status == WAIT_TIMED_OUT && !task->refusal) {
        scoped_text char *message =
            text_format("no worker has room for the sandbox; the one that read the job has reached its %s", limit);
        task->refusal = result_failure("unavailable", "NoSandboxSlot", message);
    }
    bool owes_offer = !task->has_offered && task->offer_due_ms <= clock_steady_ms();
    return owes_offer || task->refusal || task->expires_at_ms <= clock_wall_ms() ? EVENT_OVERDUE : EVENT_NONE;
}

/* EVENT_NONE unless the record has its result or its reply already. */
static enum task_event read_outcome(struct task *task, const struct script_reply *reply) {
    if (script_says(reply, "result"))
        return EVENT_RESULT;
    reaper_carry_out(task->tasks->services.reaper, reply, NULL, NULL);
    if (!script_says(reply, "answered"))
        return EVENT_NONE;
    handover_wake_reader(task);
    return EVENT_ANSWERED;
}

static enum task_event wait_for_others(struct task *task, const json_t *answer) {
    const char *blocker = value_get_text(answer, "blocker"), *worker = value_get_text(answer, "worker");
    const char *ref = value_get_text(answer, "ref");
    if (blocker && session_queue_promote(task, blocker))
        return EVENT_YIELDED;
    task->blocked = blocker;
    if (ref) {
        struct sandbox_ref unreached = stored_ref(ref);
        sandboxes_discover(task->tenant->context->io.sandboxes, &unreached);
    }
    if (worker)
        handover_send(task, worker);
    return EVENT_NOT_YET;
}

static enum task_event want_sandbox(struct task *task, const json_t *answer) {
    text_replace(&task->wanted.options, value_get_text(answer, "options"));
    text_replace(&task->wanted.checkpoint, value_get_text(answer, "checkpoint"));
    task->wanted.snapshot = task->wanted.checkpoint && value_get_flag(answer, "snapshot");
    if (!task->wanted.stated)
        task->wanted.stated = json_incref(task_job(task)->sandbox);
    return EVENT_WANTS_SANDBOX;
}

static enum task_event want_exclusive(struct task *task) {
    log_warn("last_attempt", "{ssssss*}", "namespace", task->tenant->namespace, "id", task->id, TRACE_HEADER,
             task_trace(task));
    return EVENT_WANTS_EXCLUSIVE;
}

/* If sessions hold all of a user's sandbox permits, none may ever come free. So that wait ends at --slot-timeout. */
static enum task_event want_permit(struct task *task, const json_t *answer) {
    if (value_get_flag(answer, "passing"))
        task->failing_since_ms = 0;
    else if (task_failing_for_ms(task) >= task->tenant->context->settings->slot_timeout_ms)
        return try_again(task,
                         result_failure("unavailable", "UserSandboxLimit",
                                        "the user has as many sessions with a sandbox as --user-sandboxes allows"));
    return EVENT_WANTS_PERMIT;
}

enum need offer_wanted_permit(const struct script_reply *verdict) {
    return value_has_text(verdict->answer, "cap", "jobs") ? NEED_JOB_PERMIT : NEED_SANDBOX_PERMIT;
}

/* The job is not this worker's to run yet, and perhaps no longer. */
static enum task_event read_postponement(struct task *task, const struct script_reply *reply) {
    claim_release(task);
    if (task_job(task)->concurrent && !task->refusal && task_is_wanted(task) &&
        (task->concurrent ? script_says(reply, "ordinary") : value_get(reply->answer, "blocker") != NULL)) {
        task->concurrent = !task->concurrent;
        return EVENT_OFFER_AGAIN;
    }
    bool provision = script_says(reply, "provision") && value_get_text(reply->answer, "options");
    bool runs_here =
        script_says(reply, "slot") || script_says(reply, "exclusive") || (provision && task->handover.placed_here);
    /* A handed-over job is kept only while it is to run on this worker. All else is for its reader. */
    if (!task_is_wanted(task) || (!task_is_read_here(task) && !runs_here)) {
        if (provision && !task->handover.placed_here)
            handover_wake_reader(task);
        return EVENT_END;
    }
    if (script_says(reply, "wait"))
        return wait_for_others(task, reply->answer);
    if (provision && handover_remind_placed(task))
        return EVENT_NOT_YET;
    handover_forget(task);
    if (provision)
        return want_sandbox(task, reply->answer);
    if (script_says(reply, "slot"))
        return EVENT_WANTS_SLOT;
    if (script_says(reply, "exclusive"))
        return want_exclusive(task);
    return script_says(reply, "capped") ? want_permit(task, reply->answer) : EVENT_NOT_YET;
}

enum task_event offer_read_verdict(struct task *task, const struct script_reply *reply, const struct error *err) {
    if (err)
        return err->kind == ERROR_FULL ? judge_failure(task, "RedisFull", err) : try_again(task, NULL);
    if (script_says(reply, "fenced")) {
        lease_renew_now(task->tasks->services.lease);
        return try_again(task, NULL);
    }
    handover_spend_token(task);
    if (!script_says(reply, "capped"))
        ticket_retry_permits(task->ticket);
    enum task_event outcome = read_outcome(task, reply);
    if (outcome)
        return outcome;
    if (task->concurrent && task->tenant->context->draining)
        return EVENT_END;
    return script_says(reply, "run") ? EVENT_CLAIMED : read_postponement(task, reply);
}

enum task_event offer_read_early_verdict(struct task *task, const struct script_reply *reply) {
    return reply ? read_outcome(task, reply) : EVENT_NONE;
}
