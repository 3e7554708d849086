#include "common/view/view.h"

#include <string.h>

#include "common/base/embedded.h"
#include "common/base/memory.h"
#include "common/net/redis_connection.h"
#include "common/wire/codec.h"

EMBEDDED(lua_view_state);
EMBEDDED(lua_view);

struct view {
    uv_loop_t *loop;
    struct redis_url url;
    SSL_CTX *tls;
    struct redis_connection *connection;
    unsigned attempt;
};

struct view_query {
    view_fn *done; /* NULL once abandoned. */
    void *arg;
};

/* Up to any quote: "unknown command" repeats the password. */
static void take_refusal(const redisReply *reply, struct error *err) {
    error_set(err, ERROR_TRANSIENT, "Redis answered: %.*s", (int)strcspn(reply->str, "`'"), reply->str);
}

static void on_greeted(void *arg, const redisReply *reply, const struct error *err) {
    struct view *view = arg;
    struct error why;
    if (!err && reply->type == REDIS_REPLY_ERROR) {
        take_refusal(reply, &why);
        redis_connection_close(view->connection, &why);
    }
}

static void on_closed(void *arg, const struct error *err) {
    struct view *view = arg;
    view->connection = NULL;
    view->attempt++;
}

static void dial(struct view *view) {
    static const struct redis_connection_hooks hooks = {.closed = on_closed};
    view->connection = redis_connection_open(view->loop, &view->url, view->tls, view->attempt, &hooks, view);
    redis_connection_log_in(view->connection, on_greeted, view);
}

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
    json_array_foreach (value_get(answer, "sessions"), index, session)
        expand(session, "sandbox");
    for (index = 1; index <= 2; index++) {
        json_t *record = value_get(answer, index == 1 ? "job" : "refusal");
        expand(record, "caption");
        json_object_set_new(record, "result", decode_part(reply, index));
    }
    return answer;
}

static void on_reply(void *arg, const redisReply *reply, const struct error *err) {
    struct view_query query = *(struct view_query *)arg;
    free(arg);
    if (!query.done)
        return;
    scoped_json json_t *answer = err ? NULL : assemble(reply);
    struct error why;
    if (err) {
        why = *err;
        error_wrap(&why, "cannot read Redis");
    } else if (reply->type == REDIS_REPLY_ERROR) {
        take_refusal(reply, &why);
    } else {
        error_set(&why, ERROR_TRANSIENT, "Redis's answer is not in the expected form");
    }
    query.done(query.arg, answer, answer ? NULL : &why);
}

/* Takes args. */
static struct view_query *ask(struct view *view, const char *namespace, const char *name, json_t *args, view_fn *done,
                              void *arg) {
    json_object_update_new(args, value_pack("{ssss}", "namespace", namespace, "query", name));
    scoped_buffer struct buffer packed = {0};
    codec_encode(ENCODING_MSGPACK, args, &packed);
    json_decref(args);
    if (!view->connection)
        dial(view);
    struct view_query *query = memory_zeroed(sizeof *query);
    *query = (struct view_query){done, arg};
    scoped_text char *source = text_format("%s%s", lua_view_state, lua_view);
    struct bytes words[] = {redis_word("EVAL"), redis_word(source), redis_word("0"), {packed.data, packed.len}};
    redis_connection_send(view->connection, words, COUNT_OF(words), on_reply, query);
    return query;
}

struct view_query *view_fleet(struct view *view, const char *namespace, view_fn *done, void *arg) {
    return ask(view, namespace, "fleet", must(json_object()), done, arg);
}

struct view_query *view_sessions(struct view *view, const char *namespace, const char *prefix, const char *after,
                                 int limit, view_fn *done, void *arg) {
    after = after && strcmp(after, prefix) >= 0 ? after : "";
    return ask(view, namespace, "sessions", value_pack("{sssssi}", "prefix", prefix, "after", after, "limit", limit),
               done, arg);
}

struct view_query *view_session(struct view *view, const char *namespace, const char *name, view_fn *done, void *arg) {
    return ask(view, namespace, "session", value_pack("{ss}", "name", name), done, arg);
}

struct view_query *view_job(struct view *view, const char *namespace, const char *id, view_fn *done, void *arg) {
    return ask(view, namespace, "job", value_pack("{ss}", "id", id), done, arg);
}

void view_abandon(struct view_query *query) {
    if (query)
        query->done = NULL;
}

struct view *view_open(uv_loop_t *loop, const char *url, struct error *err) {
    struct view *view = memory_zeroed(sizeof *view);
    view->loop = loop;
    if (redis_url_parse(&view->url, url, err) == 0 &&
        (!view->url.tls || (view->tls = redis_tls_context(&view->url, err))))
        return view;
    error_wrap(err, "--redis");
    view_close(view);
    return NULL;
}

void view_close(struct view *view) {
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "the program is stopping");
    while (view->connection) /* A callback may ask again. */
        redis_connection_close(view->connection, &why);
    SSL_CTX_free(view->tls);
    redis_url_clear(&view->url);
    free(view);
}
