#include "worker/fleet/task/tasks.h"

#include <assert.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/task/advance.h"
#include "worker/fleet/task/handover.h"
#include "worker/fleet/task/session_queue.h"
#include "worker/fleet/task/signals.h"

#define HANDED_MAX_MB 16 /* The limit on handed-over records is this plus 1 MiB for each slot. */

static struct task *open_connected(struct tasks *tasks, struct record *record) {
    struct task *task = task_open(tasks, record);
    task_connect(task);
    return task;
}

static void begin(struct task *task) {
    if (!task->id)
        task_advance(task, EVENT_UNREADABLE);
    else if (session_queue_join(task))
        task_advance(task, EVENT_TURN);
}

static void *on_received(void *arg, struct backlog_entry *entry, const struct record *record) {
    struct tasks *tasks = arg;
    struct task *known = task_of(tasks, record); /* Still running from before a rebalance, or handed over. */
    struct task *task = known ? known : open_connected(tasks, record_copy(record));
    assert(!task->entry);
    task->entry = entry;
    task->orphaned = task->record->replaced = false;
    if (known)
        return task;
    begin(task);
    scheduler_run(tasks->services.scheduler);
    if (task->state != TASK_OFFERING)
        task_forget_job(task);
    return task;
}

static void on_revoked(void *task) {
    task_advance(task, EVENT_DROP);
}

/* A job that was read before its partition was replaced still runs, and gets its reply. */
static void on_forgotten(void *owner, bool replaced) {
    struct task *task = owner;
    task->entry = NULL;
    task->orphaned = task->record->replaced = replaced;
}

const struct backlog_hooks tasks_backlog_hooks = {on_received, on_revoked, on_forgotten};

static bool is_full(const struct tasks *tasks) {
    const struct context *context = tasks->services.tenant->context;
    return !context->draining && tasks->handed_bytes > (size_t)(HANDED_MAX_MB + context->settings->concurrency) * MIB;
}

static void take_handed_job(struct tasks *tasks, const json_t *message) {
    struct record *record = record_from_value(value_get(message, "record"));
    if (!record)
        return;
    struct task *task = task_of(tasks, record);
    if (task || tasks->services.tenant->context->draining || is_full(tasks)) {
        if (task) {
            handover_accept(task, message);
            handover_spend_token(task);
            task->record->replaced = record->replaced;
        } else {
            handover_answer(&tasks->services, NULL, message, is_full(tasks));
        }
        free(record);
        return;
    }
    task = open_connected(tasks, record);
    if (task->invalid) { /* A reader of a later release accepted the job, so this worker must not reject it. */
        task_advance(task, EVENT_END);
        return;
    }
    log_debug("handed_over", "{ssssss}", "namespace", tasks->services.tenant->namespace, "id", task->id, "reader",
              value_get_text(message, "reader"));
    handover_accept(task, message);
    begin(task);
}

void tasks_read_mail(struct tasks *tasks, const json_t *message) {
    struct record_place place = record_place_from_value(value_get(message, "place"));
    struct task *task = task_at(tasks, &place);
    bool from_reader = value_get_text(message, "reader");
    if (value_has_text(message, "type", "job") && from_reader)
        take_handed_job(tasks, message);
    else if (value_has_text(message, "type", "reminder") && from_reader)
        handover_answer(&tasks->services, task && task->id && value_has_text(message, "id", task->id) ? task : NULL,
                        message, is_full(tasks));
    else if (value_has_text(message, "type", "held") && task)
        task_advance(task, handover_read_answer(task, message));
    else if (value_has_text(message, "type", "wake") && task)
        task_advance(task, handover_read_wake(task, message));
    else if (value_has_text(message, "type", "acted") && task)
        task_advance(task, EVENT_ACTED);
    else if (value_has_text(message, "type", "signal") && value_get_text(message, "id") &&
             (task = session_queue_find(tasks, value_get_text(message, "id"))))
        task_advance(task, EVENT_HINT);
}

void tasks_tick(struct tasks *tasks) {
    signals_tick(tasks);
}

/* Newest first, so that no job gets its turn because the one before it was ended. */
static void advance_all(struct tasks *tasks, enum task_event (*event_for)(const struct task *task)) {
    struct task *task = tasks->by_place;
    while (task && task->by_place.next)
        task = task->by_place.next;
    while (task) {
        struct task *before = task->by_place.prev;
        task_advance(task, event_for(task));
        task = before;
    }
}

/* A concurrent job may wait for minutes, and loses nothing by being left to the next reader. Signals are still served.
 */
static enum task_event event_in_drain(const struct task *task) {
    if (task->concurrent && task->state <= TASK_RUNNING)
        return EVENT_END;
    return task->record->place.control && !task->queue ? EVENT_NONE : EVENT_DROP;
}

void tasks_drop_unstarted(struct tasks *tasks) {
    advance_all(tasks, event_in_drain);
}

static enum task_event event_at_stop(const struct task *task) {
    return EVENT_END;
}

void tasks_end_all(struct tasks *tasks) {
    advance_all(tasks, event_at_stop);
}

size_t tasks_count(const struct tasks *tasks) {
    return HASH_CNT(by_place, tasks->by_place);
}

static bool is_waiting(const struct task *task) {
    return !task->claim && !ticket_has_slot(task->ticket) && !task->handover.runner && task->state < TASK_CONCLUDING;
}

size_t tasks_count_waiting(const struct tasks *tasks) {
    size_t count = 0;
    for (const struct task *task = tasks->by_place; task; task = task->by_place.next)
        count += is_waiting(task);
    return count;
}

/* Ignores jobs that wait behind another job of their session, since that wait says nothing about the fleet's
 * capacity. */
int64_t tasks_longest_wait_ms(const struct tasks *tasks) {
    for (const struct task *task = tasks->by_place; task; task = task->by_place.next) {
        int64_t waited_ms = clock_wall_ms() - task->received_at_ms;
        if (is_waiting(task) && task->state != TASK_QUEUED)
            return waited_ms > 0 ? waited_ms : 0;
    }
    return 0;
}

json_t *tasks_claimed_sessions(const struct tasks *tasks) {
    json_t *sessions = must(json_array());
    for (const struct task *task = tasks->by_place; task; task = task->by_place.next)
        if (!task->concurrent && (task->claim || task->state == TASK_OFFERING))
            json_array_append_new(sessions, json_string(task->session));
    return sessions;
}
