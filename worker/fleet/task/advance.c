#include "worker/fleet/task/advance.h"

#include <assert.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/kafka/replies.h"
#include "worker/fleet/task/claim.h"
#include "worker/fleet/task/handover.h"
#include "worker/fleet/task/offer.h"
#include "worker/fleet/task/publish.h"
#include "worker/fleet/task/result.h"
#include "worker/fleet/task/session_queue.h"
#include "worker/fleet/task/signals.h"

#define MAX_EARLY_OFFERS 256

/* What came with an event. It is lent until advance() returns. */
struct input {
    const struct script_reply *reply;
    const struct error *err;
    json_t *result;
    const struct transfer_outcome *saved;
    const char *worker, *token;
};

static void advance(struct task *task, enum task_event event, struct input input);

/* For a callback that comes straight from the event loop. The pool, the replies and the tick run the scheduler
 * themselves. */
static void advance_and_schedule(struct task *task, enum task_event event, struct input input) {
    struct scheduler *scheduler = task->tasks->services.scheduler;
    advance(task, event, input);
    scheduler_run(scheduler);
}

static void on_offer_answered(struct task *task, enum task_event event, struct input input) {
    struct scheduler *scheduler = task->tasks->services.scheduler;
    if (offer_was_answered(task))
        advance(task, event, input);
    scheduler_run(scheduler);
}

static void on_verdict(void *task, const struct script_reply *reply, const struct error *err) {
    on_offer_answered(task, EVENT_VERDICT, (struct input){.reply = reply, .err = err});
}

static void on_early_verdict(void *task, const struct script_reply *reply, const struct error *err) {
    on_offer_answered(task, EVENT_EARLY_VERDICT, (struct input){.reply = reply, .err = err});
}

static void on_finish_verdict(void *task, const struct script_reply *reply, const struct error *err) {
    if (task_release(task))
        advance_and_schedule(task, EVENT_VERDICT, (struct input){.reply = reply, .err = err});
}

static void on_ran(void *task, json_t *result) {
    advance(task, EVENT_RAN, (struct input){.result = result});
}

static void on_acted(void *task) {
    advance_and_schedule(task, EVENT_ACTED, (struct input){0});
}

static void on_run_failed(void *task, const struct error *err) {
    advance_and_schedule(task, EVENT_RUN_FAILED, (struct input){.err = err});
}

static void on_saved(void *task, const struct transfer_outcome *outcome, const struct error *err) {
    advance(task, EVENT_DONE, (struct input){.saved = outcome, .err = err});
}

static void on_store_done(void *task) {
    advance_and_schedule(task, EVENT_DONE, (struct input){0});
}

static void on_delivered(void *task) {
    ((struct task *)task)->reply = NULL;
    task_advance(task, EVENT_DONE);
}

static void on_timer(void *task) {
    task_advance(task, EVENT_TIMER);
}

static void on_granted(void *task) {
    task_advance(task, EVENT_GRANTED);
}

static void on_placed(void *task, const char *worker, const char *token) {
    advance(task, EVENT_PLACED, (struct input){.worker = worker, .token = token});
}

static void on_still_waiting(void *task, enum wait_status status, const char *limit) {
    task_advance(task, offer_judge_wait(task, status, limit));
}

static void on_turn_over(void *task) {
    task_advance(task, EVENT_PREEMPTED);
}

static void on_sandbox_ready(void *task) {
    task_advance(task, EVENT_SANDBOX_READY);
}

static void on_sandbox_failed(void *task, const struct error *err) {
    advance(task, EVENT_SANDBOX_FAILED, (struct input){.err = err});
}

static void on_restore_failed(void *task, const struct error *err) {
    advance(task, EVENT_RESTORE_FAILED, (struct input){.err = err});
}

static const struct run_hooks run_hooks = {
    .event = signals_send_event, .finished = on_ran, .failed = on_run_failed, .acted = on_acted};
static const struct ticket_hooks ticket_hooks = {on_granted, on_placed, on_still_waiting, on_turn_over};
static const struct borrower_hooks borrower_hooks = {on_sandbox_ready, on_sandbox_failed, on_restore_failed};
static const struct observer_hooks observer_hooks = {on_sandbox_ready, on_sandbox_failed};

void task_connect(struct task *task) {
    const struct task_services *services = &task->tasks->services;
    task->ticket = ticket_open(services->scheduler, task->tenant, task_job(task)->user, &ticket_hooks, task);
    task->borrower = (struct borrower){.pool = services->pool,
                                       .hooks = &borrower_hooks,
                                       .owner = task,
                                       .session = task->session,
                                       .sessionless = task->sessionless};
    task->observer = (struct observer){.hooks = &observer_hooks, .owner = task};
}

static enum task_event await(struct task *task, enum need need) {
    ticket_wait(task->ticket, need);
    if (need != NEED_OFFER)
        task_forget_job(task);
    return EVENT_NONE;
}

