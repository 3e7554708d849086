/* The routes that run and cancel jobs. A job's result is the response, or the last event of a stream, or is left for
 * polling.c if the caller does not wait. */

#include "common/wire/op.h"
#include "worker/gateway/request.h"
#include "worker/gateway/rest/handler.h"

#define WAIT_MAX_S 86400

/* A job that ran is 200 whatever it did. Only an invalid job, or one to send again, gets an error status. */
static int status_of(const json_t *result) {
    if (value_has_text(result, "status", "rejected") &&
        value_has_text(value_get(result, "error"), "name", "InvalidJob"))
        return 400;
    return value_has_text(result, "status", "unavailable") ? 503 : 200;
}

static void on_result(struct request *request, const struct client_reply *result) {
    int status = status_of(result->body);
    if (request->streaming || (request->wants_stream && status == 200)) {
        request_send_event(request, "result", result->body);
        exchange_end(request->exchange, true);
    } else {
        request_send_result(request, status, result);
    }
}

/* 202 promises that the job will run, so it waits until Kafka has it. */
static void on_wait_over(uv_timer_t *timer) {
    struct request *request = timer->data;
    request->wait_is_over = true;
    if (*request->ticket)
        polling_answer_later(request);
}

static bool runs_code(const json_t *job) {
    enum op op = OP_EXECUTE;
    return (!value_get(job, "op") || op_read(job, &op)) && op_traits(op)->runs_code;
}

static void submit(struct request *request, json_t *job) {
    double wait_s = -1;
    if (!request_query_number(request, "wait", 0, WAIT_MAX_S, &wait_s))
        return;
    bool has_tools = json_array_size(value_get(job, "tools"));
    request->wants_stream = request_accepts(request, EVENT_STREAM_TYPE);
    if (has_tools && !request->wants_stream) {
        exchange_fail(request->exchange, 400, "BadRequest", "tools: their calls come as events, so send Accept: %s",
                      EVENT_STREAM_TYPE);
        return;
    }
    if (request->wants_stream) {
        if (runs_code(job) && !has_tools && !value_get(job, "stream"))
            json_object_set_new(job, "stream", json_true());
        request_begin_stream_soon(request);
    } else if (wait_s >= 0) {
        if (!request_needs_redis(request))
            return;
        uv_timer_start(&request->timer, on_wait_over, (uint64_t)(wait_s * 1000), 0);
    }
    request_submit(request, json_incref(job), on_result);
}

void route_submit(struct request *request) {
    request_read(request, submit);
}

static void execute(struct request *request, json_t *cell) {
    if (value_get(cell, "session") && !value_has_text(cell, "session", request->name)) {
        exchange_fail(request->exchange, 400, "BadRequest", "session: differs from the one in the path");
        return;
    }
    json_object_set_new(cell, "session", json_string(request->name));
    submit(request, cell);
}

void route_execute(struct request *request) {
    request_read(request, execute);
}

void route_cancel(struct request *request) {
    request_submit(request, value_pack("{ssss}", "op", "cancel", "target", request->name), request_send_outcome);
}

/* Releases of that API differ in whether they look under `data` or under `result`. */
static void on_code_result(struct request *request, const struct client_reply *result) {
    json_t *body = result->body;
    scoped_json json_t *summary =
        value_pack("{sO?sO?sO?sO?sO?}", "exit_code", value_get(body, "exit_code"), "stdout", value_get(body, "stdout"),
                   "stderr", value_get(body, "stderr"), "execution_time", value_get(body, "execution_time"), "result",
                   value_get(body, "value"));
    json_object_update_new(body, value_pack("{sbsOsO}", "success", value_has_text(body, "status", "ok"), "data",
                                            summary, "result", summary));
    request_send(request, status_of(body), body);
}

static void execute_code(struct request *request, json_t *body) {
    const char *code = value_get_text(body, "code");
    /* Such a client knows nothing of `reset`. The result still says that the session was restarted. */
    json_t *job =
        value_pack("{sssssO*sO*sO*}", "session", request->name, "if_lost", "restart", "code", value_get(body, "code"),
                   "timeout_s", value_get(body, "timeout"), "language", value_get(body, "script_type"));
    bool is_python = !value_get(job, "language") || value_has_text(job, "language", "python");
    if (code && is_python && handler_is_defined(code)) {
        json_t *event = value_get(body, "event");
        json_object_update_new(
            job, value_pack("{ssso}", "op", "invoke", "event", event ? json_incref(event) : json_object()));
    }
    request_submit(request, job, on_code_result);
}

void route_execute_code(struct request *request) {
    request_read(request, execute_code);
}
