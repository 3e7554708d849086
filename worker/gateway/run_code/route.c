/* POST /run_code, the API of SandboxFusion. It sends the jobs of a plan one after another, and builds the answer from
 * their results. Trainers turn that answer into a reward, so only what the code did may make it `Failed`: a fault of
 * the fleet is a `SandboxError`. Large inputs and outputs pass through the store. */
#include <string.h>

#include "common/base/base64.h"
#include "common/base/random.h"
#include "worker/gateway/request.h"
#include "worker/gateway/run_code/plan.h"
#include "worker/gateway/scope.h"

#define BODY_MAX_BYTES (16 * MIB)
#define STDOUT_MAX_BYTES (8 * MIB)
#define FETCHED_MAX_BYTES (8 * MIB) /* For all of `fetch_files` together. */
#define SESSION_PREFIX "run-code-"
#define SESSION_DIGITS 32
#define EXIT_KILLED 137

/* Lives as long as its request. */
struct code_run {
    struct run_plan plan; /* The jobs that have not been sent. */
    char session[sizeof SESSION_PREFIX + SESSION_DIGITS];
    bool opened_session;
    size_t next_file, inline_bytes, fetched_bytes;
    json_t *answer;
    struct buffer message;
    const char *step; /* The answer's field for the job under way, or NULL for a read. */
    json_t *path;     /* Of that read. */
};

static void advance(struct request *request);

static void send_answer(struct request *request) {
    struct code_run *run = request->code_run;
    json_object_set_new(run->answer, "message",
                        value_text(run->message.len ? run->message.data : "", run->message.len));
    request_send(request, 200, run->answer);
    json_object_clear(run->answer);
    limits_give_back(&request->body); /* From here on, the response's memory is counted separately. */
}

static void send_sandbox_error(struct request *request, const char *name, const char *message) {
    scoped_text char *text = text_format("%s: %s", name ? name : "", message ? message : "");
    scoped_json json_t *answer =
        value_pack("{sssosnsnsns{}}", "status", "SandboxError", "message", value_text(text, strlen(text)),
                   "compile_result", "run_result", "executor_pod_name", "files");
    request_send(request, 200, answer);
}

static void send_error_of(struct request *request, const json_t *holder) {
    const json_t *error = value_get(holder, "error");
    const char *name = value_get_text(error, "name"), *message = value_get_text(error, "message");
    if (value_has_text(error, "name", "InvalidJob") || value_has_text(error, "name", "InvalidPath"))
        exchange_fail(request->exchange, 400, "BadRequest", "%s", message ? message : "");
    else
        send_sandbox_error(request, name, message);
}

static void take_content(struct request *request, const char *bytes, size_t len) {
    struct code_run *run = request->code_run;
    if (run->step) {
        json_object_set_new(value_get(run->answer, run->step), "stdout", value_text(bytes, len));
    } else {
        scoped_buffer struct buffer text = {0};
        base64_encode(&text, bytes, len);
        json_object_set_new(value_get(run->answer, "files"), json_string_value(run->path),
                            json_string(text.len ? text.data : ""));
    }
    advance(request);
}

static void on_downloaded(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct request *request = arg;
    struct store_download *download = request->download;
    request->download = NULL;
    limits_give_back(&request->transfer);
    if (err)
        send_sandbox_error(request, "StoreUnavailable", err->message);
    else
        take_content(request, chunk->bytes, chunk->len);
    store_download_close(download);
}

/* Puts the artifact's first `len` bytes in the answer, and goes on. */
static void fetch(struct request *request, const json_t *artifact, size_t len) {
    size_t data_len;
    const char *data = value_bytes(value_get(artifact, "data"), &data_len),
               *signed_uri = value_get_text(artifact, "uri");
    scoped_text char *uri = signed_uri ? scope_verify_uri(request->identity, signed_uri) : NULL;
    if (!request_hold_body(request, request->body.amount + len))
        return;
    if (data || !len) {
        take_content(request, data ? data : "", data_len);
    } else if (!uri) {
        send_error_of(request, artifact);
    } else if (request_take_one(request, LIMIT_TRANSFERS, &request->transfer)) {
        request->download =
            store_download_open(request->gateway->dispatcher->store, request->identity->namespace, uri, 0);
        store_download_next(request->download, len, on_downloaded, request);
    }
}

