/* Sends one HTTP request to E2B's API or to a sandbox's envd. It adds the right credential, repeats the request
 * where that is safe, and keeps secrets out of error messages. */
#include <assert.h>
#include <string.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/sandbox/e2b/e2b.h"

#define MAX_FAILURES 5
#define THROTTLE_BUDGET_MS 30000 /* How long a call waits in all while E2B answers 429. */
#define MAX_BACKOFF_MS 4000
#define REQUEST_TIMEOUT_MS 60000
#define SINGLE_TRY_TIMEOUT_MS 5000
#define KEEPALIVE_S "5"
#define STREAM_STALL_MS 20000
#define MAX_HEADERS 8

struct e2b_call {
    struct e2b_site *e2b;
    struct e2b_envd envd; /* All zeroes for the API. */
    char *method, *url, *headers[MAX_HEADERS + 1];
    struct buffer body;
    bool at_most_once, single_try, delivered;
    unsigned failures, throttles;
    int64_t began_ms;
    struct http_call *sending;
    struct backend_wait *waiting;
    void (*data)(void *arg, const char *bytes, size_t len);
    e2b_answered_fn *done;
    void *arg;
};

static void send_now(struct e2b_call *call);

static void hide(char *text, const char *secret) {
    size_t len = strlen(secret);
    for (char *at = text; len && (at = strstr(at, secret)); at += len)
        memset(at, '*', len);
}

int e2b_quote(struct error *err, const struct e2b_site *e2b, const struct e2b_envd *envd, const char *words) {
    scoped_text char *text = text_copy(words);
    hide(text, e2b->account.key);
    hide(text, envd ? envd->token : "");
    return error_set(err, ERROR_TRANSIENT, "%s", text);
}

void e2b_cancel(struct e2b_call *call) {
    if (!call)
        return;
    http_cancel(call->sending);
    backend_wait_cancel(call->waiting);
    for (char **header = call->headers; *header; header++)
        free(*header);
    free(call->method);
    free(call->url);
    buffer_free(&call->body);
    free(call);
}

static void finish(struct e2b_call *call, const struct e2b_answer *answer, const struct error *err) {
    e2b_answered_fn *done = call->done;
    void *arg = call->arg;
    e2b_cancel(call);
    done(arg, answer, err);
}

/* A balancer in front of the API and the API's own router answer 404 too. */
static bool says_not_found(const struct e2b_call *call, const struct e2b_answer *answer) {
    const char *message = value_get_text(answer->json, "message");
    return !call->envd.url[0] && answer->status == 404 && value_get_int(answer->json, "code", 0) == 404 && message &&
           !strstr(message, "no matching operation");
}

/* Unlike a rate limit, which has the same status, it lasts until some sandbox of the account ends. */
static bool says_account_is_full(const struct e2b_answer *answer) {
    const char *message = value_get_text(answer->json, "message");
    return answer->status == 429 && message && strstr(message, "maximum number of concurrent");
}

static void explain(const struct e2b_call *call, const struct e2b_answer *answer, struct error *err) {
    const char *message = value_get_text(answer->json, "message");
    e2b_quote(err, call->e2b, &call->envd, message ? message : "no reason given");
    error_wrap(err, "%s answered %d", call->envd.url[0] ? "the sandbox" : "the API", answer->status);
    if (says_not_found(call, answer)) {
        err->kind = ERROR_GONE;
    } else if (!call->envd.url[0] && says_account_is_full(answer)) {
        err->kind = ERROR_SYSTEM;
        error_wrap(err, "the E2B plan allows no more sandboxes (keep the workers' --max-sandboxes within it)");
    } else if (!call->envd.url[0] && (answer->status == 401 || answer->status == 403)) {
        err->kind = ERROR_SYSTEM;
    }
}

static int64_t throttle_delay_ms(struct e2b_call *call, const struct http_response *response) {
    const char *header = http_header(response, "Retry-After");
    long long asked_s = header ? strtoll(header, NULL, 10) : 0;
    if (asked_s > THROTTLE_BUDGET_MS / 1000)
        return -1;
    int64_t delay_ms = backoff_ms(call->throttles++, MAX_BACKOFF_MS) + (asked_s > 0 ? asked_s * 1000 : 0);
    return clock_steady_ms() + delay_ms - call->began_ms <= THROTTLE_BUDGET_MS ? delay_ms : -1;
}

