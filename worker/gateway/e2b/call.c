#include "worker/gateway/e2b/call.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/wire/connect.h"
#include "worker/gateway/scope.h"

#define RETRY_MS 250
#define LOAD_MAX_BYTES (32 * MIB)

static const char *connect_code(int status) {
    static const struct {
        int status;
        const char *code;
    } codes[] = {{400, "invalid_argument"},    {401, "unauthenticated"},  {403, "permission_denied"},
                 {404, "not_found"},           {405, "unimplemented"},    {409, "already_exists"},
                 {412, "failed_precondition"}, {413, "invalid_argument"}, {415, "invalid_argument"},
                 {429, "resource_exhausted"},  {501, "unimplemented"},    {502, "unavailable"},
                 {503, "unavailable"},         {504, "deadline_exceeded"}};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (codes[i].status == status)
            return codes[i].code;
    return "internal";
}

static void on_drained(struct exchange *exchange) {
    struct request *request = exchange_data(exchange);
    request_fn *resume = request->e2b->on_drained;
    request->e2b->on_drained = NULL;
    if (resume)
        resume(request);
}

bool e2b_wait_for_client(struct request *request, request_fn *resume) {
    request->e2b->on_drained = exchange_is_behind(request->exchange) ? resume : NULL;
    return request->e2b->on_drained;
}

void e2b_stream_write(struct request *request, const char *media_type, const struct buffer *bytes) {
    if (!request->streaming) {
        exchange_add_header(request->exchange, "X-Accel-Buffering", "no");
        exchange_begin(request->exchange, 200, media_type, HTTPD_UNKNOWN_SIZE, on_drained);
    }
    request->streaming = true;
    exchange_write(request->exchange, bytes->data, bytes->len);
}

/* Takes the message. */
static void write_frame(struct request *request, json_t *message, bool closing) {
    scoped_buffer struct buffer frame = {0};
    connect_frame_write(&frame, message, closing);
    json_decref(message);
    e2b_stream_write(request, CONNECT_STREAM_TYPE, &frame);
    if (closing)
        exchange_end(request->exchange, true);
}

void e2b_stream_send(struct request *request, json_t *message) {
    write_frame(request, message, false);
}

void e2b_stream_end(struct request *request) {
    write_frame(request, must(json_object()), true);
}

bool e2b_needs_stream(struct request *request) {
    if (request->e2b->protocol != E2B_STREAM)
        exchange_fail(request->exchange, 415, "BadRequest", "Content-Type: must be " CONNECT_STREAM_TYPE);
    return request->e2b->protocol == E2B_STREAM;
}

int64_t e2b_header_number(const struct request *request, const char *name) {
    const char *text = exchange_header(request->exchange, name);
    return text && strlen(text) <= 9 && !text[strspn(text, "0123456789")] ? strtoll(text, NULL, 10) : 0;
}

void e2b_answer(struct request *request, json_t *message) {
    request_send(request, 200, message);
    json_decref(message);
}

void e2b_write_error(struct exchange *exchange, int status, const char *name, const char *message) {
    struct request *request = exchange_data(exchange);
    json_t *code = request->e2b->protocol == E2B_PLAIN ? json_integer(status) : json_string(connect_code(status));
    scoped_json json_t *error = value_pack("{soso}", "code", code, "message", value_text(message, strlen(message)));
    if (request->e2b->protocol == E2B_STREAM)
        write_frame(request, value_pack("{sO}", "error", error), true);
    else
        request_send(request, status, error);
}

/* The SDKs look for the words "was not found". */
void e2b_fail_missing(struct request *request) {
    if (request->e2b->port)
        exchange_fail(request->exchange, 502, "NotFound",
                      "%s was not found: the sandbox was killed or reached its end of life, or is paused",
                      request->e2b->id);
    else
        exchange_fail(request->exchange, 404, "NotFound", "this key has no such sandbox, or it is not running");
}

bool e2b_has_error(const struct client_reply *result, const char *name) {
    return value_has_text(value_get(result->body, "error"), "name", name);
}

bool e2b_refuse_failure(struct request *request, const struct client_reply *result) {
    static const struct {
        const char *cause; /* An error's name or, failing that, a status. */
        int status;
    } statuses[] = {{"FileNotFound", 404},        {"ProcessNotFound", 404}, {"InterpreterNotFound", 404},
                    {"TooManyInterpreters", 429}, {"CommandNotFound", 400}, {"TooManyProcesses", 429},
                    {"UserSandboxLimit", 429},    {"StdinClosed", 412},     {"DiskFull", 507},
                    {"InputTooLarge", 507},       {"rejected", 400},        {"unavailable", 503},
                    {"interrupted", 503}};
    if (value_has_text(result->body, "status", "ok"))
        return false;
    const char *message = value_get_text(value_get(result->body, "error"), "message");
    size_t i = 0;
    while (i < COUNT_OF(statuses) && !e2b_has_error(result, statuses[i].cause) &&
           !value_has_text(result->body, "status", statuses[i].cause))
        i++;
    if (value_has_text(result->body, "status", "session_lost") || e2b_has_error(result, "WrongUser"))
        e2b_fail_missing(request);
    else if (message && request->e2b->user && (text_after(message, "run_as:") || text_after(message, "owner:")))
        exchange_fail(request->exchange, 401, "Unauthorized", "%s", message);
    else
        exchange_fail(request->exchange, i < COUNT_OF(statuses) ? statuses[i].status : 500, "JobFailed", "%s",
                      message ? message : "the job failed");
    return true;
}

