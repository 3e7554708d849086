/* The doctor's checks of Redis: that a worker can use it, and that it will not evict or forget what it is given.
 * They read INFO, because managed servers often refuse CONFIG. */
#include <string.h>

#include "common/base/memory.h"
#include "common/view/view.h"
#include "worker/cli/answer.h"
#include "worker/cli/doctor/doctor.h"
#include "worker/fleet/redis/connection.h"
#include "worker/fleet/redis/mail.h"

#define URL_REMEDY "check --redis, its user and password, and that the server is up"
#define FULL_PERCENT 90

static void on_up(void *answer) {
    answer_done(answer, NULL);
}

static void on_mail(void *answer, const char *channel, struct bytes message) {}

/* Connects as a worker does, which loads its scripts and subscribes to its channels. */
static int connect_as_worker(struct doctor *doctor, struct error *err) {
    static const struct redis_hooks hooks = {.up = on_up, .down = answer_done, .mail = on_mail};
    __attribute__((cleanup(text_list_free))) struct text_list channels = {0};
    mail_channels(doctor->settings, "doctor", &channels);
    struct answer answer = {0};
    struct redis *redis = redis_open(doctor->loop, doctor->settings->redis, &channels, &hooks, &answer, err);
    bool up = redis && answer_await(&answer, doctor->loop, err);
    if (redis)
        redis_close(redis);
    return up ? 0 : -1;
}

static void on_info(void *answer, const redisReply *reply, const struct error *err) {
    struct error refusal;
    if (!err && reply->type != REDIS_REPLY_STRING) {
        error_set(&refusal, ERROR_INVALID, "%s", reply->type == REDIS_REPLY_ERROR ? reply->str : "it is not text");
        err = &refusal;
    }
    scoped_json json_t *text = err ? NULL : value_text(reply->str, reply->len);
    answer_value(answer, text, err);
}

/* Only this error's text is shown, because another may repeat the password. */
static void on_login(void *answer, const redisReply *reply, const struct error *err) {
    if (!err && reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, "WRONGPASS", 9) == 0)
        on_info(answer, reply, NULL);
}

static void on_closed(void *connection, const struct error *err) {
    *(struct redis_connection **)connection = NULL;
}

static json_t *ask_info(struct doctor *doctor, struct error *err) {
    static const struct redis_connection_hooks hooks = {.closed = on_closed};
    __attribute__((cleanup(redis_url_clear))) struct redis_url url;
    SSL_CTX *tls = NULL;
    if (redis_url_parse(&url, doctor->settings->redis, err) < 0 || (url.tls && !(tls = redis_tls_context(&url, err))))
        return NULL;
    struct redis_connection *connection =
        redis_connection_open(doctor->loop, &url, tls, 0, &hooks, (void *)&connection);
    struct answer answer = {0};
    redis_connection_log_in(connection, on_login, &answer);
    redis_connection_send(connection, (struct bytes[]){redis_word("INFO")}, 1, on_info, &answer);
    json_t *text = answer_await(&answer, doctor->loop, err);
    if (connection)
        redis_connection_close(connection, &(struct error){ERROR_TRANSIENT, "done"});
    SSL_CTX_free(tls);
    return text;
}

static json_t *parse_info(const char *text) {
    json_t *fields = must(json_object());
    scoped_text char *lines = text_copy(text);
    for (char *rest = lines, *value; (value = strsep(&rest, "\r\n"));) {
        const char *name = strsep(&value, ":");
        if (value)
            json_object_set_new(fields, name, json_string(value));
    }
    return fields;
}

static const char *field(const json_t *info, const char *name) {
    const char *text = value_get_text(info, name);
    return text ? text : "unknown";
}

