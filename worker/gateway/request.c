#include "worker/gateway/request.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/wire/job.h"

#define STREAM_AFTER_MS 250 /* Until then, an error can still have its own status. */

static const char *media_type(const struct request *request) {
    return request->encoding == ENCODING_JSON ? JSON_TYPE : "application/msgpack";
}

void request_send(struct request *request, int status, const json_t *body) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, body, &bytes);
    exchange_respond(request->exchange, status, JSON_TYPE, bytes.data, bytes.len);
}

void request_send_result(struct request *request, int status, const struct client_reply *result) {
    scoped_buffer struct buffer bytes = {0};
    if (result->bytes && codec_detect(result->bytes, result->len) == request->encoding) {
        exchange_respond(request->exchange, status, media_type(request), result->bytes, result->len);
        return;
    }
    codec_encode(request->encoding, result->body, &bytes);
    exchange_respond(request->exchange, status, media_type(request), bytes.data, bytes.len);
}

bool request_refuse_failure(struct request *request, const struct client_reply *result) {
    static const struct {
        const char *cause; /* An error's name or, failing that, a status. */
        int status;
    } statuses[] = {{"InvalidJob", 400},   {"InvalidPath", 400},    {"WrongUser", 403},
                    {"FileNotFound", 404}, {"SessionUnknown", 404}, {"InputTooLarge", 413},
                    {"session_lost", 410}, {"unavailable", 503},    {"interrupted", 503}};
    if (value_has_text(result->body, "status", "ok"))
        return false;
    size_t i = 0;
    while (i < COUNT_OF(statuses) && !value_has_text(value_get(result->body, "error"), "name", statuses[i].cause) &&
           !value_has_text(result->body, "status", statuses[i].cause))
        i++;
    request_send(request, i < COUNT_OF(statuses) ? statuses[i].status : 409, result->body);
    return true;
}

void request_send_nothing(struct request *request, const struct client_reply *result) {
    if (!request_refuse_failure(request, result))
        exchange_respond(request->exchange, 204, NULL, "", 0);
}

void request_send_outcome(struct request *request, const struct client_reply *result) {
    if (!request_refuse_failure(request, result))
        request_send_result(request, 200, result);
}

bool request_accepts(const struct request *request, const char *type) {
    const char *accept = exchange_header(request->exchange, "Accept");
    return accept && strcasestr(accept, type);
}

static void begin_stream(struct request *request) {
    if (!request->streaming)
        exchange_begin(request->exchange, 200, EVENT_STREAM_TYPE, HTTPD_UNKNOWN_SIZE, NULL);
    request->streaming = true;
}

static void on_stream_due(uv_timer_t *timer) {
    begin_stream(timer->data);
}

void request_begin_stream_soon(struct request *request) {
    uv_timer_start(&request->timer, on_stream_due, STREAM_AFTER_MS, 0);
}

void request_send_event(struct request *request, const char *name, const json_t *data) {
    scoped_buffer struct buffer event = {0};
    buffer_printf(&event, "event: %.*s\ndata: ", (int)strcspn(name, "\r\n"), name);
    codec_encode(ENCODING_JSON, data, &event);
    buffer_printf(&event, "\n\n");
    begin_stream(request);
    exchange_write(request->exchange, event.data, event.len);
}

bool request_query_text(struct request *request, const char *name, char **text) {
    const char *raw = exchange_query(request->exchange, name);
    *text = raw ? httpd_unescape(raw, strlen(raw)) : NULL;
    if (raw && !*text)
        exchange_fail(request->exchange, 400, "BadRequest", "%s: must be UTF-8, without a NUL", name);
    return !raw || *text;
}

bool request_query_number(struct request *request, const char *name, double least, double most, double *number) {
    scoped_text char *text = NULL;
    if (!request_query_text(request, name, &text))
        return false;
    if (!text)
        return true;
    char *end;
    *number = strtod(text, &end);
    if (*text && !*end && !text[strspn(text, "0123456789.eE+-")] && *number >= least && *number <= most)
        return true;
    exchange_fail(request->exchange, 400, "BadRequest", "%s: must be a number from %g to %g", name, least, most);
    return false;
}

