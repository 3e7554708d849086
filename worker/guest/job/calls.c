#include "worker/guest/job/calls.h"

#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/frame.h"
#include "worker/guest/process/headroom.h"

#define CALL_MAX_BYTES (512 * KIB)
#define CALL_MAX_DEPTH 92
#define CALL_MAX_ITEMS (CODEC_MAX_ITEMS - 100) /* The frame adds a few, and the worker must be able to read it. */
#define MAX_WHEELS 256
#define MAX_UNREAD_BYTES (64 * MIB) /* Of answers that the kernel has yet to take. */

/* Takes answer. */
static void answer_kernel(struct job *job, json_t *answer) {
    struct error ignored; /* Sending can fail only for a cell. */
    size_t unread = job->kernel->unsent.len;
    if (unread < MIB || (unread < MAX_UNREAD_BYTES && headroom_take(unread)))
        kernel_send(job->kernel, answer, &ignored);
    json_decref(answer);
}

static json_t *new_answer(const struct job *job, int64_t call) {
    return value_pack("{sssIsI}", "type", "answer", "count", (json_int_t)job->count, "call", (json_int_t)call);
}

static size_t count_items(json_t *value) {
    size_t count = 1, index;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item)
        count += count_items(item);
    json_object_foreach (value, key, item)
        count += count_items(item);
    return count;
}

static const char *reason_to_refuse(const struct job *job, json_t *message, bool tool) {
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, message, &text);
    if (json_object_size(job->calls) >= GUEST_MAX_OPEN_CALLS)
        return "a job may have at most 64 calls open at once";
    if (text.len > CALL_MAX_BYTES || result_is_deeper(message, CALL_MAX_DEPTH) ||
        count_items(message) > CALL_MAX_ITEMS || (tool && !value_get(message, "name")))
        return "a call's arguments may take at most 512 KiB, 199900 items and 90 levels";
    if (json_object_size(job->calls) && !headroom_take(result_decoded_bytes(text.data, text.len)))
        return "the sandbox has no memory for another open call";
    const json_t *tools = value_get(job->body, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_equal(json_array_get(tools, i), value_get(message, "name")))
            return NULL;
    return tool ? "that is not among this job's tools" : NULL;
}

void calls_take_message(struct job *job, json_t *message) {
    bool tool = value_has_text(message, "type", "tool_call");
    if (!tool && !value_has_text(message, "type", "resolve"))
        return;
    int64_t call = value_get_int(message, "call", 0);
    scoped_text char *key = text_format("%lld", (long long)call);
    if (value_get(job->calls, key)) /* Sending repeats would get round the limit on open calls. */
        return;
    if (!tool && job_is_install(job)) /* The worker's refusal becomes the job's, so it must be about the job's list. */
        json_object_set(message, "packages", value_get(job->body, "packages"));
    const char *refusal = reason_to_refuse(job, message, tool);
    if (refusal) {
        json_t *answer = new_answer(job, call);
        json_object_set_new(answer, "error",
                            tool ? json_string(refusal)
                                 : value_pack("{ssss}", "name", "InstallError", "message", refusal));
        answer_kernel(job, answer);
        return;
    }
    json_object_set_new(message, "call", json_string(key));
    if (tool && job->streaming && job->emit) { /* What it printed before the call is seen before it. */
        kernel_drain_output(job->kernel);
        events_flush(&job->events, job->result.output, job->now_ms, false);
    }
    if (tool)
        json_object_set_new(message, "seq", json_integer(++job->events.seq));
    if (!job->calls)
        job->calls = must(json_object());
    json_object_set(job->calls, key, message);
    job_emit(job, message);
}

static void set_install_error(struct job *job, json_t *error) {
    json_decref(job->install_error);
    job->install_error = json_incref(error);
}

void calls_end_install(struct job *job, const struct failure *failure) {
    if (failure) {
        json_object_del(job->installing, "paths");
        json_object_set_new(job->installing, "error", failure_to_map(failure));
    }
    job->took_effect |= !failure;
    set_install_error(job, value_get(job->installing, "error"));
    answer_kernel(job, job->installing);
    job->installing = NULL;
}

static int begin_install(struct job *job, const json_t *wheels, struct failure *failure) {
    if (json_array_size(wheels) > MAX_WHEELS)
        return failure_set(failure, "error", "TooManyFiles", "an install may bring at most %d wheels", MAX_WHEELS);
    close_fd(&job->wheels.fd);
    free((char *)job->wheels.path);
    job->wheels.path = sandbox_folder(job->sandbox, "wheels");
    job->wheels.fd = open(job->wheels.path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (job->wheels.fd < 0)
        return failure_from_errno(failure, job->wheels.path);
    scoped_json json_t *files = must(json_array()), *paths = must(json_array());
    for (size_t i = 0; i < json_array_size(wheels); i++) {
        const char *filename = value_get_text(json_array_get(wheels, i), "filename");
        const char *source = value_get_text(json_array_get(wheels, i), "source");
        if (!filename || !source || strchr(filename, '/'))
            return failure_set(failure, "error", "FileError", "a wheel needs a plain filename and a source");
        json_array_append_new(files, value_pack("{ssss}", "path", filename, "uri", source));
        json_array_append_new(paths, json_sprintf("%s/%s", job->wheels.path, filename));
    }
    json_object_set(job->installing, "paths", paths);
    job->delivery = delivery_open(&job->wheels, files, failure);
    return job->delivery ? 0 : -1;
}

void calls_take_answer(struct job *job, const json_t *frame) {
    const char *key = value_get_text(frame, "call");
    const json_t *call = key ? value_get(job->calls, key) : NULL;
    if (!call)
        return;
    bool resolve = value_has_text(call, "type", "resolve"), wheels = resolve && !value_get(frame, "error");
    if (resolve)
        set_install_error(job, value_get(frame, "error"));
    json_object_del(job->calls, key);
    json_t *answer = new_answer(job, strtoll(key, NULL, 10));
    struct failure failure;
    if (wheels && !job->installing) {
        job->installing = answer;
        if (value_get(frame, "warnings"))
            json_object_set(answer, "warnings", value_get(frame, "warnings"));
        if (begin_install(job, value_get(frame, "wheels"), &failure) < 0)
            calls_end_install(job, &failure);
        return;
    }
    if (wheels) {
        failure_set(&failure, "error", "NotAllowed", "another install is under way");
        json_object_set_new(answer, "error", failure_to_map(&failure));
    } else {
        const char *field = value_get(frame, "error") ? "error" : "value";
        json_object_set(answer, field, value_get(frame, field) ? value_get(frame, field) : json_null());
        if (job->kernel->language->rounds_integers) {
            kernel_drain_output(job->kernel);
            result_warn_of_rounding(&job->result, value_get(frame, "value"));
        }
    }
    answer_kernel(job, answer);
}

void calls_advance(struct job *job) {
    struct failure failure;
    int outcome = job->installing ? job_deliver(job, &failure) : 0;
    if (outcome)
        calls_end_install(job, outcome < 0 ? &failure : NULL);
}

void calls_repeat(struct job *job) {
    const char *key;
    json_t *call;
    json_object_foreach (job->calls, key, call)
        job_emit(job, call);
}

void calls_close(struct job *job) {
    json_decref(job->calls);
    json_decref(job->installing);
    job->calls = job->installing = NULL;
    set_install_error(job, NULL);
    if (job->wheels.fd >= 0)
        tree_empty(job->wheels.fd); /* What an interrupted install left. */
    close_fd(&job->wheels.fd);
    free((char *)job->wheels.path);
    job->wheels.path = NULL;
}