static void judge_memory(struct doctor *doctor, const json_t *info) {
    const char *policy = field(info, "maxmemory_policy");
    double used = strtod(field(info, "used_memory"), NULL), most = strtod(field(info, "maxmemory"), NULL);
    if (strcmp(policy, "noeviction") == 0)
        doctor_report(doctor, "redis.eviction", VERDICT_OK, NULL, "maxmemory-policy is noeviction");
    else
        doctor_report(doctor, "redis.eviction", most > 0 ? VERDICT_FAIL : VERDICT_WARN,
                      "set maxmemory-policy noeviction in redis.conf",
                      "maxmemory-policy is %s: at a maxmemory, results may be dropped and jobs run twice", policy);
    bool full = most > 0 && used * 100 >= most * FULL_PERCENT;
    doctor_report(doctor, "redis.memory",
                  !full          ? VERDICT_OK
                  : used >= most ? VERDICT_FAIL
                                 : VERDICT_WARN,
                  full ? "raise maxmemory, or shorten --result-ttl" : NULL, "%s used; maxmemory is %s",
                  field(info, "used_memory_human"), most > 0 ? field(info, "maxmemory_human") : "not set");
}

static void judge_persistence(struct doctor *doctor, const json_t *info) {
    if (value_has_text(info, "aof_last_write_status", "err") || value_has_text(info, "rdb_last_bgsave_status", "err"))
        doctor_report(doctor, "redis.persistence", VERDICT_FAIL,
                      "give Redis's dir room and write access; its log says more", "its last write to disk failed");
    else if (value_has_text(info, "aof_enabled", "1"))
        doctor_report(doctor, "redis.persistence", VERDICT_OK, NULL, "appendonly is on");
    else
        doctor_report(doctor, "redis.persistence", VERDICT_WARN, "set appendonly yes in redis.conf",
                      "appendonly is off: a restart forgets sessions and results, and jobs may run twice");
}

static void check_server(struct doctor *doctor) {
    struct error err;
    scoped_json json_t *text = ask_info(doctor, &err);
    scoped_json json_t *info = text ? parse_info(json_string_value(text)) : NULL;
    if (value_has_text(info, "cluster_enabled", "1"))
        doctor_report(doctor, "redis", VERDICT_FAIL, "use a server with cluster-enabled no", "it is in cluster mode");
    else if (value_has_text(info, "role", "slave"))
        doctor_report(doctor, "redis", VERDICT_FAIL, "point --redis at the primary", "it is a replica");
    else
        doctor_report(doctor, "redis", VERDICT_OK, NULL, "it takes a worker's scripts; version %s",
                      field(info, "redis_version"));
    if (info) {
        judge_memory(doctor, info);
        judge_persistence(doctor, info);
    } else {
        doctor_report(doctor, "redis.eviction", VERDICT_WARN, "allow this user +info, or check both as another user",
                      "neither eviction nor persistence could be checked: INFO: %s", err.message);
    }
}

static void check_namespaces(struct doctor *doctor) {
    struct error err;
    struct view *view = view_open(doctor->loop, doctor->settings->redis, &err);
    for (size_t i = 0; i < doctor->settings->namespaces.count; i++) {
        const char *namespace = doctor->settings->namespaces.items[i];
        struct answer answer = {0};
        if (view)
            view_fleet(view, namespace, answer_value, &answer);
        scoped_json json_t *fleet = view ? answer_await(&answer, doctor->loop, &err) : NULL;
        if (fleet)
            doctor_report(doctor, "redis.keys", VERDICT_OK, NULL, "live workers of %s: %zu", namespace,
                          json_array_size(value_get(fleet, "workers")));
        else
            doctor_report(doctor, "redis.keys", VERDICT_FAIL,
                          "run the release that the fleet does, as a Redis user with +eval on NAMESPACE:*", "%s: %s",
                          namespace, err.message);
    }
    if (view)
        view_close(view);
}

void doctor_check_redis(struct doctor *doctor) {
    struct error err;
    if (!doctor->settings->redis) {
        doctor_report(doctor, "redis", VERDICT_FAIL, "give --redis URL", "a worker needs Redis as well as the brokers");
    } else if (connect_as_worker(doctor, &err) < 0) {
        /* Redis closes the connection on a long command from a client that has not logged in, and its error can be
         * lost. A short command gets the error. */
        struct error plain = {0};
        json_decref(err.kind == ERROR_INVALID ? NULL : ask_info(doctor, &plain));
        doctor_report(doctor, "redis", VERDICT_FAIL, URL_REMEDY, "%s",
                      plain.kind == ERROR_INVALID ? plain.message : err.message);
    } else {
        check_server(doctor);
        check_namespaces(doctor);
    }
}
