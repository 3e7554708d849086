/* Requests to the API server, and what to do when it is busy, failing or away. */
#include <string.h>
#include <sys/param.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/sandbox/kubernetes/kubernetes.h"

#define TIMEOUT_MS 15000
#define SINGLE_TRY_TIMEOUT_MS 5000
#define MAX_FAILURES 4
#define BACKOFF_MAX_MS 2000
#define THROTTLED_MAX_MS 20000 /* How long a call is repeated while the server answers 429. */
#define ANSWER_MAX_BYTES ((int64_t)32 << 20)

struct kube_call {
    struct kube_site *kube;
    char *method, *path, *body;
    bool single_try;
    unsigned failures, throttles;
    int64_t began_ms;
    struct http_call *http;
    struct backend_wait *wait;
    kube_answered_fn *answered;
    void *arg;
};

struct http_call *kube_http(struct kube_site *kube, const char *path, struct http_request request, http_done_fn *done,
                            void *arg) {
    const struct kubeconfig *config = &kube->access.config;
    scoped_text char *url = text_format("%s/api/v1/namespaces/%s%s", config->server, config->namespace, path);
    scoped_text char *authorization = kube_access_header(&kube->access);
    const char *headers[] = {"Accept: application/json", "Content-Type: application/json",
                             "User-Agent: sandfleet/" SANDFLEET_VERSION, authorization, NULL};
    request.url = url;
    request.headers = headers;
    request.route = kube->access.route;
    return http_send(kube->site.context->http, &request, done, arg);
}

void kube_cancel(struct kube_call *call) {
    if (!call)
        return;
    http_cancel(call->http);
    backend_wait_cancel(call->wait);
    free(call->method);
    free(call->path);
    free(call->body);
    free(call);
}

static void end_call(struct kube_call *call, struct kube_answer answer, const struct error *err) {
    answer.message = answer.message ? answer.message : "";
    call->answered(call->arg, &answer, err);
    kube_cancel(call);
}

/* Negative if it must not be tried again. A 401 may come just as the token is replaced. */
static int64_t retry_delay_ms(struct kube_call *call, const struct http_response *response, int status) {
    if (call->single_try || call->kube->site.context->closing)
        return -1;
    if (status == 429) {
        const char *seconds = http_header(response, "Retry-After");
        int64_t asked_ms = seconds ? MAX(0, MIN(strtol(seconds, NULL, 10), THROTTLED_MAX_MS)) * 1000 : 0;
        int64_t delay_ms = asked_ms + backoff_ms(call->throttles++, BACKOFF_MAX_MS);
        return clock_steady_ms() + delay_ms - call->began_ms <= THROTTLED_MAX_MS ? delay_ms : -1;
    }
    bool transient = !status || status == 401 || status >= 500;
    return transient && ++call->failures < MAX_FAILURES ? backoff_ms(call->failures, BACKOFF_MAX_MS) : -1;
}

/* A proxy in front of the API may also answer 404, which must not lose a session. */
static enum error_kind kind_of(int status, const json_t *json) {
    if (status == 404 && value_has_text(json, "kind", "Status") && value_get(value_get(json, "details"), "name"))
        return ERROR_GONE;
    return status == 409 || status == 410 || status == 429 || status >= 500 ? ERROR_TRANSIENT : ERROR_SYSTEM;
}

static void try_call(void *arg, const struct error *closing);

static void on_response(void *arg, struct http_response *response, const struct error *failure) {
    struct kube_call *call = arg;
    call->http = NULL;
    scoped_json json_t *json = failure ? NULL : json_loadb(response->body.data, response->body.len, 0, NULL);
    struct kube_answer answer = {.status = failure ? 0 : response->status, .json = json};
    if (answer.status / 100 == 2 && json_is_object(json)) {
        end_call(call, answer, NULL);
        return;
    }
    int64_t delay_ms = retry_delay_ms(call, response, answer.status);
    if (delay_ms >= 0) {
        call->wait = backend_after(call->kube->site.context, delay_ms, try_call, call);
        return;
    }
    struct error err;
    answer.message = value_get_text(json, "message");
    if (failure)
        error_set(&err, failure->kind == ERROR_TRANSIENT ? ERROR_TRANSIENT : ERROR_SYSTEM, "the API server: %s",
                  failure->message);
    else if (answer.status == 401)
        error_set(&err, ERROR_SYSTEM, "the API server does not accept the credentials of %s",
                  call->kube->access.source);
    else
        error_set(&err, kind_of(answer.status, json), "the API server answered %d: %s", answer.status,
                  answer.message ? answer.message : "that is not an answer of Kubernetes");
    end_call(call, answer, &err);
}

static void try_call(void *arg, const struct error *closing) {
    struct kube_call *call = arg;
    call->wait = NULL;
    if (closing) {
        end_call(call, (struct kube_answer){0}, closing);
        return;
    }
    struct http_request request = {.method = call->method,
                                   .body = call->body,
                                   .body_len = call->body ? strlen(call->body) : 0,
                                   .timeout_ms = call->single_try ? SINGLE_TRY_TIMEOUT_MS : TIMEOUT_MS,
                                   .max_bytes = ANSWER_MAX_BYTES};
    call->http = kube_http(call->kube, call->path, request, on_response, call);
}

struct kube_call *kube_send(struct kube_site *kube, const struct kube_request *request, kube_answered_fn *answered,
                            void *arg) {
    struct kube_call *call = memory_zeroed(sizeof *call);
    *call = (struct kube_call){.kube = kube,
                               .method = text_copy(request->method ? request->method : "GET"),
                               .path = text_copy(request->path),
                               .body = request->body ? must(json_dumps(request->body, JSON_COMPACT)) : NULL,
                               .single_try = request->single_try,
                               .began_ms = clock_steady_ms(),
                               .answered = answered,
                               .arg = arg};
    try_call(call, NULL);
    return call;
}

struct kube_call *kube_get_pod(struct kube_site *kube, const char *id, kube_answered_fn *answered, void *arg) {
    scoped_text char *path = text_format("/pods/%s", id);
    return kube_send(kube, &(struct kube_request){.path = path, .single_try = true}, answered, arg);
}

static void on_deleted(void *deletion, const struct kube_answer *answer, const struct error *err) {
    backend_call_end(deletion, err && err->kind == ERROR_GONE ? NULL : err);
}

void kube_delete_pod(struct kube_site *kube, const char *id, done_fn *done, void *arg) {
    struct backend_call *deletion = backend_call_open(&kube->site, done, arg);
    scoped_text char *path = text_format("/pods/%s?gracePeriodSeconds=%d", id, KUBE_DELETE_GRACE_S);
    kube_send(kube, &(struct kube_request){.method = "DELETE", .path = path}, on_deleted, deletion);
}
