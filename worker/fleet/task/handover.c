#include "worker/fleet/task/handover.h"

#include "common/base/clock.h"
#include "worker/fleet/redis/mail.h"
#include "worker/fleet/task/claim.h"
#include "worker/fleet/task/result.h"

#define MAX_UNANSWERED 3
/* After a runner has returned a job this many times, the reader waits for its timer before each new offer. So a job
 * cannot bounce between workers without a pause. */
#define MAX_PROMPT_RETURNS 3
/* A failure count for the retry timer, high enough that the first wait is already the longest. */
#define FIRST_POLL 4

static bool is_runner(const struct task *task, const char *worker) {
    const char *runner = task->handover.runner;
    size_t len = strcspn(worker, "+"); /* A worker keeps its tasks when it takes a new member name. */
    return runner && strlen(runner) == len && strncmp(runner, worker, len) == 0;
}

void handover_send_record(struct task *task, const char *worker, const char *token) {
    struct handover *handover = &task->handover;
    mail_send(task->tenant, worker,
              value_pack("{sssssoss*}", "type", "job", "reader", task->tenant->context->worker_id, "record",
                         record_to_value(task->record), "token", token));
    free(handover->runner);
    handover->runner = memory_copy(worker, strcspn(worker, "+"));
    handover->placed_away = token;
    handover->unanswered = 0;
    handover->heard_at_ms = clock_steady_ms();
    task->retry.failures = FIRST_POLL;
    ticket_set_away(task->ticket, true);
}

static void remind(struct task *task) {
    task->handover.unanswered++;
    mail_send(task->tenant, task->handover.runner,
              value_pack("{sssssssoso*}", "type", "reminder", "reader", task->tenant->context->worker_id, "id",
                         task->id, "place", record_place_to_value(&task->record->place), "replaced",
                         task->record->replaced ? json_true() : NULL));
}

void handover_send(struct task *task, const char *worker) {
    if (is_runner(task, worker) && task->handover.unanswered < MAX_UNANSWERED)
        remind(task);
    else
        handover_send_record(task, worker, NULL);
}

void handover_forget(struct task *task) {
    text_replace(&task->handover.runner, NULL);
    task->handover.placed_away = false;
    ticket_set_away(task->ticket, false);
}

bool handover_remind_placed(struct task *task) {
    const struct handover *handover = &task->handover;
    bool silent = handover->unanswered >= MAX_UNANSWERED &&
                  clock_steady_ms() - handover->heard_at_ms >= task->tenant->context->settings->lease_ms;
    if (!handover->placed_away || silent)
        return false;
    remind(task);
    return true;
}

static bool is_from_runner(const struct task *task, const json_t *message) {
    const char *worker = value_get_text(message, "worker");
    return worker && is_runner(task, worker);
}

enum task_event handover_read_answer(struct task *task, const json_t *message) {
    struct handover *handover = &task->handover;
    if (!is_from_runner(task, message))
        return EVENT_NONE;
    handover->unanswered = 0;
    handover->heard_at_ms = clock_steady_ms();
    if (value_get_flag(message, "held"))
        return EVENT_NONE;
    handover_forget(task);
    return handover->returns++ < MAX_PROMPT_RETURNS ? EVENT_HINT : EVENT_NONE;
}

enum task_event handover_read_wake(struct task *task, const json_t *message) {
    size_t len;
    const char *packed = value_bytes(value_get(message, "result"), &len);
    if (!packed || task->state != TASK_BACKING_OFF || !is_from_runner(task, message) ||
        !value_has_text(message, "id", task->id))
        return EVENT_HINT;
    task->result = codec_decode(ENCODING_MSGPACK, packed, len, &(struct error){0});
    task->repeated = value_get_flag(message, "repeated");
    return task->result ? EVENT_FINISHED : EVENT_HINT;
}

static void set_reader(struct task *task, const char *reader) {
    if (!task->reader)
        task->tasks->handed_bytes += record_cost_bytes(task->record);
    text_replace(&task->reader, reader);
    task->handover.told_reader = false;
}

void handover_accept(struct task *task, const json_t *message) {
    set_reader(task, value_get_text(message, "reader"));
    handover_spend_token(task);
    text_replace(&task->handover.token, value_get_text(message, "token"));
    task->handover.placed_here |= task->handover.token != NULL;
}

static void send_held(const struct tenant *tenant, const char *reader, json_t *place, bool held) {
    mail_send(
        tenant, reader,
        value_pack("{sssssosb}", "type", "held", "worker", tenant->context->worker_id, "place", place, "held", held));
}

void handover_answer(const struct task_services *services, struct task *task, const json_t *message, bool full) {
    const char *reader = value_get_text(message, "reader"), *token = value_get_text(message, "token");
    json_t *place = value_get(value_get(message, "record") ? value_get(message, "record") : message, "place");
    if (token)
        placement_spend_token(services->placement, token);
    if (task) {
        set_reader(task, reader);
        task->record->replaced = value_get_flag(message, "replaced");
    }
    if (place)
        send_held(services->tenant, reader, json_incref(place), task || full);
}

void handover_spend_token(struct task *task) {
    if (task->handover.token)
        placement_spend_token(task->tasks->services.placement, task->handover.token);
    text_replace(&task->handover.token, NULL);
}

void handover_wake_reader(struct task *task) {
    if (!task->reader)
        return;
    const struct claim *claim = task->claim;
    bool has_result = claim && task->result && claim->packed.len && claim->packed.len <= RESULT_INLINE_MAX_BYTES;
    mail_send(task->tenant, task->reader,
              value_pack("{sssosssssbso*}", "type", "wake", "place", record_place_to_value(&task->record->place),
                         "worker", task->tenant->context->worker_id, "id", task->id, "repeated", task->repeated,
                         "result", has_result ? value_binary(claim->packed.data, claim->packed.len) : NULL));
    task->handover.told_reader = true;
}

void handover_tell_acted(const struct task *task) {
    if (task->reader)
        mail_send(task->tenant, task->reader,
                  value_pack("{ssso}", "type", "acted", "place", record_place_to_value(&task->record->place)));
}

void handover_close(struct task *task) {
    if (task->reader && !task->handover.told_reader && !task->tenant->context->stopped)
        send_held(task->tenant, task->reader, record_place_to_value(&task->record->place), false);
    handover_spend_token(task);
    handover_forget(task);
}
