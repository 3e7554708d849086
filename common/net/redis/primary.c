#include "common/net/redis/primary.h"

#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/memory.h"
#include "common/base/settings.h"
#include "common/net/redis/reply.h"

#define MAX_BACKOFF_MS 1000
#define MAX_REDIRECTS 5
#define MAX_NODES 64
#define KEY_SIZE (NAMESPACE_MAX_BYTES + sizeof "{}:nothing")

struct redis_servers {
    uv_loop_t *loop;
    struct redis_url url;
    SSL_CTX *tls;
    enum redis_mode mode;
    struct redis_sentinels *sentinels;
    struct redis_address nodes[MAX_NODES]; /* Of the cluster, for when those in the URL are gone. */
    size_t node_count;
    struct redis_primary *primaries;
};

struct redis_primary {
    struct redis_servers *servers;
    char *namespace;
    char prefix[KEY_SIZE], keys[2][2 * KEY_SIZE];
    const struct redis_primary_hooks *hooks;
    void *arg;
    uv_timer_t redial;
    struct redis_connection *connection;
    struct redis_address address;
    long long epoch;    /* In which Sentinel named that address. */
    unsigned failures;  /* Since a script last succeeded. */
    unsigned attempt;   /* Picks a node, and one of a host's addresses. It stays the same while they work. */
    unsigned pick;      /* Which of the host's addresses the connection has. */
    unsigned redirects; /* Followed in this try. */
    bool redirected, up, closed;
    struct redis_primary *prev, *next;
};

static void on_redial(uv_timer_t *timer);

static void report_failure(struct redis_primary *primary, const struct error *err) {
    int64_t wait_ms = backoff_ms(primary->failures++, MAX_BACKOFF_MS);
    uv_timer_start(&primary->redial, on_redial, primary->redirected && primary->failures == 1 ? 0 : (uint64_t)wait_ms,
                   0);
    primary->redirects = 0;
    primary->hooks->down(primary->arg, err);
}

/* Whether a failure is not worth reporting yet, because the same try goes on elsewhere. */
static bool has_more_to_try(struct redis_primary *primary, const struct error *err) {
    const struct redis_servers *servers = primary->servers;
    if (primary->redirected)
        return ++primary->redirects <= MAX_REDIRECTS;
    return servers->mode == REDIS_CLUSTER && !servers->node_count && err->kind != ERROR_INVALID &&
           primary->attempt % servers->url.address_count;
}

static void on_closed(void *arg, const struct error *err) {
    struct redis_primary *primary = arg;
    bool was_up = primary->up;
    primary->connection = NULL;
    primary->up = false;
    if (primary->closed)
        return;
    if (!primary->redirected && (primary->failures || primary->servers->mode == REDIS_CLUSTER))
        primary->attempt++;
    if (!was_up && has_more_to_try(primary, err))
        uv_timer_start(&primary->redial, on_redial, 0, 0);
    else
        report_failure(primary, err);
}

void redis_primary_drop(struct redis_primary *primary, const struct error *why) {
    if (primary->connection)
        redis_connection_close(primary->connection, why);
}

/* ASK is not followed: the other node would refuse too, until the move is over and MOVED says so. */
static bool drop_if_not_served(struct redis_primary *primary, const redisReply *reply, struct error *err) {
    if (!redis_read_not_served(reply, err))
        return false;
    primary->redirected = primary->servers->mode == REDIS_CLUSTER && redis_read_moved(reply, &primary->address);
    redis_primary_drop(primary, err);
    return true;
}

int redis_primary_check(struct redis_primary *primary, const redisReply *reply, struct error *err) {
    if (reply->type != REDIS_REPLY_ERROR)
        primary->failures = 0;
    return drop_if_not_served(primary, reply, err) ? -1 : 0;
}

static void on_greeted(void *arg, const redisReply *reply, const struct error *err) {
    struct error why;
    if (err || reply->type != REDIS_REPLY_ERROR || drop_if_not_served(arg, reply, &why))
        return;
    redis_read_refusal(reply, &why);
    redis_primary_drop(arg, &why);
}

static void on_pinged(void *arg, const redisReply *reply, const struct error *err) {
    if (!err && !redis_is_error(reply, "NOPERM"))
        on_greeted(arg, reply, NULL);
}

static void come_up(struct redis_primary *primary) {
    primary->up = true;
    primary->redirects = 0;
    primary->hooks->up(primary->arg);
}

static void on_nodes(void *arg, const redisReply *reply, const struct error *err) {
    struct redis_primary *primary = arg;
    struct redis_servers *servers = primary->servers;
    size_t count = err ? 0 : redis_read_nodes(reply, &primary->address, servers->nodes, MAX_NODES);
    if (count)
        servers->node_count = count;
}

