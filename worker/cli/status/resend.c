/* `sandfleet status resend` sends a dead letter to its proper topic, with its key and its job's headers. Doing so
 * twice is harmless: a job takes effect once for its id, and a result may always arrive twice. */
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/client/envelope.h"
#include "common/client/letters.h"
#include "worker/cli/answer.h"
#include "worker/cli/status/status.h"
#include "worker/cli/terminal.h"

struct resending {
    const struct status_request *request;
    struct buffer job; /* Of --job. */
    char *topic;       /* Where it went. */
    struct error *err;
    int outcome;
};

static int read_job_file(const char *path, struct buffer *job, struct error *err) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (!file)
        return error_errno(err, "--job %s", path);
    buffer_commit(job, fread(buffer_reserve(job, RECORD_MAX_BYTES + 1), 1, RECORD_MAX_BYTES + 1, file));
    int outcome = ferror(file) ? error_errno(err, "--job %s", path) : 0;
    if (file != stdin)
        (void)fclose(file);
    return job->len > RECORD_MAX_BYTES ? error_set(err, ERROR_INVALID, "--job: it is over the limit of 900 KiB")
                                       : outcome;
}

static void on_late(uv_timer_t *timer) {
    answer_done(timer->data, &(struct error){ERROR_TRANSIENT, "Kafka did not confirm it in time; it may yet arrive"});
}

static void free_handle(uv_handle_t *handle) {
    free(handle);
}

static int deliver(struct resending *resending, struct message message) {
    const struct status_request *request = resending->request;
    uv_update_time(request->loop);
    struct producer *producer = producer_open(request->loop, request->settings, resending->err);
    if (!producer)
        return -1;
    struct answer answer = {0};
    uv_timer_t *timer = memory_zeroed(sizeof *timer);
    uv_timer_init(request->loop, timer);
    timer->data = &answer;
    uv_timer_start(timer, on_late, (uint64_t)request->flags->wait_ms, 0);
    message.topic = resending->topic;
    producer_send(producer, &message, answer_done, &answer);
    bool sent = answer_await(&answer, request->loop, resending->err) != NULL;
    uv_close((uv_handle_t *)timer, free_handle);
    producer_close(producer);
    return sent ? 0 : error_wrap(resending->err, "send to %s", resending->topic);
}

static int resend_result(struct resending *resending, const struct letter *letter) {
    const struct status_request *request = resending->request;
    const char *topic = request->flags->reply_to ? request->flags->reply_to : letter->reply_to;
    scoped_text char *replies = text_format("%s.replies", request->settings->namespaces.items[0]);
    size_t len = strlen(replies);
    if (request->flags->job)
        return error_set(resending->err, ERROR_INVALID, "--job: the letter is a result, so its job has run");
    if (*letter->cut_from)
        return error_set(resending->err, ERROR_INVALID,
                         "the letter has only the start of the result; send its job again, with the same id");
    if (strncmp(topic, replies, len) != 0 || (topic[len] && topic[len] != '.'))
        return error_set(resending->err, ERROR_INVALID, "a result goes only to %s or %s.NAME", replies, replies);
    resending->topic = text_copy(topic);
    return deliver(resending, letter->message);
}

static int resend_record(struct resending *resending, const struct letter *letter) {
    const struct status_flags *flags = resending->request->flags;
    const char *namespace = resending->request->settings->namespaces.items[0];
    struct error *err = resending->err;
    if (flags->reply_to)
        return error_set(err, ERROR_INVALID, "--reply-to: the letter is not a result");
    if (*letter->cut_from && !flags->job)
        return error_set(err, ERROR_INVALID, "the letter has only the start of the record; give the job with --job");
    struct message message = letter->message;
    message.value = flags->job ? resending->job.data : message.value;
    message.value_len = flags->job ? resending->job.len : message.value_len;
    /* A job without an id is not given one: nobody would be waiting for that id, and each resend would run the job
     * again. */
    __attribute__((cleanup(job_clear))) struct job job;
    struct job_source source = {.namespace = namespace, .value = message.value, .value_len = message.value_len};
    if (job_read(&job, &source, err) == JOB_UNREADABLE)
        return flags->job ? error_wrap(err, "--job")
                          : error_wrap(err, "it would only come back, so give a mended job with --job FILE");
    struct envelope envelope;
    if (envelope_make(&envelope, namespace, message.value, message.value_len, err) < 0)
        return -1;
    message.key = envelope.session ? envelope.session : message.key;
    message.key_len = envelope.session ? strlen(envelope.session) : message.key_len;
    resending->topic = text_format("%s.%s", namespace, envelope.control ? "control" : "jobs");
    int outcome = deliver(resending, message);
    envelope_free(&envelope);
    return outcome;
}

static void on_found(void *arg, const struct letter *letter) {
    struct resending *resending = arg;
    resending->outcome = (*letter->reply_to ? resend_result : resend_record)(resending, letter);
}

int status_resend(const struct status_request *request, struct error *err) {
    struct resending resending = {.request = request, .err = err};
    bool read = (!request->flags->job || read_job_file(request->flags->job, &resending.job, err) == 0) &&
                letters_read_at(request->settings, request->operand, on_found, &resending, err) == 0;
    scoped_text char *topic = resending.topic;
    buffer_free(&resending.job);
    if (!read || resending.outcome < 0)
        return -1;
    scoped_buffer struct buffer out = {0};
    scoped_json json_t *sent =
        value_pack("{sissso}", "v", 1, "letter", request->operand, "topic", value_text(topic, strlen(topic)));
    if (request->flags->json) {
        terminal_json(&out, sent);
    } else {
        buffer_printf(&out, "Sent %s to ", request->operand);
        terminal_line(&out, topic);
    }
    return command_write(STDOUT_FILENO, out.data, out.len, err);
}