bool request_check_name(struct request *request, const char *what, const char *name) {
    const unsigned char *at = (const unsigned char *)name;
    while (*at >= ' ' && *at != 0x7f && !(*at == 0xc2 && at[1] < 0xa0))
        at++;
    if (!*at && *name && strlen(name) <= NAME_MAX_BYTES)
        return true;
    exchange_fail(request->exchange, 400, "BadRequest", "%s: must be 1 to %d bytes of printable text", what,
                  NAME_MAX_BYTES);
    return false;
}

static bool take(struct request *request, enum limit limit, size_t amount, struct holding *holding) {
    struct error err;
    if (limits_take(&request->gateway->dispatcher->limits, request->identity, limit, amount, holding, &err) == 0)
        return true;
    exchange_fail(request->exchange, 429, "TooManyRequests", "%s", err.message);
    return false;
}

bool request_take_one(struct request *request, enum limit limit, struct holding *holding) {
    return take(request, limit, 1, holding);
}

bool request_hold_body(struct request *request, size_t bytes) {
    limits_give_back(&request->body);
    return !bytes || take(request, LIMIT_BODY_BYTES, bytes, &request->body);
}

bool request_needs_redis(struct request *request) {
    if (!request->gateway->dispatcher->view)
        exchange_fail(request->exchange, 501, "RedisUnavailable", "this needs a gateway that was started with --redis");
    return request->gateway->dispatcher->view;
}

bool request_redis_answered(struct request *request, const struct error *err) {
    request->query = NULL;
    if (err)
        exchange_fail(request->exchange, 503, "RedisUnavailable", "%s", err->message);
    return !err;
}

static void on_whole_body(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct error err;
    request->encoding = len ? codec_detect(bytes, len) : ENCODING_JSON;
    scoped_json json_t *body = len ? codec_decode(request->encoding, bytes, len, &err) : must(json_object());
    if (!body)
        exchange_fail(exchange, 400, "BadRequest", "the body: %s", err.message);
    else if (!json_is_object(body))
        exchange_fail(exchange, 400, "BadRequest", "the body must be an object");
    else
        request->on_body(request, body);
}

void request_read(struct request *request, void (*on_body)(struct request *request, json_t *body)) {
    request->on_body = on_body;
    exchange_read(request->exchange, (int64_t)RECORD_MAX_BYTES, RECORD_MAX_BYTES + 1, on_whole_body);
}

static void send_error(struct request *request, const struct job_update *update) {
    const struct dispatch_error *error = update->error;
    scoped_json json_t *body =
        value_pack("{s{ssso}ss*sb}", "error", "name", error->name, "message",
                   value_text(error->message, strlen(error->message)), "id", update->id, "sent", update->was_sent);
    if (request->streaming) {
        request_send_event(request, "error", body);
        exchange_end(request->exchange, true);
    } else {
        request_send(request, error->status, body);
    }
}

static void on_update(void *arg, const struct job_update *update) {
    struct request *request = arg;
    if (!request->submission)
        uv_timer_stop(&request->timer);
    if (update->error) {
        send_error(request, update);
    } else if (!update->reply) {
        text_replace(&request->id, update->id);
        polling_make_ticket(request, update->hash);
        if (request->wait_is_over)
            polling_answer_later(request);
    } else if (update->reply->is_result) {
        request->on_result(request, update->reply);
    } else if (request->wants_stream && !exchange_is_behind(request->exchange)) {
        const char *type = value_get_text(update->reply->body, "type");
        request_send_event(request, type ? type : "message", update->reply->body);
    }
}

void request_submit(struct request *request, json_t *job, result_fn *on_result) {
    request->on_result = on_result;
    request->submitted_at_ms = clock_wall_ms();
    /* The gateway's own jobs are MessagePack, so that a file's bytes need no base64. */
    dispatcher_submit(request->gateway->dispatcher, request->identity, request->trace, job,
                      request->on_body ? request->encoding : ENCODING_MSGPACK, &request->submission, on_update,
                      request);
    json_decref(job);
}