/* The wait before sending it again, or -1. */
static int64_t retry_delay_ms(struct e2b_call *call, const struct http_response *response,
                              const struct e2b_answer *answer, const struct error *err) {
    const char *advice = http_header(response, "Should-Retry");
    if (call->e2b->site.context->closing || call->single_try || call->delivered || err->kind != ERROR_TRANSIENT ||
        (advice && strcmp(advice, "false") == 0))
        return -1;
    if (answer->status == 429)
        return throttle_delay_ms(call, response);
    bool from_proxy = answer->status == 502 && value_get(answer->json, "sandboxId");
    bool port_not_open = from_proxy && value_get(answer->json, "port");
    bool had_no_effect = answer->status == 409 || port_not_open;
    bool may_pass = answer->status == 0 || (answer->status >= 500 && !from_proxy);
    bool in_time = clock_steady_ms() - call->began_ms < THROTTLE_BUDGET_MS;
    if ((had_no_effect || (may_pass && !call->at_most_once)) && in_time && ++call->failures < MAX_FAILURES)
        return backoff_ms(call->failures - 1, MAX_BACKOFF_MS);
    return -1;
}

static void on_waited(void *arg, const struct error *err) {
    struct e2b_call *call = arg;
    call->waiting = NULL;
    if (err)
        finish(call, &(struct e2b_answer){0}, err);
    else
        send_now(call);
}

static void on_response(void *arg, struct http_response *response, const struct error *failure) {
    struct e2b_call *call = arg;
    struct error err;
    call->sending = NULL;
    scoped_json json_t *json =
        failure ? NULL : codec_decode(ENCODING_JSON, response->body.data, response->body.len, &err);
    struct e2b_answer answer = {failure ? 0 : response->status, json, http_header(response, "X-Next-Token")};
    if (answer.status / 100 == 2) {
        finish(call, &answer, NULL);
        return;
    }
    if (failure)
        error_set(&err, failure->kind == ERROR_TRANSIENT ? ERROR_TRANSIENT : ERROR_SYSTEM, "%s", failure->message);
    else
        explain(call, &answer, &err);
    int64_t delay_ms = retry_delay_ms(call, response, &answer, &err);
    if (delay_ms < 0)
        finish(call, &answer, &err);
    else
        call->waiting = backend_after(call->e2b->site.context, delay_ms, on_waited, call);
}

static void on_data(void *arg, const struct http_response *response, const char *bytes, size_t len) {
    struct e2b_call *call = arg;
    call->delivered = true;
    call->data(call->arg, bytes, len);
}

static void on_writable(void *arg) {
    struct e2b_call *call = arg;
    http_write(call->sending, call->body.data, call->body.len);
}

static void send_now(struct e2b_call *call) {
    struct http_request request = {
        .method = call->method,
        .url = call->url,
        .headers = (const char *const *)call->headers,
        .timeout_ms = call->single_try ? SINGLE_TRY_TIMEOUT_MS : REQUEST_TIMEOUT_MS,
    };
    if (call->at_most_once) {
        /* libcurl repeats a request whose kept connection dies unanswered, unless its body was streamed. */
        request.writable = on_writable;
        request.stream_len = (int64_t)call->body.len;
    } else {
        request.body = call->body.data;
        request.body_len = call->body.len;
    }
    if (call->data) {
        request.data = on_data;
        request.timeout_ms = request.max_bytes = HTTP_UNLIMITED;
        request.stall_ms = STREAM_STALL_MS;
    }
    call->sending = http_send(call->e2b->site.context->http, &request, on_response, call);
}

/* The key goes only to the API, and a token only to its sandbox. */
static void set_headers(struct e2b_call *call, const struct e2b_request *request) {
    char **header = call->headers;
    *header++ = text_copy("Accept: application/json");
    if (request->json || request->raw)
        *header++ = text_format("Content-Type: %s", request->json ? "application/json" : request->content_type);
    if (!request->envd) {
        *header = text_format("X-API-Key: %s", call->e2b->account.key);
        return;
    }
    *header++ = text_format("E2b-Sandbox-Id: %s", request->envd->handle);
    *header++ = text_copy("E2b-Sandbox-Port: " E2B_ENVD_PORT);
    *header++ = text_format("X-Access-Token: %s", request->envd->token);
    *header++ = text_copy("Authorization: Basic cm9vdDo="); /* "root:" names the user and is no credential. */
    *header++ = text_copy("Connect-Protocol-Version: 1");
    if (request->data)
        *header = text_copy("Keepalive-Ping-Interval: " KEEPALIVE_S);
}

struct e2b_call *e2b_send(struct e2b_site *e2b, const struct e2b_request *request, e2b_answered_fn *done, void *arg) {
    struct e2b_call *call = memory_zeroed(sizeof *call);
    assert(!request->json || !request->raw);
    *call = (struct e2b_call){
        .e2b = e2b,
        .method = text_copy(request->method),
        .url = text_format("%s%s", request->envd ? request->envd->url : e2b->account.api_url, request->path),
        .at_most_once = request->at_most_once,
        .single_try = request->single_try,
        .began_ms = clock_steady_ms(),
        .data = request->data,
        .done = done,
        .arg = arg,
    };
    if (request->envd)
        call->envd = *request->envd;
    if (request->json)
        codec_encode(ENCODING_JSON, request->json, &call->body);
    else if (request->raw)
        buffer_append(&call->body, request->raw->data, request->raw->len);
    set_headers(call, request);
    send_now(call);
    return call;
}
