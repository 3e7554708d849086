#include "worker/fleet/task/task.h"

#include <assert.h>

#include "common/base/clock.h"
#include "common/wire/job/paths.h"
#include "common/wire/policy.h"
#include "common/wire/reply.h"

#define ENVELOPE_MAX_BYTES (64 * KIB) /* The reply repeats it, and must fit the broker's 1 MB. */

static enum job_reading read_job(struct task *task, struct error *err) {
    const struct message *message = &task->record->message;
    struct job_source source = {.namespace = task->tenant->namespace,
                                .control = task->record->place.control,
                                .key = message->key,
                                .key_len = message->key_len,
                                .value = message->value,
                                .value_len = message->value_len};
    task->job = memory_zeroed(sizeof *task->job);
    return job_read(task->job, &source, err);
}

const struct job *task_job(struct task *task) {
    if (!task->job)
        read_job(task, &(struct error){0});
    return task->job;
}

void task_forget_job(struct task *task) {
    if (!task->job || task->claim)
        return;
    job_clear(task->job);
    free(task->job);
    task->job = NULL;
}

void task_make_paths_relative(struct task *task) {
    scoped_json json_t *body = task_job(task)->body; /* The copy shares all the text that the job points to. */
    task->job->body = job_paths_made_relative(body);
}

int64_t task_timeout_ms(struct task *task) {
    int64_t stated = task_job(task)->timeout_ms;
    return stated ? stated : task->tenant->context->settings->defaults.timeout_ms;
}

int64_t task_patience_ms(struct task *task) {
    return task_timeout_ms(task) + task->tenant->context->settings->guest_grace_ms;
}

const char *task_trace(const struct task *task) {
    return *task->trace ? task->trace : NULL;
}

static void read_trace(struct task *task) {
    const struct message *message = &task->record->message;
    for (size_t i = 0; i < message->header_count; i++)
        if (strcasecmp(message->headers[i].name, TRACE_HEADER) == 0)
            trace_read(task->trace, message->headers[i].value, message->headers[i].len);
}

static void validate(struct task *task) {
    struct error err;
    enum job_reading reading = read_job(task, &err);
    const struct job *job = task->job;
    if (reading == JOB_VALID && record_envelope_bytes(task->record) > ENVELOPE_MAX_BYTES) {
        error_set(&err, ERROR_INVALID, "the record's key and headers are over the limit of 64 KiB");
        reading = JOB_REJECTED;
    }
    task->invalid = reading != JOB_VALID;
    if (task->invalid || policy_check(task->tenant->context->settings, job, &err) < 0)
        task->refusal = result_failure("rejected", "InvalidJob", err.message);
    if (reading == JOB_UNREADABLE)
        return;
    task->id = text_copy(job->id);
    task->sessionless = !job->session;
    task->session = task->sessionless ? text_format("solo:%s", job->id) : text_format("session:%s", job->session);
    task->expires_at_ms = job->expires_at_ms;
    task->concurrent = job->concurrent && !task->refusal;
}

struct task *task_open(struct tasks *tasks, struct record *record) {
    struct task *task = memory_zeroed(sizeof *task);
    *task = (struct task){.tasks = tasks,
                          .tenant = tasks->services.tenant,
                          .references = 1,
                          .serial = ++tasks->serials,
                          .record = record,
                          .received_at_ms = clock_wall_ms()};
    read_trace(task);
    validate(task);
    HASH_ADD_KEYPTR(by_place, tasks->by_place, &record->place, sizeof record->place, task);
    if (task->id)
        HASH_ADD_KEYPTR(by_id, tasks->by_id, task->id, strlen(task->id), task);
    return task;
}

void task_close(struct task *task) {
    struct tasks *tasks = task->tasks;
    assert(task->state == TASK_ENDED);
    assert(!task->entry && !task->queue && !task->ticket && !task->borrower.sandbox && !task->observer.shared &&
           !task->claim && !task->result_call && !task->reply && !task->retry.due);
    HASH_DELETE(by_place, tasks->by_place, task);
    if (task->id)
        HASH_DELETE(by_id, tasks->by_id, task);
    if (task->reader)
        tasks->handed_bytes -= record_cost_bytes(task->record);
    task_release(task);
}

struct task *task_retain(struct task *task) {
    task->references++;
    return task;
}

bool task_release(struct task *task) {
    assert(task->references > 0);
    if (--task->references)
        return task->state != TASK_ENDED;
    task_forget_job(task);
    json_decref(task->refusal);
    json_decref(task->result);
    json_decref(task->wanted.stated);
    free(task->wanted.options);
    free(task->wanted.checkpoint);
    free(task->unusable);
    free(task->reader);
    free(task->session);
    free(task->id);
    free(task->record);
    free(task);
    return false;
}

struct task *task_at(const struct tasks *tasks, const struct record_place *place) {
    struct task *task;
    HASH_FIND(by_place, tasks->by_place, place, sizeof *place, task);
    return task;
}

struct task *task_of(const struct tasks *tasks, const struct record *record) {
    struct task *task = task_at(tasks, &record->place);
    if (!task)
        return NULL;
    char held[FINGERPRINT_SIZE], given[FINGERPRINT_SIZE];
    record_fingerprint(held, task->record);
    record_fingerprint(given, record);
    return strcmp(held, given) == 0 ? task : NULL;
}

struct task *task_with_id(const struct tasks *tasks, const char *id) {
    struct task *task;
    HASH_FIND(by_id, tasks->by_id, id, strlen(id), task);
    return task;
}

json_t *task_caption(struct task *task) {
    const struct job *job = task_job(task);
    scoped_json json_t *fields =
        value_pack("{ssss*sO*}", "op", op_name(job->op), "session", job->session, "meta", job->meta);
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, fields, &text);
    return value_text(text.data, text.len);
}

json_t *task_claimant(const struct task *task) {
    return json_sprintf("%s/%llu", task->tenant->context->worker_id, (unsigned long long)task->serial);
}

json_t *task_script_args(struct task *task) {
    const struct job *job = task_job(task);
    const struct record_place *place = &task->record->place;
    return value_pack("{ssssssssss*sos{sosIsIsIso*}}", "id", task->id, "session", task->session, "hash", job->hash,
                      "op", op_name(job->op), "user", job->user, "caption", task_caption(task), "record", "log",
                      record_log_name(place->control, place->partition), "offset", (json_int_t)place->offset, "time",
                      (json_int_t)place->time_ms, "floor", (json_int_t)backlog_floor(task->entry), "replaced",
                      task->record->replaced ? json_true() : NULL);
}

void task_add_caps(const struct task *task, json_t *args) {
    const struct settings *settings = task->tenant->context->settings;
    int64_t jobs = settings->user_concurrency, sandboxes = settings->user_sandboxes;
    if (jobs || sandboxes)
        json_object_set_new(args, "caps",
                            value_pack("{so*so*}", "jobs", jobs ? json_integer(jobs) : NULL, "sandboxes",
                                       sandboxes ? json_integer(sandboxes) : NULL));
}

bool task_is_read_here(const struct task *task) {
    return backlog_is_reader(task->entry) || task->orphaned;
}

bool task_is_wanted(const struct task *task) {
    return !task->tenant->context->draining && (task_is_read_here(task) || task->reader);
}

int64_t task_failing_for_ms(struct task *task) {
    if (!task->failing_since_ms)
        task->failing_since_ms = clock_steady_ms();
    return clock_steady_ms() - task->failing_since_ms;
}