void e2b_answer_nothing(struct request *request, const struct client_reply *result) {
    if (!e2b_refuse_failure(request, result))
        e2b_answer(request, must(json_object()));
}

static json_t *decode_message(const struct request *request, const char *bytes, size_t len, struct error *err) {
    if (request->e2b->protocol != E2B_STREAM)
        return len ? codec_decode(ENCODING_JSON, bytes, len, err) : must(json_object());
    struct connect_frame frame;
    int found = connect_frame_read(&frame, bytes, len, E2B_MESSAGE_MAX_BYTES, err);
    if (found > 0 && frame.len == len && !frame.closing)
        return frame.message;
    json_decref(frame.message);
    if (found >= 0)
        error_set(err, ERROR_INVALID, "it must be exactly one frame");
    return NULL;
}

static void on_body(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct error err;
    scoped_json json_t *message = decode_message(request, bytes, len, &err);
    if (!json_is_object(message)) {
        exchange_fail(exchange, 400, "BadRequest", "the body: %s", message ? "it must be an object" : err.message);
        return;
    }
    if (!request_hold_body(request, len))
        return;
    request->kept = json_incref(message);
    request->on_body(request, message);
}

void e2b_read(struct request *request, e2b_json_fn *on_message) {
    request->on_body = on_message;
    exchange_read(request->exchange, (int64_t)E2B_MESSAGE_MAX_BYTES, E2B_MESSAGE_MAX_BYTES + 1, on_body);
}

bool e2b_is_owned(const struct identity *identity, const json_t *session) {
    return session && !value_has_text(session, "state", "lost") &&
           (!*identity->user || value_has_text(session, "user", identity->user));
}

/* A session that the fleet has suspended to make room still counts as running, since any job restores it. */
bool e2b_is_paused(const json_t *session) {
    return value_get(session, "suspended_by");
}

static void on_found(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    json_t *session = json_array_get(value_get(answer, "sessions"), 0);
    if (e2b_is_owned(request->identity, session))
        request->e2b->on_session(request, session);
    else
        e2b_fail_missing(request);
}

void e2b_find(struct request *request, e2b_json_fn *on_session) {
    scoped_text char *name = scope_session(request->identity, request->e2b->id);
    request->e2b->on_session = on_session;
    if (request_needs_redis(request))
        request->query =
            view_session(request->gateway->dispatcher->view, request->identity->namespace, name, on_found, request);
}

static update_fn on_update;

/* The dispatcher rewrites what it is given, and the job may have to go again. */
static void send_job(struct request *request, const json_t *job, update_fn *on_job_update) {
    scoped_json json_t *copy = must(json_deep_copy(job));
    dispatcher_submit(request->gateway->dispatcher, request->identity, request->trace, copy, ENCODING_MSGPACK,
                      &request->submission, on_job_update, request);
}

static void on_resumed(void *arg, const struct job_update *update) {
    struct request *request = arg;
    if (update->error)
        exchange_fail(request->exchange, update->error->status, update->error->name, "%s", update->error->message);
    else if (update->reply && update->reply->is_result && !e2b_refuse_failure(request, update->reply))
        send_job(request, request->e2b->job, on_update);
}

static void resume_if_allowed(struct request *request, json_t *session) {
    const char *seconds = value_get_text(value_get(session, "labels"), E2B_LABEL_AUTO_RESUME);
    if (!seconds) {
        e2b_fail_missing(request);
        return;
    }
    scoped_json json_t *job = value_pack("{sssssbsIsb}", "op", "open", "session", request->e2b->id, "continues", true,
                                         "deadline_s", (json_int_t)strtoll(seconds, NULL, 10), "extend_only", true);
    send_job(request, job, on_resumed);
}

static void on_retry_due(uv_timer_t *timer) {
    struct request *request = timer->data;
    send_job(request, request->e2b->job, on_update);
}

/* The job keeps its id, so it takes effect once however often it is sent. */
static bool retry(struct request *request, const struct job_update *update) {
    struct e2b_call *call = request->e2b;
    if (update->error ? update->error->status != 503 && update->error->status != 429
                      : !value_has_text(update->reply->body, "status", "unavailable"))
        return false;
    if (!call->failing_since_ms)
        call->failing_since_ms = clock_steady_ms();
    if (clock_steady_ms() - call->failing_since_ms >= call->patience_ms)
        return false;
    uv_timer_start(&request->timer, on_retry_due, RETRY_MS, 0);
    return true;
}

