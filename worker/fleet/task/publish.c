#include "worker/fleet/task/publish.h"

#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/digest.h"
#include "common/wire/reply.h"
#include "worker/fleet/kafka/replies.h"

static struct buffer encode_audit(struct task *task, const json_t *result) {
    const struct job *job = task_job(task);
    const json_t *ran_on = value_get(result, "ran_on"), *code = value_get(job->body, "code");
    const char *worker = value_get_text(ran_on, "worker");
    char digest[65], received[CLOCK_TEXT_SIZE], finished[CLOCK_TEXT_SIZE];
    if (value_is_text(code))
        digest_sha256_hex(digest, json_string_value(code), json_string_length(code));
    clock_format(received, task->received_at_ms);
    clock_format(finished, clock_wall_ms());
    scoped_text char *origin = text_format("%s.%s", task->tenant->namespace, record_topic_suffix(&task->record->place));
    scoped_json json_t *audit = value_pack(
        "{si ss ss ss? ss? ss? ss? ss? sO? sO? sO? sO? ss ss ss si sI ss sO? sO? sO?}", "v", 1, "id", task->id,
        "namespace", task->tenant->namespace, "session", job->session, "user", job->user, "op",
        task->invalid ? NULL : op_name(job->op), "language",
        task->invalid ? NULL : value_get_text(job->body, "language"), "code_sha256",
        value_is_text(code) ? digest : NULL, "status", value_get(result, "status"), "error",
        value_get(value_get(result, "error"), "name"), "exit_code", value_get(result, "exit_code"), "execution_time",
        value_get(result, "execution_time"), "received_at", received, "finished_at", finished, "topic", origin,
        "partition", task->record->place.partition, "offset", (json_int_t)task->record->place.offset, "worker",
        worker ? worker : task->tenant->context->worker_id, "backend", value_get(ran_on, "backend"), "image",
        value_get(ran_on, "image"), "sandbox", value_get(ran_on, "sandbox"));
    json_object_update_new(audit, value_pack("{sO*sO*}", "hosts", value_get(result, "reached_hosts"), "refused_hosts",
                                             value_get(result, "refused_hosts")));
    struct buffer encoded = {0};
    codec_encode(ENCODING_JSON, audit, &encoded);
    return encoded;
}

static struct reply_order order_of(struct task *task, void (*delivered)(void *task)) {
    return (struct reply_order){.tenant = task->tenant,
                                .scheduler = task->tasks->services.scheduler,
                                .record = task->record,
                                .id = task->id,
                                .trace = task_trace(task),
                                .delivered = delivered,
                                .arg = task};
}

void publish_result(struct task *task, void (*delivered)(void *task)) {
    const struct job *job = task_job(task);
    scoped_json json_t *result = task->result;
    task->result = NULL;
    struct reply_order order = order_of(task, delivered);
    struct buffer body = {0};
    reply_encode_result(job, result, &body);
    task->reply = reply_send(&order, job->reply_to, body); /* First, since the caller waits for nothing else. */
    if (!task->repeated)
        reply_add_audit(task->reply, encode_audit(task, result));
    log_info("result", "{ssssss?sO?sbss*}", "namespace", task->tenant->namespace, "id", task->id, "session",
             job->session, "status", value_get(result, "status"), "repeated", task->repeated, TRACE_HEADER,
             task_trace(task));
    reaper_note_result(task->tasks->services.reaper, task->id, MIN(task->record->place.time_ms, task->received_at_ms));
    counters_add_result(&task->tenant->counters, result, task->repeated);
}

void publish_dead_letter(struct task *task, void (*delivered)(void *task)) {
    struct reply_order order = order_of(task, delivered);
    task->reply = reply_send_dead_letter(&order, value_get_text(value_get(task->refusal, "error"), "message"));
}
