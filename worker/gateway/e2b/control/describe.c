/* The routes that show and list sandboxes, from what Redis knows of their sessions, and a sandbox's form in answers. */
#include <math.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "worker/gateway/e2b/routes.h"
#include "worker/gateway/scope.h"

#define ENVD_VERSION "0.6.4" /* The SDKs use every feature that the gateway has from this version on. */
#define PAGE_MAX 100
#define QUERIES_MAX 20 /* Redis queries for one page. Each scans some thousands of names. */

/* The SDKs put E2B's own domain in place of a missing one, and would send the tokens there. */
static char *domain_of(const struct request *request) {
    const char *host = exchange_header(request->exchange, "Host"), *domain = host ? text_after(host, "api.") : NULL;
    char *authority = browser_ports_authority(request);
    return authority ? authority : text_copy(domain ? domain : "sandfleet.invalid");
}

const char *e2b_template_of(const json_t *session) {
    const char *template = value_get_text(value_get(session, "labels"), E2B_LABEL_TEMPLATE);
    return template ? template : "";
}

static json_t *describe_briefly(const char *id, const char *template) {
    return value_pack("{ssssssssss}", "sandboxID", id, "templateID", template, "alias", template, "clientID",
                      "sandfleet", "envdVersion", ENVD_VERSION);
}

json_t *e2b_describe_access(const struct request *request, const char *id, const char *template) {
    char access[E2B_TOKEN_SIZE], traffic[E2B_TOKEN_SIZE];
    e2b_token_make(access, E2B_ACCESS_TOKEN, request->identity, id);
    e2b_token_make(traffic, E2B_TRAFFIC_TOKEN, request->identity, id);
    scoped_text char *domain = domain_of(request);
    json_t *sandbox = describe_briefly(id, template);
    json_object_update_new(sandbox, value_pack("{ssssso}", "envdAccessToken", access, "trafficAccessToken", traffic,
                                               "domain", value_text(domain, strlen(domain))));
    return sandbox;
}

static int64_t time_ms(const json_t *session, const char *field) {
    return (int64_t)json_number_value(value_get(session, field));
}

static json_t *time_text(int64_t wall_ms) {
    char text[CLOCK_TEXT_SIZE];
    clock_format(text, wall_ms);
    return must(json_string(text));
}