static void on_probed(void *arg, const redisReply *reply, const struct error *err) {
    if (!err && reply->type == REDIS_REPLY_ERROR)
        on_greeted(arg, reply, NULL);
    else if (!err)
        come_up(arg);
}

static void name_keys(struct redis_primary *primary, bool tagged) {
    (void)snprintf(primary->prefix, sizeof primary->prefix, tagged ? "{%s}:" : "%s:", primary->namespace);
    (void)snprintf(primary->keys[0], sizeof primary->keys[0], "%sfleet", primary->prefix);
    (void)snprintf(primary->keys[1], sizeof primary->keys[1], "%snothing", primary->prefix);
}

static int check_identity(const struct redis_primary *primary, const redisReply *hello, struct error *err) {
    const struct redis_servers *servers = primary->servers;
    const char *mode = redis_read_member(hello, "mode"), *host = primary->address.host, *port = primary->address.port;
    if (strcmp(mode, "sentinel") == 0)
        return error_set(err, ERROR_INVALID, "%s:%s is a Sentinel, which needs redis+sentinel://HOST:PORT/NAME", host,
                         port);
    if (servers->mode == REDIS_SENTINEL && strcmp(redis_read_member(hello, "role"), "replica") == 0)
        return error_set(err, ERROR_TRANSIENT, "%s:%s, which Sentinel names as the primary, is a replica", host, port);
    if (servers->mode == REDIS_CLUSTER && strcmp(mode, "cluster") != 0)
        return error_set(err, ERROR_INVALID, "%s:%s is not a node of a cluster%s", host, port,
                         servers->url.address_count > 1 ? ", so the URL may name only one host" : "");
    return 0;
}

/* HELLO tells the mode and the role, and unlike INFO and ROLE no ACL forbids it. A server without it is single. */
static void on_hello(void *arg, const redisReply *reply, const struct error *err) {
    struct redis_primary *primary = arg;
    struct error why;
    if (err)
        return;
    if (check_identity(primary, reply, &why) < 0) {
        redis_primary_drop(primary, &why);
        return;
    }
    bool cluster = !primary->servers->sentinels && strcmp(redis_read_member(reply, "mode"), "cluster") == 0;
    name_keys(primary, cluster);
    if (!cluster) {
        come_up(primary);
        return;
    }
    primary->servers->mode = REDIS_CLUSTER;
    struct bytes slots[] = {redis_word("CLUSTER"), redis_word("SLOTS")};
    struct bytes probe[] = {redis_word("EXISTS"), redis_word(primary->keys[0]), redis_word(primary->keys[1])};
    redis_connection_send(primary->connection, slots, COUNT_OF(slots), on_nodes, primary);
    redis_connection_send(primary->connection, probe, COUNT_OF(probe), on_probed, primary);
}

struct redis_connection *redis_primary_connect(const struct redis_primary *primary,
                                               const struct redis_connection_hooks *hooks, redis_fn *logged_in,
                                               void *arg) {
    const struct redis_servers *servers = primary->servers;
    const struct redis_url *url = &servers->url;
    struct redis_connection *connection =
        redis_connection_open(servers->loop, &primary->address, url->path, servers->tls, primary->pick, hooks, arg);
    redis_connection_log_in(connection, url->user, url->password, logged_in, arg);
    if (url->db)
        redis_connection_send(connection, (struct bytes[]){redis_word("SELECT"), redis_word(url->db)}, 2, logged_in,
                              arg);
    return connection;
}

static int choose_address(struct redis_primary *primary, struct error *err) {
    const struct redis_servers *servers = primary->servers;
    primary->pick = primary->attempt;
    if (servers->sentinels) {
        struct redis_nomination best;
        if (redis_sentinels_primary(servers->sentinels, &best, err) < 0)
            return -1;
        primary->address = best.address;
        primary->epoch = best.epoch;
    } else if (!primary->redirected) {
        size_t seeds = servers->url.address_count, all = seeds + servers->node_count, index = primary->attempt % all;
        primary->address = index < seeds ? servers->url.addresses[index] : servers->nodes[index - seeds];
        primary->pick = (unsigned)(primary->attempt / all);
    }
    primary->redirected = false;
    return 0;
}

static void on_redial(uv_timer_t *timer) {
    static const struct redis_connection_hooks hooks = {.closed = on_closed};
    struct redis_primary *primary = timer->data;
    struct error err;
    if (primary->servers->sentinels && !redis_sentinels_are_heard(primary->servers->sentinels))
        return; /* on_sentinels_changed() starts it again. */
    if (choose_address(primary, &err) < 0) {
        report_failure(primary, &err);
        return;
    }
    /* Only short commands at first: Redis hangs up on a long one from a client that has not logged in. */
    primary->connection = redis_primary_connect(primary, &hooks, on_greeted, primary);
    redis_connection_send(primary->connection, (struct bytes[]){redis_word("PING")}, 1, on_pinged, primary);
    redis_connection_send(primary->connection, (struct bytes[]){redis_word("HELLO"), redis_word("2")}, 2, on_hello,
                          primary);
}

