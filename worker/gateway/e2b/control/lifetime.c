/* The routes that move a sandbox's deadline, and pause, resume and kill it. Each looks the sandbox up first, because a
 * job for a name that has no session would leave that name marked as lost. */
#include <string.h>

#include "worker/gateway/e2b/routes.h"

#define SECONDS_MAX 1000000000
#define AT_ONCE_S 0.001 /* A deadline of 0 would be none. */
#define REFRESH_LEAST_S 15

bool e2b_take_id(struct request *request) {
    bool is_valid = e2b_id_is_valid(request->name);
    if (is_valid)
        memcpy(request->e2b->id, request->name, E2B_ID_SIZE);
    else
        e2b_fail_missing(request);
    return is_valid;
}

bool e2b_read_seconds(struct request *request, const json_t *body, const char *field, int64_t otherwise,
                      double *seconds) {
    const json_t *value = value_get(body, field);
    *seconds = !value ? (double)otherwise : json_is_number(value) ? json_number_value(value) : -1;
    if (*seconds < 0 || *seconds > SECONDS_MAX) {
        exchange_fail(request->exchange, 400, "BadRequest", "%s: must be a number of seconds, from 0 to %d", field,
                      SECONDS_MAX);
        return false;
    }
    *seconds = *seconds < AT_ONCE_S ? AT_ONCE_S : *seconds;
    return true;
}

static void on_body(struct request *request, json_t *body) {
    e2b_find(request, request->e2b->on_session);
}

void e2b_read_and_find(struct request *request, e2b_json_fn *on_session) {
    request->e2b->on_session = on_session;
    if (e2b_take_id(request))
        e2b_read(request, on_body);
}

static void on_done(struct request *request, const struct client_reply *result) {
    if (!e2b_refuse_failure(request, result))
        exchange_respond(request->exchange, 204, NULL, "", 0);
}

static json_t *deadline_job(const char *op, double seconds, bool extend_only) {
    return value_pack("{sssfsb}", "op", op, "deadline_s", seconds, "extend_only", extend_only);
}

static void set_timeout(struct request *request, json_t *session) {
    double seconds;
    if (e2b_read_seconds(request, request->kept, "timeout", -1, &seconds))
        e2b_submit(request, deadline_job("update", seconds, false), on_done);
}

void e2b_route_set_timeout(struct request *request) {
    e2b_read_and_find(request, set_timeout);
}

static void refresh(struct request *request, json_t *session) {
    double seconds;
    if (e2b_read_seconds(request, request->kept, "duration", 0, &seconds))
        e2b_submit(request, deadline_job("update", seconds < REFRESH_LEAST_S ? REFRESH_LEAST_S : seconds, true),
                   on_done);
}

void e2b_route_refresh(struct request *request) {
    e2b_read_and_find(request, refresh);
}

void e2b_fail_paused(struct request *request) {
    exchange_fail(request->exchange, 409, "Conflict", "the sandbox is paused");
}

/* A checkpoint always brings back the interpreters' variables, and a snapshot all of the memory. */
static bool refuse_without_memory(struct request *request, const char *action) {
    bool is_refused = json_is_false(value_get(request->kept, "memory"));
    if (is_refused)
        exchange_fail(request->exchange, 501, "NotOffered", "sandfleet does not offer %s without memory", action);
    return is_refused;
}

static void suspend(struct request *request, json_t *session) {
    if (refuse_without_memory(request, "a pause"))
        return;
    request->e2b->on_paused = e2b_fail_paused;
    e2b_submit(request, value_pack("{ss}", "op", "suspend"), on_done);
}

void e2b_route_pause(struct request *request) {
    e2b_read_and_find(request, suspend);
}

static void on_connected(struct request *request, const struct client_reply *result) {
    if (e2b_refuse_failure(request, result))
        return;
    scoped_json json_t *sandbox = e2b_describe_access(request, request->e2b->id, request->e2b->state);
    request_send(request, value_has_text(request->e2b->job, "op", "open") ? 201 : 200, sandbox);
}

static void resume(struct request *request) {
    if (refuse_without_memory(request, "a resume"))
        return;
    json_t *job = deadline_job("open", json_number_value(value_get(request->e2b->job, "deadline_s")), true);
    json_object_set_new(job, "if_suspended", json_string("restore"));
    e2b_submit(request, job, on_connected);
}

static void extend_or_resume(struct request *request, json_t *session) {
    double seconds;
    request->e2b->state = text_copy(e2b_template_of(session));
    request->e2b->free_state = free;
    request->e2b->on_paused = resume;
    if (value_get(request->kept, "cpuCount") || value_get(request->kept, "memoryMB"))
        exchange_fail(request->exchange, 501, "NotOffered", "sandfleet does not offer changes to a sandbox's size");
    else if (e2b_read_seconds(request, request->kept, "timeout", E2B_DEFAULT_TIMEOUT_S, &seconds))
        e2b_submit(request, deadline_job("update", seconds, true), on_connected);
}

void e2b_route_connect(struct request *request) {
    e2b_read_and_find(request, extend_or_resume);
}

/* `close` waits its turn. A deadline that has passed stops the cells that it would wait for. */
static void close_session(struct request *request, json_t *session) {
    if (value_has_text(session, "state", "busy")) {
        json_t *job = deadline_job("update", AT_ONCE_S, false);
        json_object_set_new(job, "on_deadline", json_string("close"));
        e2b_send_and_forget(request, job);
    }
    e2b_submit(request, value_pack("{sssbss}", "op", "close", "continues", false, "if_suspended", "restore"), on_done);
}

void e2b_route_kill(struct request *request) {
    if (e2b_take_id(request))
        e2b_find(request, close_session);
}

static void report_health(struct request *request, json_t *session) {
    if (e2b_is_paused(session)) /* The `open` job fails, unless the sandbox is set to resume by itself. */
        e2b_submit(request, value_pack("{ss}", "op", "open"), on_done);
    else
        exchange_respond(request->exchange, 204, NULL, "", 0);
}

void e2b_route_health(struct request *request) {
    e2b_find(request, report_health);
}
