#include "common/view/view.h"

#include <string.h>
#include <utlist.h>

#include "common/base/embedded.h"
#include "common/base/memory.h"
#include "common/net/redis/primary.h"
#include "common/net/redis/reply.h"
#include "common/wire/codec.h"

EMBEDDED(lua_view_state);
EMBEDDED(lua_view);

#define DEADLINE_MS 6000 /* Just after a silent connection has given its own reason. */

/* The connection for one namespace. */
struct route {
    struct view *view;
    char *namespace;
    struct redis_primary *primary;
    struct error fault; /* The last since it was up. */
    struct route *next;
};

struct view_query {
    struct route *route;
    struct buffer packed;
    view_fn *done; /* NULL once abandoned or answered. */
    void *arg;
    uint64_t deadline_ms;
    bool sent;
    struct view_query *prev, *next;
};

struct view {
    struct redis_servers *servers;
    struct route *routes;
    struct view_query *queries; /* Oldest first. */
    uv_timer_t timer;
    bool closed;
};

static json_t *decode_part(const redisReply *reply, size_t index) {
    const redisReply *part = reply->type == REDIS_REPLY_ARRAY && index < reply->elements ? reply->element[index] : NULL;
    return part && part->type == REDIS_REPLY_STRING
               ? codec_decode(ENCODING_MSGPACK, part->str, part->len, &(struct error){0})
               : NULL;
}

/* Replaces a member that is JSON text by its value. */
static void expand(json_t *map, const char *key) {
    const char *text = value_get_text(map, key);
    json_t *value = text ? codec_decode(ENCODING_JSON, text, strlen(text), &(struct error){0}) : NULL;
    if (json_object_set_new(map, key, value) < 0)
        json_object_del(map, key);
}

static json_t *assemble(const redisReply *reply) {
    json_t *answer = decode_part(reply, 0), *session;
    size_t index;
    json_array_foreach (value_get(answer, "sessions"), index, session) {
        expand(session, "sandbox");
        expand(session, "labels");
    }
    for (index = 1; index <= 2; index++) {
        json_t *record = value_get(answer, index == 1 ? "job" : "refusal");
        expand(record, "caption");
        json_object_set_new(record, "result", decode_part(reply, index));
    }
    return answer;
}

/* A query that has been sent stays in the list until its reply comes. */
static void conclude(struct view_query *query, json_t *answer, const struct error *err) {
    view_fn *done = query->done;
    void *arg = query->arg;
    query->done = NULL;
    if (!query->sent) {
        DL_DELETE(query->route->view->queries, query);
        buffer_free(&query->packed);
        free(query);
    }
    if (done)
        done(arg, answer, err);
}

static void fail(struct view_query *query, const struct error *err) {
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "cannot read Redis: %s", err->message);
    conclude(query, NULL, &why);
}

/* A query is safe to repeat, so it can wait out a failover or a moving slot, and be sent again. */
static bool may_try_again(const struct view *view, const struct error *err) {
    return !view->closed && err->kind != ERROR_INVALID && redis_servers_mode(view->servers) != REDIS_SINGLE;
}

static void on_reply(void *arg, const redisReply *reply, const struct error *err) {
    struct view_query *query = arg;
    const struct route *route = query->route;
    struct error why;
    if (!err && redis_primary_check(route->primary, reply, &why) < 0)
        err = &why;
    query->sent = false;
    if (err) {
        if (!query->done || !may_try_again(route->view, err))
            fail(query, err);
        return;
    }
    scoped_json json_t *answer = query->done ? assemble(reply) : NULL;
    if (reply->type == REDIS_REPLY_ERROR)
        redis_read_refusal(reply, &why);
    else
        error_set(&why, ERROR_TRANSIENT, "Redis's answer is not in the expected form");
    why.kind = ERROR_TRANSIENT;
    conclude(query, answer, answer ? NULL : &why);
}

static void send_query(struct view_query *query) {
    const struct redis_primary *primary = query->route->primary;
    scoped_text char *source = text_format("%s%s", lua_view_state, lua_view);
    struct bytes words[3 + REDIS_KEY_WORDS] = {redis_word("EVAL"), redis_word(source)};
    redis_primary_declare_keys(primary, words + 2);
    words[2 + REDIS_KEY_WORDS] = (struct bytes){query->packed.data, query->packed.len};
    query->sent = true;
    redis_connection_send(redis_primary_connection(primary), words, COUNT_OF(words), on_reply, query);
}

static void on_timer(uv_timer_t *timer);

static bool is_open(const struct view_query *query) {
    return query->done || !query->sent;
}

static void set_timer(struct view *view) {
    const struct view_query *query;
    uint64_t soonest_ms = UINT64_MAX, now_ms = uv_now(view->timer.loop);
    DL_FOREACH (view->queries, query)
        if (is_open(query) && query->deadline_ms < soonest_ms)
            soonest_ms = query->deadline_ms;
    if (soonest_ms != UINT64_MAX && !view->closed)
        uv_timer_start(&view->timer, on_timer, soonest_ms > now_ms ? soonest_ms - now_ms : 0, 0);
}