void redis_primary_retry_now(struct redis_primary *primary) {
    if (!primary->connection)
        uv_timer_start(&primary->redial, on_redial, 0, 0);
}

/* The old primary may go on taking writes, which will be lost, so the connection does not wait for it to fail. */
static void on_reconsider(uv_timer_t *timer) {
    struct redis_primary *primary = timer->data;
    struct redis_nomination best;
    struct error why;
    if (redis_sentinels_primary(primary->servers->sentinels, &best, &why) < 0)
        return;
    if (redis_address_equals(&best.address, &primary->address)) {
        primary->epoch = best.epoch; /* The epoch falls if the Sentinels are set up again. */
    } else if (best.epoch >= primary->epoch) {
        error_set(&why, ERROR_TRANSIENT, "Sentinel has made %s:%s the primary", best.address.host, best.address.port);
        primary->redirected = true;
        redis_primary_drop(primary, &why);
    }
}

/* Acts through each primary's timer, because a hook that ran in this loop could close any of the primaries. */
static void on_sentinels_changed(void *arg) {
    const struct redis_servers *servers = arg;
    struct redis_primary *primary;
    DL_FOREACH (servers->primaries, primary)
        uv_timer_start(&primary->redial, primary->connection ? on_reconsider : on_redial, 0, 0);
}

struct redis_primary *redis_primary_open(struct redis_servers *servers, const char *namespace,
                                         const struct redis_primary_hooks *hooks, void *arg) {
    struct redis_primary *primary = memory_zeroed(sizeof *primary);
    *primary =
        (struct redis_primary){.servers = servers, .namespace = text_copy(namespace), .hooks = hooks, .arg = arg};
    DL_APPEND(servers->primaries, primary);
    if (servers->mode == REDIS_SENTINEL && !servers->sentinels)
        servers->sentinels =
            redis_sentinels_open(servers->loop, &servers->url, servers->tls, on_sentinels_changed, servers);
    uv_timer_init(servers->loop, &primary->redial);
    primary->redial.data = primary;
    redis_primary_retry_now(primary);
    return primary;
}

struct redis_connection *redis_primary_connection(const struct redis_primary *primary) {
    return primary->up ? primary->connection : NULL;
}

const char *redis_primary_prefix(const struct redis_primary *primary) {
    return primary->prefix;
}

const struct redis_address *redis_primary_address(const struct redis_primary *primary) {
    return &primary->address;
}

void redis_primary_declare_keys(const struct redis_primary *primary, struct bytes words[REDIS_KEY_WORDS]) {
    words[0] = redis_word("2");
    words[1] = redis_word(primary->keys[0]);
    words[2] = redis_word(primary->keys[1]);
}

static void on_timer_closed(uv_handle_t *timer) {
    struct redis_primary *primary = timer->data;
    free(primary->namespace);
    free(primary);
}

void redis_primary_close(struct redis_primary *primary, const struct error *why) {
    primary->closed = true;
    DL_DELETE(primary->servers->primaries, primary);
    uv_close((uv_handle_t *)&primary->redial, on_timer_closed);
    redis_primary_drop(primary, why);
}

struct redis_servers *redis_servers_open(uv_loop_t *loop, const char *url, struct error *err) {
    struct redis_servers *servers = memory_zeroed(sizeof *servers);
    servers->loop = loop;
    if (redis_url_parse(&servers->url, url, err) < 0 ||
        (servers->url.tls && !(servers->tls = redis_tls_context(&servers->url, err)))) {
        error_wrap(err, "--redis");
        redis_servers_close(servers);
        return NULL;
    }
    servers->mode = servers->url.primary_name        ? REDIS_SENTINEL
                    : servers->url.address_count > 1 ? REDIS_CLUSTER
                                                     : REDIS_SINGLE;
    return servers;
}

enum redis_mode redis_servers_mode(const struct redis_servers *servers) {
    return servers->mode;
}

const struct redis_sentinels *redis_servers_sentinels(const struct redis_servers *servers) {
    return servers->sentinels;
}

void redis_servers_close(struct redis_servers *servers) {
    if (servers->sentinels)
        redis_sentinels_close(servers->sentinels);
    SSL_CTX_free(servers->tls);
    redis_url_clear(&servers->url);
    free(servers);
}