static void on_read(struct request *request, const struct client_reply *result) {
    struct code_run *run = request->code_run;
    const json_t *error = value_get(result->body, "error");
    const json_t *artifact = json_array_get(value_get(result->body, "artifacts"), 0);
    size_t size = (size_t)value_get_int(artifact, "size", 0);
    if (value_has_text(error, "name", "FileNotFound") || value_has_text(error, "name", "InvalidPath") ||
        value_has_text(error, "name", "FileError")) {
        advance(request); /* The code left no readable file there. */
    } else if (error) {
        send_error_of(request, result->body);
    } else if (size > FETCHED_MAX_BYTES - run->fetched_bytes) {
        buffer_printf(&run->message, "%s is left out, as fetched files may take %zu MiB in all\n",
                      json_string_value(run->path), FETCHED_MAX_BYTES / MIB);
        advance(request);
    } else {
        run->fetched_bytes += size;
        fetch(request, artifact, size);
    }
}

/* Whether the program ran, so that the result is the code's own doing. A missing compiler is the image's fault. */
static bool has_run(const json_t *result) {
    if (value_has_text(result, "status", "error"))
        return value_get(result, "exit_code") && !value_has_text(value_get(result, "error"), "name", "CommandNotFound");
    return value_has_text(result, "status", "ok") || value_has_text(result, "status", "timeout") ||
           value_has_text(result, "status", "out_of_memory");
}

static json_t *describe(const json_t *result) {
    bool timed_out = value_has_text(result, "status", "timeout");
    int64_t exit_code = value_get_int(result, "exit_code", EXIT_KILLED);
    if (!exit_code && !value_has_text(result, "status", "ok"))
        exit_code = EXIT_KILLED; /* The program exceeded a limit. Clients look only at the exit code. */
    const json_t *cpu_ms = value_get(value_get(result, "metrics"), "cpu_ms");
    return value_pack("{sssO?so?so?sO?sO?}", "status", timed_out ? "TimeLimitExceeded" : "Finished", "execution_time",
                      value_get(result, "execution_time"), "cpu_time",
                      cpu_ms ? json_real(json_number_value(cpu_ms) / 1000) : NULL, "return_code",
                      timed_out ? NULL : json_integer(exit_code), "stdout", value_get(result, "stdout"), "stderr",
                      value_get(result, "stderr"));
}

static void on_ran(struct request *request, const struct client_reply *reply) {
    struct code_run *run = request->code_run;
    const json_t *result = reply->body, *error = value_get(result, "error"), *whole = value_get(result, "stdout_ref");
    if (!has_run(result)) {
        send_error_of(request, result);
        return;
    }
    json_object_set_new(run->answer, run->step, describe(result));
    if (error) {
        json_object_set_new(run->answer, "status", json_string("Failed"));
        json_decref(run->plan.run);
        run->plan.run = NULL;
    }
    if (value_has_text(result, "status", "out_of_memory") || value_has_text(error, "name", "DiskFull"))
        buffer_printf(&run->message, "%s\n", value_get_text(error, "message"));
    if (value_has_text(error, "name", "SandboxOutOfMemory"))
        json_array_clear(run->plan.reads);
    if (!whole) {
        advance(request);
        return;
    }
    size_t len = (size_t)value_get_int(whole, "size", 0);
    len = len < STDOUT_MAX_BYTES ? len : STDOUT_MAX_BYTES;
    if ((int64_t)len < value_get_int(result, "stdout_bytes", 0))
        buffer_printf(&run->message, "stdout is cut after %zu bytes\n", len);
    fetch(request, whole, len);
}

static json_t *next_file(const struct code_run *run) {
    return json_array_get(value_get(run->plan.compile ? run->plan.compile : run->plan.run, "files"), run->next_file);
}

