/* The API's calls on one existing sandbox: describe it, extend its timeout and kill it. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/sandbox/e2b/e2b.h"

struct extension {
    struct e2b_site *e2b;
    char *handle;
    e2b_extended_fn *done;
    void *arg;
};

struct killing {
    done_fn *done;
    void *arg;
};

int e2b_envd_read(struct e2b_envd *envd, const struct e2b_site *e2b, const json_t *sandbox, struct error *err) {
    const char *handle = value_get_text(sandbox, "sandboxID"), *token = value_get_text(sandbox, "envdAccessToken");
    scoped_text char *url = e2b_envd_url(&e2b->account, handle, value_get_text(sandbox, "domain"));
    if (!url || strlen(url) >= sizeof envd->url)
        return error_set(err, ERROR_TRANSIENT, "the API's answer has no usable sandboxID and domain");
    if (!token || !*token || strlen(token) >= sizeof envd->token)
        return error_set(err, ERROR_SYSTEM, "the sandbox has no access token, so anyone who knew its id could use it");
    snprintf(envd->handle, sizeof envd->handle, "%s", handle);
    snprintf(envd->url, sizeof envd->url, "%s", url);
    snprintf(envd->token, sizeof envd->token, "%s", token);
    return 0;
}

static struct e2b_call *send_about(struct e2b_site *e2b, const char *handle, struct e2b_request request,
                                   e2b_answered_fn *done, void *arg) {
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "/sandboxes/");
    http_escape(&path, handle, NULL);
    buffer_printf(&path, "%s", request.path ? request.path : "");
    request.path = path.data;
    return e2b_send(e2b, &request, done, arg);
}

struct e2b_call *e2b_describe(struct e2b_site *e2b, const char *handle, bool single_try, e2b_answered_fn *done,
                              void *arg) {
    return send_about(e2b, handle, (struct e2b_request){.method = "GET", .single_try = single_try}, done, arg);
}

struct e2b_call *e2b_refresh(struct e2b_site *e2b, const char *handle, e2b_answered_fn *done, void *arg) {
    scoped_json json_t *body = value_pack("{si}", "duration", 0);
    struct e2b_request request = {.method = "POST", .path = "/refreshes", .json = body, .single_try = true};
    return send_about(e2b, handle, request, done, arg);
}

static void end_extension(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct extension *extension = arg;
    const char *end_at = value_get_text(answer->json, "endAt");
    int64_t end_ms = 0;
    struct error unreadable;
    if (!err && !(end_at && clock_parse(end_at, &end_ms))) {
        error_set(&unreadable, ERROR_TRANSIENT, "the API's answer has no readable endAt");
        err = &unreadable;
    }
    extension->done(extension->arg, answer->json, end_ms - clock_wall_ms(), err);
    free(extension->handle);
    free(extension);
}

/* A paused sandbox refuses with 404 too, so only its description can say that it is gone. */
static void on_timeout_set(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct extension *extension = arg;
    if (err && err->kind != ERROR_GONE)
        end_extension(extension, answer, err);
    else
        e2b_describe(extension->e2b, extension->handle, false, end_extension, extension);
}

void e2b_extend(struct e2b_site *e2b, const char *handle, int64_t lifetime_ms, e2b_extended_fn *done, void *arg) {
    struct extension *extension = memory_zeroed(sizeof *extension);
    *extension = (struct extension){e2b, text_copy(handle), done, arg};
    int64_t seconds = lifetime_ms / 1000 + 1;
    scoped_json json_t *body = value_pack("{si}", "timeout", seconds < INT32_MAX ? (int)seconds : INT32_MAX);
    struct e2b_request request = {.method = "POST", .path = "/timeout", .json = body};
    send_about(e2b, handle, request, on_timeout_set, extension);
}

static void on_killed(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct killing *killing = arg;
    killing->done(killing->arg, err && err->kind != ERROR_GONE ? err : NULL);
    free(killing);
}

void e2b_kill(struct e2b_site *e2b, const char *handle, done_fn *done, void *arg) {
    struct killing *killing = memory_zeroed(sizeof *killing);
    *killing = (struct killing){done, arg};
    send_about(e2b, handle, (struct e2b_request){.method = "DELETE"}, on_killed, killing);
}
