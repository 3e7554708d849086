/* The doctor's checks of Redis: that a worker can use it, and that it will not evict or forget what it is given,
 * also in a failover. They read INFO, because managed servers often refuse CONFIG. */

#include "common/base/memory.h"
#include "common/net/redis/primary.h"
#include "common/net/redis/reply.h"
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
    struct redis *redis = redis_open(doctor->loop, doctor->settings, &channels, &hooks, &answer, err);
    bool up = redis && answer_await(&answer, doctor->loop, err);
    if (redis)
        redis_close(redis);
    return up ? 0 : -1;
}

/* A connection to the server that holds one namespace. */
struct server {
    struct doctor *doctor;
    struct redis_servers *servers;
    struct redis_primary *primary;
    struct answer connected;
};

static void on_reply(void *answer, const redisReply *reply, const struct error *err) {
    struct error refusal;
    if (!err && reply->type == REDIS_REPLY_ERROR) {
        error_set(&refusal, ERROR_INVALID, "%s", reply->str);
        err = &refusal;
    }
    scoped_json json_t *info = err ? NULL : redis_read_info(reply);
    answer_value(answer, info ? info : json_null(), err);
}

/* Gives the fields of an INFO, or JSON's null for another kind of reply. */
static json_t *ask(const struct server *server, const struct bytes *words, size_t count, struct error *err) {
    struct redis_connection *connection = redis_primary_connection(server->primary);
    struct answer answer = {0};
    if (connection)
        redis_connection_send(connection, words, count, on_reply, &answer);
    else
        answer_done(&answer, &(struct error){ERROR_TRANSIENT, "the connection was lost"});
    return answer_await(&answer, server->doctor->loop, err);
}

static const char *field(const json_t *info, const char *name) {
    const char *text = value_get_text(info, name);
    return text ? text : "unknown";
}