static void on_uploaded(void *arg, const struct store_object *object, const struct error *err) {
    struct request *request = arg;
    if (err) {
        send_sandbox_error(request, "StoreUnavailable", err->message);
        return;
    }
    scoped_text char *uri = scope_sign_uri(request->identity, object->uri);
    json_object_del(next_file(request->code_run), "data");
    json_object_set_new(next_file(request->code_run), "uri", json_string(uri));
    store_upload_close(request->upload);
    request->upload = NULL;
    limits_give_back(&request->transfer);
    advance(request);
}

/* Starts to store the next file that does not fit in its job. False if there is none. */
static bool upload_next(struct request *request) {
    struct code_run *run = request->code_run;
    for (const json_t *file; (file = next_file(run)); run->next_file++) {
        size_t len;
        const char *bytes = value_bytes(value_get(file, "data"), &len);
        if (len <= RUN_CODE_INLINE_BYTES - run->inline_bytes) {
            run->inline_bytes += len;
            continue;
        }
        if (request_take_one(request, LIMIT_TRANSFERS, &request->transfer)) {
            request->upload = store_upload_open(request->gateway->dispatcher->store, request->identity->namespace);
            store_upload_write(request->upload, bytes, len, true, on_uploaded, request);
        }
        return true;
    }
    return false;
}

static void submit_step(struct request *request, json_t **planned, const char *step) {
    struct code_run *run = request->code_run;
    json_t *job = *planned;
    *planned = NULL;
    if (!run->step)
        limits_give_back(&request->body); /* What is left of the request now counts as a waiting job. */
    run->step = step;
    run->opened_session = run->plan.has_session;
    request_submit(request, job, on_ran);
}

static void submit_read(struct request *request) {
    struct code_run *run = request->code_run;
    json_t *job = json_incref(json_array_get(run->plan.reads, 0));
    json_array_remove(run->plan.reads, 0);
    json_decref(run->path);
    run->path = json_incref(value_get(job, "path"));
    run->step = NULL;
    json_object_set_new(job, "length", json_integer((json_int_t)(FETCHED_MAX_BYTES - run->fetched_bytes) + 1));
    request_submit(request, job, on_read);
}

static void advance(struct request *request) {
    struct code_run *run = request->code_run;
    if (upload_next(request))
        return;
    if (run->plan.compile)
        submit_step(request, &run->plan.compile, "compile_result");
    else if (run->plan.run)
        submit_step(request, &run->plan.run, "run_result");
    else if (json_array_size(run->plan.reads))
        submit_read(request);
    else
        send_answer(request);
}

static void on_body(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct code_run *run = request->code_run = memory_zeroed(sizeof *run);
    memcpy(run->session, SESSION_PREFIX, sizeof SESSION_PREFIX);
    random_hex(run->session + strlen(SESSION_PREFIX), SESSION_DIGITS);
    run->answer =
        value_pack("{sssnsnsns{}}", "status", "Success", "compile_result", "run_result", "executor_pod_name", "files");
    struct error err;
    scoped_json json_t *body = codec_decode(ENCODING_JSON, len ? bytes : "", len, &err);
    if (!body)
        exchange_fail(exchange, 400, "BadRequest", "the body: %s", err.message);
    else if (run_plan_make(&run->plan, body, run->session, &err) < 0)
        exchange_fail(exchange, 400, "BadRequest", "%s", err.message);
    else if (request_hold_body(request, len))
        advance(request);
}

void route_run_code(struct request *request) {
    exchange_read(request->exchange, (int64_t)BODY_MAX_BYTES, BODY_MAX_BYTES + 1, on_body);
}

void code_run_close(struct request *request) {
    struct code_run *run = request->code_run;
    if (!run)
        return;
    submission_cancel(&request->submission); /* Cancel the job, since no other request could fetch its result. */
    if (run->opened_session) {
        scoped_json json_t *job = value_pack("{ssss}", "op", "close", "session", run->session);
        dispatcher_submit(request->gateway->dispatcher, request->identity, request->trace, job, ENCODING_JSON, NULL,
                          NULL, NULL);
    }
    run_plan_clear(&run->plan);
    json_decref(run->answer);
    json_decref(run->path);
    buffer_free(&run->message);
    free(run);
    request->code_run = NULL;
}
