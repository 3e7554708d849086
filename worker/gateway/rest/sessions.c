/* The routes that create, list, show, change and delete sessions. Listing and showing read Redis, so they neither wait
 * for a job nor keep a session alive. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/gateway/request.h"
#include "worker/gateway/scope.h"

#define PAGE_DEFAULT 100
#define PAGE_MAX 1000
#define CHANGES "labels, deadline_s, extend_only, on_deadline"

static void on_opened(struct request *request, const struct client_reply *result) {
    if (request_refuse_failure(request, result))
        return;
    scoped_buffer struct buffer place = {0};
    buffer_printf(&place, "/v1/sessions/");
    httpd_escape(&place, value_get_text(result->body, "session"));
    exchange_add_header(request->exchange, "Location", place.data);
    request_send_result(request, value_has_text(result->body, "session_state", "new") ? 201 : 200, result);
}

/* `known` has the form "a, b, c". */
static bool check_fields(struct request *request, json_t *body, const char *known) {
    scoped_text char *framed = text_format(" %s,", known);
    const char *field;
    json_t *value;
    json_object_foreach (body, field, value) {
        scoped_text char *word = text_format(" %s,", field);
        if (strchr(field, ',') || !strstr(framed, word)) {
            exchange_fail(request->exchange, 400, "BadRequest", "%.128s: the fields are %s", field, known);
            return false;
        }
    }
    return true;
}

static void create(struct request *request, json_t *body) {
    if (!check_fields(request, body, "session, sandbox, if_lost, " CHANGES))
        return;
    if (!value_get(body, "session")) {
        char name[33];
        random_hex(name, sizeof name - 1);
        json_object_set_new(body, "session", json_string(name));
    }
    json_object_set_new(body, "op", json_string("open"));
    request_submit(request, json_incref(body), on_opened);
}

void route_create_session(struct request *request) {
    request_read(request, create);
}

static void update(struct request *request, json_t *body) {
    if (!check_fields(request, body, CHANGES))
        return;
    json_object_update_new(body, value_pack("{ssss}", "op", "update", "session", request->name));
    request_submit(request, json_incref(body), request_send_nothing);
}

void route_update_session(struct request *request) {
    request_read(request, update);
}

void route_suspend_session(struct request *request) {
    request_submit(request, value_pack("{ssss}", "op", "suspend", "session", request->name), request_send_nothing);
}

void route_delete_session(struct request *request) {
    request_submit(request, value_pack("{ssss}", "op", "close", "session", request->name), request_send_nothing);
}

static void format_times(json_t *session) {
    static const char *const times[] = {"idle_at", "created_at", "deadline_at", "suspended_at"};
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        char text[CLOCK_TEXT_SIZE];
        clock_format(text, (int64_t)json_number_value(value_get(session, times[i])));
        if (value_get(session, times[i]))
            json_object_set_new(session, times[i], json_string(text));
    }
}

/* Never returns NULL. Leaves out other users' sessions, since a Kafka client can create one under any user's prefix. */
static json_t *present(const struct request *request, const json_t *answer) {
    json_t *sessions = must(json_array()), *session;
    size_t i;
    json_array_foreach (value_get(answer, "sessions"), i, session) {
        if (*request->identity->user && !value_has_text(session, "user", request->identity->user))
            continue;
        scope_strip_field(request->identity, session, "session");
        scope_strip_field(request->identity, session, "job");
        format_times(session);
        json_array_append(sessions, session);
    }
    return sessions;
}

static void on_session(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    scoped_json json_t *sessions = present(request, answer);
    if (json_array_size(sessions))
        request_send(request, 200, json_array_get(sessions, 0));
    else
        exchange_fail(request->exchange, 404, "SessionUnknown", "there is no such session");
}

void route_get_session(struct request *request) {
    scoped_text char *name = scope_session(request->identity, request->name);
    if (request_needs_redis(request))
        request->query =
            view_session(request->gateway->dispatcher->view, request->identity->namespace, name, on_session, request);
}

static void on_page(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    scope_strip_field(request->identity, answer, "next");
    scoped_json json_t *page =
        value_pack("{sosO?}", "sessions", present(request, answer), "next", value_get(answer, "next"));
    request_send(request, 200, page);
}

/* Each `label=NAME=VALUE` of the query. NULL if it has answered with an error. */
static json_t *read_labels(struct request *request) {
    static const char key[] = "label=";
    scoped_json json_t *labels = must(json_object());
    for (const char *at = exchange_whole_query(request->exchange); *at; at += strcspn(at, "&")) {
        if (strncmp(++at, key, strlen(key)) != 0)
            continue;
        scoped_text char *pair = httpd_unescape(at + strlen(key), strcspn(at, "&") - strlen(key));
        const char *equals = pair ? strchr(pair, '=') : NULL;
        if (!equals || json_object_size(labels) == LABELS_MAX_COUNT) {
            exchange_fail(request->exchange, 400, "BadRequest", "label: must be NAME=VALUE in UTF-8, at most %d times",
                          LABELS_MAX_COUNT);
            return NULL;
        }
        json_object_setn_new(labels, pair, (size_t)(equals - pair), json_string(equals + 1));
    }
    return json_incref(labels);
}

void route_list_sessions(struct request *request) {
    double limit = PAGE_DEFAULT;
    scoped_text char *after = NULL;
    if (!request_query_number(request, "limit", 1, PAGE_MAX, &limit) || !request_query_text(request, "after", &after) ||
        (after && !request_check_name(request, "after", after)) || !request_needs_redis(request))
        return;
    if (limit != (int)limit) {
        exchange_fail(request->exchange, 400, "BadRequest", "limit: must be a whole number");
        return;
    }
    scoped_json json_t *labels = read_labels(request);
    if (!labels)
        return;
    scoped_text char *prefix = scope_session(request->identity, "");
    scoped_text char *from = after ? scope_session(request->identity, after) : NULL;
    struct session_filter filter = {.prefix = prefix,
                                    .after = from,
                                    .limit = (int)limit,
                                    .labels = labels,
                                    .user = *request->identity->user ? request->identity->user : NULL};
    request->query =
        view_sessions(request->gateway->dispatcher->view, request->identity->namespace, &filter, on_page, request);
}