static void judge_memory(struct doctor *doctor, const json_t *info) {
    struct error why;
    double used = strtod(field(info, "used_memory"), NULL), most = strtod(field(info, "maxmemory"), NULL);
    if (!redis_info_may_evict(info, &why))
        doctor_report(doctor, "redis.eviction", VERDICT_OK, NULL, "maxmemory-policy is noeviction");
    else
        doctor_report(doctor, "redis.eviction", most > 0 ? VERDICT_FAIL : VERDICT_WARN,
                      "set maxmemory-policy noeviction in redis.conf", "%s", why.message);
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

static void judge_replicas(const struct server *server, const json_t *info) {
    struct doctor *doctor = server->doctor;
    int online = redis_info_replicas(info), minimum = (int)doctor->settings->redis_min_replicas;
    struct bytes wait[] = {redis_word("WAIT"), redis_word("0"), redis_word("1")};
    struct error err;
    if (online < minimum)
        doctor_report(doctor, "redis.replicas", VERDICT_FAIL, "add replicas, or lower --redis-min-replicas",
                      "%d connected, and --redis-min-replicas is %d: no job will start", online, minimum);
    else if (!online && redis_servers_mode(server->servers) != REDIS_SINGLE)
        doctor_report(doctor, "redis.replicas", VERDICT_WARN, "give the primary a replica on another machine",
                      "none is connected, so the primary cannot fail over");
    else if (!online)
        doctor_report(doctor, "redis.replicas", VERDICT_OK, NULL, "it has none, so workers wait for none");
    else if (!ask(server, wait, COUNT_OF(wait), &err))
        doctor_report(doctor, "redis.replicas", minimum ? VERDICT_FAIL : VERDICT_WARN, "allow this user +wait",
                      "workers cannot wait for the %d connected: WAIT: %s", online, err.message);
    else
        doctor_report(doctor, "redis.replicas", VERDICT_OK, NULL, "%d connected; workers wait for %d", online,
                      minimum ? minimum : 1);
}

static void judge_sentinels(const struct server *server) {
    struct doctor *doctor = server->doctor;
    const struct redis_sentinels *sentinels = redis_servers_sentinels(server->servers);
    while (!redis_sentinels_are_all_heard(sentinels))
        uv_run(doctor->loop, UV_RUN_ONCE);
    struct redis_nomination best;
    struct error err;
    if (redis_sentinels_primary(sentinels, &best, &err) < 0) {
        doctor_report(doctor, "redis.sentinels", VERDICT_FAIL, URL_REMEDY, "%s", err.message);
        return;
    }
    const char *remedy = best.votes < best.asked ? "check that each is up and watches that name"
                         : best.asked == 1       ? "list every Sentinel in --redis, unless this name leads to several"
                                                 : NULL;
    doctor_report(doctor, "redis.sentinels", remedy ? VERDICT_WARN : VERDICT_OK, remedy,
                  "%zu of the %zu in --redis name the primary", best.votes, best.asked);
}

static void check_server(const struct server *server, const char *namespace) {
    struct doctor *doctor = server->doctor;
    enum redis_mode mode = redis_servers_mode(server->servers);
    const struct redis_address *address = redis_primary_address(server->primary);
    scoped_text char *subject =
        mode == REDIS_CLUSTER ? text_format("%s:%s holds %s in a cluster, and", address->host, address->port, namespace)
        : mode == REDIS_SENTINEL ? text_format("%s:%s is Sentinel's primary, and", address->host, address->port)
                                 : text_copy("it");
    struct error err;
    scoped_json json_t *info = ask(server, (struct bytes[]){redis_word("INFO")}, 1, &err);
    const char *valkey = value_get_text(info, "valkey_version");
    bool replica = value_has_text(info, "role", "slave");
    if (replica)
        doctor_report(doctor, "redis", VERDICT_FAIL, "point --redis at the primary", "it is a replica");
    else
        doctor_report(doctor, "redis", VERDICT_OK, NULL, "%s takes a worker's scripts; %s %s", subject,
                      valkey ? "Valkey" : "version", valkey ? valkey : field(info, "redis_version"));
    if (mode == REDIS_SENTINEL)
        judge_sentinels(server);
    if (!info) {
        doctor_report(doctor, "redis.eviction", VERDICT_WARN, "allow this user +info",
                      "eviction, persistence and replicas could not be checked: INFO: %s", err.message);
        return;
    }
    judge_memory(doctor, info);
    judge_persistence(doctor, info);
    if (!replica)
        judge_replicas(server, info);
}

/* Only on a cluster can the namespaces be on different servers. */
static void check_servers(struct doctor *doctor) {
    static const struct redis_primary_hooks hooks = {.up = on_up, .down = answer_done};
    const struct text_list *namespaces = &doctor->settings->namespaces;
    struct error err;
    struct redis_servers *servers = redis_servers_open(doctor->loop, doctor->settings->redis, &err);
    if (!servers) {
        doctor_report(doctor, "redis", VERDICT_FAIL, URL_REMEDY, "%s", err.message);
        return;
    }
    for (size_t i = 0; i < namespaces->count && (!i || redis_servers_mode(servers) == REDIS_CLUSTER); i++) {
        struct server server = {.doctor = doctor, .servers = servers};
        server.primary = redis_primary_open(servers, namespaces->items[i], &hooks, &server.connected);
        if (answer_await(&server.connected, doctor->loop, &err))
            check_server(&server, namespaces->items[i]);
        else
            doctor_report(doctor, "redis", VERDICT_FAIL, URL_REMEDY, "%s", err.message);
        redis_primary_close(server.primary, &(struct error){ERROR_TRANSIENT, "done"});
    }
    redis_servers_close(servers);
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
        doctor_report(doctor, "redis", VERDICT_FAIL, URL_REMEDY, "%s", err.message);
    } else {
        check_servers(doctor);
        check_namespaces(doctor);
    }
}