static enum task_event await_sandbox(struct task *task) {
    scoped_json json_t *options = NULL;
    struct sandbox_kind kind = pool_kind_of(task->borrower.pool, &task->wanted, &options);
    ticket_wait_for_sandbox(task->ticket, &kind, !task_is_read_here(task));
    task_forget_job(task);
    return EVENT_NONE;
}

static enum task_event offer(struct task *task) {
    task->hinted = false;
    task->has_offered = true;
    offer_send(task, false, on_verdict);
    return EVENT_NONE;
}

/* A session's job probably has a sandbox already, so holding a slot before the first offer saves a second offer. If a
 * slot is about to come free, the task waits for it. */
static enum task_event take_slot_and_offer(struct task *task) {
    const struct scheduler *scheduler = task->tasks->services.scheduler;
    if (!task->queue || task->sessionless || task->concurrent || task->handover.runner)
        return offer(task);
    if (room_free_slots(scheduler_room(scheduler), task->tenant)) {
        ticket_take_slot(task->ticket);
    } else if (!task->has_offered && !task->offer_due_ms && !task->refusal && task_job(task)->op != OP_CLOSE &&
               scheduler_slot_is_near(scheduler, task->tenant)) {
        task->offer_due_ms = clock_steady_ms() + FLEET_TICK_MS;
        return EVENT_WANTS_SLOT;
    }
    return offer(task);
}

static enum task_event retry(struct task *task) {
    retry_later(task->tenant->context->retries, &task->retry, on_timer, task);
    return EVENT_NONE;
}

/* The job that blocks this task may be deferred in another partition, behind records that were answered before a
 * rebalance. Offering those records early removes them from the session's queue, which makes room for that job. */
static void offer_other_partitions(struct task *task) {
    struct task *other;
    for (int i = 0; task->blocked && i < MAX_EARLY_OFFERS && (other = session_queue_next_unasked(task)); i++)
        task_advance(other, EVENT_HINT);
    task->blocked = false;
}

static enum task_event back_off(struct task *task) {
    offer_other_partitions(task);
    retry(task);
    if (!task->claim) {
        ticket_release_slot(task->ticket);
        task_forget_job(task);
        if (!task_is_wanted(task))
            return EVENT_END;
    }
    return task->hinted ? EVENT_HINT : EVENT_NONE;
}

/* The result is safe in Redis. The record's reader publishes it, but in a drain there may be no reader for long. */
static enum task_event deliver(struct task *task) {
    if (!task->result) { /* The result is in the store, which does not answer. */
        task->hinted = false;
        return EVENT_NOT_YET;
    }
    handover_wake_reader(task);
    return task_is_read_here(task) || (task->tenant->context->draining && !task->reader) ? EVENT_REPLY : EVENT_END;
}

static void let_next_start(struct task *task) {
    struct task *next = session_queue_leave(task);
    if (next)
        task_advance(next, EVENT_TURN);
}

/* Releases the task's claim, sandbox and slot, and lets its session's next job go ahead. */
static void make_way(struct task *task) {
    claim_release(task);
    handover_forget(task);
    ticket_retry_permits(task->ticket);
    let_next_start(task);
}

static enum task_event end(struct task *task) {
    backlog_abandon(task->entry);
    task->entry = NULL;
    reply_abandon(task->reply);
    task->reply = NULL;
    result_cancel(task);
    handover_close(task);
    make_way(task);
    ticket_close(task->ticket);
    task->ticket = NULL;
    return EVENT_NONE;
}