static int64_t end_ms(const json_t *session) {
    static const char *const fields[] = {"deadline_at", "suspended_at", "idle_at"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (value_get(session, fields[i]))
            return time_ms(session, fields[i]);
    return clock_wall_ms();
}

/* Takes `sandbox`, and adds what a list's item has. */
static json_t *with_state(json_t *sandbox, const json_t *session) {
    const json_t *options = value_get(session, "sandbox");
    json_t *metadata = must(json_object()), *value;
    const char *name;
    json_object_foreach (value_get(session, "labels"), name, value)
        if (!text_after(name, E2B_LABEL_PREFIX))
            json_object_set(metadata, name, value);
    json_object_update_new(
        sandbox, value_pack("{sososs sIsIsI so snsn}", "startedAt", time_text(time_ms(session, "created_at")), "endAt",
                            time_text(end_ms(session)), "state", e2b_is_paused(session) ? "paused" : "running",
                            "cpuCount", (json_int_t)ceil(json_number_value(value_get(options, "cpus"))), "memoryMB",
                            (json_int_t)value_get_int(options, "memory_mb", 0), "diskSizeMB",
                            (json_int_t)value_get_int(options, "disk_mb", 0), "metadata", metadata,
                            "pausedRetentionSeconds", "expiresAt"));
    return sandbox;
}

static void show(struct request *request, json_t *session) {
    const char *id = request->e2b->id;
    const json_t *options = value_get(session, "sandbox");
    bool has_network = value_get_flag(options, "network");
    json_t *sandbox = with_state(e2b_describe_access(request, id, e2b_template_of(session)), session);
    json_object_update_new(
        sandbox, value_pack("{sb s{sbsO*so*} s{sssb}}", "allowInternetAccess", has_network, "network",
                            "allowPublicTraffic", e2b_id_is_public(id), "allowOut", value_get(options, "hosts"),
                            "denyOut", has_network ? NULL : value_pack("[s]", "0.0.0.0/0"), "lifecycle", "onTimeout",
                            value_has_text(session, "on_deadline", "suspend") ? "pause" : "kill", "autoResume",
                            value_get(value_get(session, "labels"), E2B_LABEL_AUTO_RESUME) != NULL));
    e2b_answer(request, sandbox);
}

void e2b_route_get(struct request *request) {
    if (e2b_take_id(request))
        e2b_find(request, show);
}

struct listing {
    struct session_filter filter;
    char *prefix;
    json_t *labels, *sandboxes;
    int64_t started_after_ms;
    int queries;
};

static void free_listing(void *state) {
    struct listing *listing = state;
    free(listing->prefix);
    json_decref(listing->labels);
    json_decref(listing->sandboxes);
    free(listing);
}

/* The Python SDK encodes a name or a value twice within the parameter, the first time as a path and then as a form. */
static char *unescape_twice(const char *text, size_t len) {
    scoped_text char *spaced = memory_copy(text, len);
    for (char *plus = strchr(spaced, '+'); plus; plus = strchr(plus, '+'))
        *plus = ' ';
    scoped_text char *once = httpd_unescape(spaced, len);
    return once ? httpd_unescape(once, strlen(once)) : NULL;
}

bool e2b_metadata_read(json_t *labels, const char *query) {
    for (size_t len; *query; query += len + (query[len] == '&')) {
        len = strcspn(query, "&");
        size_t name_len = strcspn(query, "=&");
        if (name_len == len)
            return false;
        scoped_text char *name = unescape_twice(query, name_len);
        scoped_text char *value = unescape_twice(query + name_len + 1, len - name_len - 1);
        if (!name || !value)
            return false;
        json_object_set_new(labels, name, json_string(value));
    }
    return true;
}

static bool is_one_of(const char *text, const char *choices) {
    scoped_text char *wanted = text_format(" %s ", text);
    return !strchr(text, ' ') && strstr(choices, wanted);
}

/* The reason, if the query is not valid. */
static const char *read_filter(struct listing *listing, const char *metadata, const char *state, const char *order,
                               const char *started_after) {
    if (metadata && !e2b_metadata_read(listing->labels, metadata))
        return "metadata: must be NAME=VALUE&..., in UTF-8";
    if (state && !is_one_of(state, " running paused running,paused paused,running "))
        return "state: must be running, paused or both";
    if (order && !is_one_of(order, " asc desc "))
        return "order: must be asc or desc";
    if (started_after && !clock_parse(started_after, &listing->started_after_ms))
        return "startedAfter: must be a time in RFC 3339";
    if (state && !strchr(state, ','))
        listing->filter.which = strcmp(state, "paused") == 0 ? SESSIONS_SUSPENDED : SESSIONS_ACTIVE;
    listing->filter.descending = !order || strcmp(order, "desc") == 0;
    return NULL;
}

static view_fn on_page;

static void ask_for_page(struct request *request, const char *after) {
    struct listing *listing = request->e2b->state;
    struct session_filter filter = listing->filter;
    filter.after = after;
    filter.limit -= (int)json_array_size(listing->sandboxes);
    request->query =
        view_sessions(request->gateway->dispatcher->view, request->identity->namespace, &filter, on_page, request);
}

static void on_page(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    struct listing *listing = request->e2b->state;
    if (!request_redis_answered(request, err))
        return;
    size_t i;
    json_t *session;
    json_array_foreach (value_get(answer, "sessions"), i, session) {
        scope_strip_field(request->identity, session, "session");
        const char *id = value_get_text(session, "session");
        if (id && e2b_id_is_valid(id) && e2b_is_owned(request->identity, session) &&
            time_ms(session, "created_at") >= listing->started_after_ms)
            json_array_append_new(listing->sandboxes,
                                  with_state(describe_briefly(id, e2b_template_of(session)), session));
    }
    if (value_get(answer, "next") && (int)json_array_size(listing->sandboxes) < listing->filter.limit &&
        ++listing->queries < QUERIES_MAX) {
        ask_for_page(request, value_get_text(answer, "next"));
        return;
    }
    scope_strip_field(request->identity, answer, "next");
    if (value_get(answer, "next"))
        exchange_add_header(request->exchange, "X-Next-Token", value_get_text(answer, "next"));
    request_send(request, 200, listing->sandboxes);
}

/* Some SDKs repeat `state` instead of joining its values. */
static bool repeats_state(const struct request *request) {
    const char *query = exchange_whole_query(request->exchange);
    return strstr(query, "state=running") && strstr(query, "state=paused");
}

void e2b_route_list(struct request *request) {
    double limit = PAGE_MAX;
    scoped_text char *metadata = NULL;
    scoped_text char *state = NULL;
    scoped_text char *order = NULL;
    scoped_text char *started_after = NULL;
    scoped_text char *template = NULL;
    scoped_text char *token = NULL;
    if (!request_query_number(request, "limit", 1, PAGE_MAX, &limit) ||
        !request_query_text(request, "metadata", &metadata) || !request_query_text(request, "state", &state) ||
        !request_query_text(request, "order", &order) || !request_query_text(request, "startedAfter", &started_after) ||
        !request_query_text(request, "template", &template) || !request_query_text(request, "nextToken", &token) ||
        (token && !request_check_name(request, "nextToken", token)) || !request_needs_redis(request))
        return;
    struct listing *listing = request->e2b->state = memory_zeroed(sizeof *listing);
    request->e2b->free_state = free_listing;
    listing->prefix = scope_session(request->identity, E2B_ID_PREFIX);
    listing->labels = value_pack("{ss*}", E2B_LABEL_TEMPLATE, template);
    listing->sandboxes = must(json_array());
    listing->filter =
        (struct session_filter){.prefix = listing->prefix, .limit = (int)limit, .labels = listing->labels};
    const char *problem =
        token && !text_after(token, E2B_ID_PREFIX)
            ? "nextToken: must be as it came"
            : read_filter(listing, metadata, repeats_state(request) ? NULL : state, order, started_after);
    scoped_text char *after = token ? scope_session(request->identity, token) : NULL;
    if (problem)
        exchange_fail(request->exchange, 400, "BadRequest", "%s", problem);
    else
        ask_for_page(request, after);
}