/* It looks from the start each time, because a callback may change the list. */
static void on_timer(uv_timer_t *timer) {
    struct view *view = timer->data;
    for (struct view_query *query = view->queries; query;) {
        const struct error *fault = &query->route->fault;
        bool overdue = is_open(query) && query->deadline_ms <= uv_now(timer->loop);
        if (overdue)
            fail(query, fault->kind ? fault : &(struct error){ERROR_TRANSIENT, "no answer in time"});
        query = overdue ? view->queries : query->next;
    }
    set_timer(view);
}

static void on_up(void *arg) {
    struct route *route = arg;
    struct view_query *query;
    route->fault.kind = 0;
    DL_FOREACH (route->view->queries, query)
        if (query->route == route && query->done)
            send_query(query);
}

static void on_down(void *arg, const struct error *err) {
    struct route *route = arg;
    struct view_query *query;
    route->fault = *err;
    if (may_try_again(route->view, err))
        return;
    DL_FOREACH (route->view->queries, query)
        if (query->route == route)
            query->deadline_ms = 0;
    set_timer(route->view);
}

static struct route *route_of(struct view *view, const char *namespace) {
    static const struct redis_primary_hooks hooks = {.up = on_up, .down = on_down};
    struct route *route;
    LL_FOREACH (view->routes, route)
        if (strcmp(route->namespace, namespace) == 0)
            return route;
    route = memory_zeroed(sizeof *route);
    *route = (struct route){.view = view, .namespace = text_copy(namespace)};
    route->primary = view->closed ? NULL : redis_primary_open(view->servers, namespace, &hooks, route);
    LL_PREPEND(view->routes, route);
    return route;
}

/* Takes args. */
static struct view_query *ask(struct view *view, const char *namespace, const char *name, json_t *args, view_fn *done,
                              void *arg) {
    struct view_query *query = memory_zeroed(sizeof *query);
    uv_update_time(view->timer.loop); /* A command may have done other things since the loop last ran. */
    *query = (struct view_query){.route = route_of(view, namespace),
                                 .done = done,
                                 .arg = arg,
                                 .deadline_ms = uv_now(view->timer.loop) + DEADLINE_MS};
    json_object_update_new(args, value_pack("{ssss}", "namespace", namespace, "query", name));
    codec_encode(ENCODING_MSGPACK, args, &query->packed);
    json_decref(args);
    DL_APPEND(view->queries, query);
    if (view->closed)
        return query;
    if (!uv_is_active((uv_handle_t *)&view->timer))
        set_timer(view);
    if (redis_primary_connection(query->route->primary))
        send_query(query);
    else if (redis_servers_mode(view->servers) == REDIS_SINGLE)
        redis_primary_retry_now(query->route->primary);
    return query;
}

struct view_query *view_fleet(struct view *view, const char *namespace, view_fn *done, void *arg) {
    return ask(view, namespace, "fleet", must(json_object()), done, arg);
}

struct view_query *view_sessions(struct view *view, const char *namespace, const struct session_filter *filter,
                                 view_fn *done, void *arg) {
    const char *prefix = filter->prefix ? filter->prefix : "";
    int order = filter->after ? strncmp(filter->after, prefix, strlen(prefix)) : 0;
    const char *after = (filter->descending ? order > 0 : order < 0) ? NULL : filter->after;
    json_t *args = value_pack("{ssss*sisO*ss*so*sb}", "prefix", prefix, "after", after, "limit", filter->limit,
                              "labels", filter->labels, "user", filter->user, "suspended",
                              filter->which ? json_boolean(filter->which == SESSIONS_SUSPENDED) : NULL, "descending",
                              filter->descending);
    return ask(view, namespace, "sessions", args, done, arg);
}

struct view_query *view_session(struct view *view, const char *namespace, const char *name, view_fn *done, void *arg) {
    return ask(view, namespace, "session", value_pack("{ss}", "name", name), done, arg);
}

struct view_query *view_job(struct view *view, const char *namespace, const char *id, view_fn *done, void *arg) {
    return ask(view, namespace, "job", value_pack("{ss}", "id", id), done, arg);
}

struct view_query *view_ticket(struct view *view, const char *namespace, json_t *wanted, view_fn *done, void *arg) {
    return ask(view, namespace, "ticket", wanted, done, arg);
}

void view_abandon(struct view_query *query) {
    if (query)
        query->done = NULL;
}

struct view *view_open(uv_loop_t *loop, const char *url, struct error *err) {
    struct redis_servers *servers = redis_servers_open(loop, url, err);
    if (!servers)
        return NULL;
    struct view *view = memory_zeroed(sizeof *view);
    view->servers = servers;
    uv_timer_init(loop, &view->timer);
    view->timer.data = view;
    return view;
}

static void on_timer_closed(uv_handle_t *timer) {
    struct view *view = timer->data;
    struct route *route, *next;
    LL_FOREACH_SAFE (view->routes, route, next) {
        free(route->namespace);
        free(route);
    }
    free(view);
}

void view_close(struct view *view) {
    static const struct error why = {ERROR_TRANSIENT, "the program is stopping"};
    struct route *route;
    view->closed = true;
    LL_FOREACH (view->routes, route)
        redis_primary_close(route->primary, &why);
    /* A callback may ask again. A query that is still sent belongs to a connection whose own callback called this. */
    for (struct view_query *query = view->queries; query;) {
        bool open = is_open(query);
        if (open)
            fail(query, &why);
        query = open ? view->queries : query->next;
    }
    redis_servers_close(view->servers);
    uv_close((uv_handle_t *)&view->timer, on_timer_closed);
}