static void on_update(void *arg, const struct job_update *update) {
    struct request *request = arg;
    struct e2b_call *call = request->e2b;
    const struct client_reply *reply = update->reply;
    if (reply && !reply->is_result && call->on_event) {
        call->failing_since_ms = 0;
        call->on_event(request, reply);
    }
    if (request->submission || retry(request, update))
        return;
    bool is_first = !call->has_had_job, is_paused = reply && e2b_has_error(reply, "SessionSuspended");
    call->has_had_job = true;
    if (!reply)
        exchange_fail(request->exchange, update->error->status, update->error->name, "%s", update->error->message);
    else if (is_paused && call->on_paused)
        call->on_paused(request);
    else if (is_paused && call->port && is_first)
        e2b_find(request, resume_if_allowed);
    else if (is_paused || value_has_text(reply->body, "status", "session_lost"))
        e2b_fail_missing(request);
    else
        request->on_result(request, reply);
}

static void address_to_sandbox(const struct e2b_call *call, json_t *job) {
    json_object_update_missing_new(
        job, value_pack("{sssbss}", "session", call->id, "continues", true, "if_suspended", "fail"));
}

void e2b_submit(struct request *request, json_t *job, result_fn *on_result) {
    struct e2b_call *call = request->e2b;
    char id[33];
    random_hex(id, sizeof id - 1);
    json_object_update_missing_new(job, value_pack("{ss}", "id", id));
    address_to_sandbox(call, job);
    json_decref(call->job);
    call->job = job;
    call->failing_since_ms = 0;
    request->on_result = on_result;
    send_job(request, job, on_update);
}

void e2b_send_and_forget(struct request *request, json_t *job) {
    address_to_sandbox(request->e2b, job);
    dispatcher_submit(request->gateway->dispatcher, request->identity, request->trace, job, ENCODING_MSGPACK, NULL,
                      NULL, NULL);
    json_decref(job);
}

static void on_loaded(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct request *request = arg;
    scoped_text char *bytes = err ? NULL : memory_copy(chunk->bytes, chunk->len);
    size_t len = err ? 0 : chunk->len;
    if (err)
        exchange_fail(request->exchange, 503, "StoreUnavailable", "the gateway cannot read the workers' --store: %s",
                      err->message);
    store_download_close(request->download);
    request->download = NULL;
    limits_give_back(&request->transfer);
    if (bytes)
        request->e2b->on_bytes(request, bytes, len);
}

void e2b_load(struct request *request, const json_t *artifact, e2b_bytes_fn *on_bytes) {
    size_t len;
    const char *data = value_bytes(value_get(artifact, "data"), &len), *uri = value_get_text(artifact, "uri");
    scoped_text char *opened = uri && !data ? scope_verify_uri(request->identity, uri) : NULL;
    request->e2b->on_bytes = on_bytes;
    if (data) {
        on_bytes(request, data, len);
    } else if (!opened) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "the worker could not store a part of the result");
    } else if (value_get_int(artifact, "size", 0) > (int64_t)LOAD_MAX_BYTES) {
        exchange_fail(request->exchange, 413, "TooLarge", "a part of the result is larger than the limit of 32 MiB");
    } else if (request_take_one(request, LIMIT_TRANSFERS, &request->transfer)) {
        request->download =
            store_download_open(request->gateway->dispatcher->store, request->identity->namespace, opened, 0);
        store_download_next(request->download, LOAD_MAX_BYTES, on_loaded, request);
    }
}

static void on_value_bytes(struct request *request, const char *bytes, size_t len) {
    struct error err;
    scoped_json json_t *value = codec_decode(ENCODING_JSON, bytes, len, &err);
    if (value)
        request->e2b->on_value(request, value);
    else
        exchange_fail(request->exchange, 500, "TooLarge", "the result cannot be read: %s", err.message);
}

static void load_value(struct request *request, const struct client_reply *result) {
    if (e2b_refuse_failure(request, result))
        return;
    if (value_get(result->body, "value_ref"))
        e2b_load(request, value_get(result->body, "value_ref"), on_value_bytes);
    else
        request->e2b->on_value(request, value_get(result->body, "value"));
}

void e2b_submit_for_value(struct request *request, json_t *job, e2b_json_fn *on_value) {
    request->e2b->on_value = on_value;
    e2b_submit(request, job, load_value);
}

void e2b_note_end(struct request *request) {
    if (request->e2b && request->e2b->on_ended)
        request->e2b->on_ended(request);
}

void e2b_close(struct e2b_call *call) {
    if (!call)
        return;
    if (call->free_state)
        call->free_state(call->state);
    e2b_search_close(call->search);
    json_decref(call->job);
    json_decref(call->tag);
    free(call->user);
    free(call);
}