/* Returns the event that follows at once, or EVENT_NONE if the task must wait for a callback. */
static enum task_event perform(struct task *task, enum task_action action, const struct input *input) {
    switch (action) {
    case DO_NOTHING:
        return EVENT_NONE;
    case DO_AWAIT_OFFER:
        return await(task, NEED_OFFER);
    case DO_TAKE_SLOT_AND_OFFER:
        return take_slot_and_offer(task);
    case DO_OFFER:
        return offer(task);
    case DO_OFFER_EARLY:
        offer_send(task, true, on_early_verdict);
        task_forget_job(task);
        return EVENT_NONE;
    case DO_READ_VERDICT:
        return offer_read_verdict(task, input->reply, input->err);
    case DO_READ_EARLY_VERDICT:
        return offer_read_early_verdict(task, input->reply);
    case DO_WAKE_FIRST_IN_SESSION:
        task_forget_job(task);
        task_advance(session_queue_first(task), EVENT_TURN);
        return EVENT_NONE;
    case DO_BACK_OFF:
        return back_off(task);
    case DO_AWAIT_PERMIT:
        return await(task, offer_wanted_permit(input->reply));
    case DO_AWAIT_SANDBOX:
        return await_sandbox(task);
    case DO_PLACE:
        handover_send_record(task, input->worker, input->token);
        return back_off(task);
    case DO_AWAIT_SLOT:
        return await(task, NEED_SLOT);
    case DO_AWAIT_EXCLUSIVE:
        return await(task, NEED_EXCLUSIVE);
    case DO_PROVISION:
        if (pool_provide(&task->borrower, &task->wanted))
            return EVENT_SANDBOX_READY;
        return value_get_flag(task_job(task)->body, "stream") ? retry(task) : EVENT_NONE;
    case DO_TELL_OF_PULL:
        signals_tell_of_pull(task);
        return retry(task);
    case DO_JUDGE_FAILED_SANDBOX:
        return offer_judge_failed_sandbox(task, input->err);
    case DO_JUDGE_FAILED_RESTORE:
        return offer_judge_failed_restore(task, input->err);
    case DO_OPEN_CLAIM:
        handover_forget(task);
        claim_open(task, input->reply);
        return result_load_history(task, input->reply, on_store_done) ? EVENT_DONE : EVENT_NONE;
    case DO_LINK:
        return claim_link(task) ? EVENT_SANDBOX_READY : EVENT_NONE;
    case DO_RUN:
        claim_run(task, &run_hooks);
        return task->hinted ? EVENT_HINT : EVENT_NONE;
    case DO_POLL_SIGNALS:
        signals_poll(task);
        return EVENT_NONE;
    case DO_LET_NEXT_START:
        if (task->concurrent && task->state != TASK_QUEUED) {
            task->failing_since_ms = 0; /* The guest has answered, and a long wait may outlast several links. */
            handover_tell_acted(task);
            let_next_start(task);
        }
        return EVENT_NONE;
    case DO_JUDGE_BROKEN_LINK:
        return claim_judge_broken_link(task, input->err);
    case DO_JUDGE_FAILED_RUN:
        return claim_judge_failed_run(task, input->err);
    case DO_DETACH:
        claim_detach(task);
        claim_finish(task, on_finish_verdict);
        return EVENT_NONE;
    case DO_CLOSE_RUN:
        claim_close_run(task);
        return EVENT_NONE;
    case DO_SAVE:
        return claim_save(task, input->result, on_saved) ? EVENT_DONE : EVENT_NONE;
    case DO_STORE:
        claim_conclude(task, input->saved, input->err);
        return result_store(task, on_store_done) ? EVENT_DONE : EVENT_NONE;
    case DO_FINISH:
        claim_finish(task, on_finish_verdict);
        return EVENT_NONE;
    case DO_READ_FINISH: /* After an error the call may yet arrive, so nothing else can be tried. */
        return input->err || script_says(input->reply, "later") ? retry(task) : claim_read_finish(task, input->reply);
    case DO_TAKE_RESULT:
        claim_release(task);
        return result_take(task, input->reply, on_store_done) ? EVENT_DONE : EVENT_NONE;
    case DO_DELIVER:
        return deliver(task);
    case DO_REPLY:
        publish_result(task, on_delivered);
        make_way(task);
        task_forget_job(task);
        return EVENT_NONE;
    case DO_SEND_DEAD_LETTER:
        publish_dead_letter(task, on_delivered);
        return EVENT_NONE;
    case DO_REMEMBER_HINT:
        task->hinted = true;
        return EVENT_NONE;
    case DO_END_ANSWERED:
        backlog_answered(task->entry, &task->record->place);
        task->entry = NULL;
        return end(task);
    case DO_END:
        return end(task);
    }
    abort();
}

/* Leaving a state ends whatever timer or place in line the task had in it. */
static void change_state(struct task *task, enum task_state state) {
    retry_cancel(task->tenant->context->retries, &task->retry);
    ticket_stop_waiting(task->ticket);
    if (task->state == TASK_RUNNING)
        DL_DELETE2(task->tasks->running, task, running_prev, running_next);
    task->state = state;
    if (state == TASK_RUNNING)
        DL_APPEND2(task->tasks->running, task, running_prev, running_next);
}

static void check_claim(const struct task *task) {
    bool needs_claim = task->state >= TASK_LOADING_HISTORY && task->state <= TASK_FINISHING;
    assert(task->state == TASK_OFFERING || task->state == TASK_CONCLUDING || needs_claim == (task->claim != NULL));
}

static void advance(struct task *task, enum task_event event, struct input input) {
    assert(!task->advancing); /* An action may advance another task, but never its own. */
    task->advancing = true;
    while (event) {
        const struct task_move *move = task_move_find(task->state, event);
        if (!move) {
            log_error("illegal_move", "{ss?sisi}", "id", task->id, "state", task->state, "task_event", event);
            abort();
        }
        if (move->to != TASK_SAME)
            change_state(task, move->to);
        event = perform(task, move->action, &input);
    }
    task->advancing = false;
    check_claim(task);
    if (task->state == TASK_ENDED)
        task_close(task);
}

void task_advance(struct task *task, enum task_event event) {
    advance(task, event, (struct input){0});
}
