#include "common/net/redis/reply.h"

#include <string.h>

#include "common/base/memory.h"

bool redis_is_error(const redisReply *reply, const char *prefix) {
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, prefix, strlen(prefix)) == 0;
}

void redis_read_refusal(const redisReply *reply, struct error *err) {
    static const char *const denials[] = {"WRONGPASS", "NOAUTH", "NOPERM", "ERR AUTH", "ERR DB index"};
    if (redis_is_error(reply, "ERR SELECT")) {
        error_set(err, ERROR_INVALID, "a cluster has no database but 0");
        return;
    }
    bool denied = false;
    for (size_t i = 0; i < COUNT_OF(denials); i++)
        denied = denied || redis_is_error(reply, denials[i]);
    /* Only up to any quote of an unexpected answer: "unknown command" repeats the password. */
    error_set(err, denied ? ERROR_INVALID : ERROR_TRANSIENT, "Redis answered: %.*s",
              (int)(denied ? strlen(reply->str) : strcspn(reply->str, "`'")), reply->str);
}

bool redis_read_not_served(const redisReply *reply, struct error *err) {
    static const char *const meanings[][2] = {
        {"MOVED ", "the namespace has moved to another node"},
        {"ASK ", "the namespace is being moved to another node"},
        {"TRYAGAIN", "the namespace is being moved to another node"},
        {"CLUSTERDOWN", "the cluster is down"},
        {"MASTERDOWN", "the server is a replica"},
        {"UNBLOCKED", "the server has become a replica"},
        {"ERR WAIT cannot be used with replica", "the server is a replica"},
    };
    const char *meaning = NULL;
    for (size_t i = 0; i < COUNT_OF(meanings); i++)
        if (redis_is_error(reply, meanings[i][0]))
            meaning = meanings[i][1];
    if (reply->type == REDIS_REPLY_ERROR && strstr(reply->str, "READONLY")) /* Redis 6 puts the script's name first. */
        meaning = "the server is a replica";
    if (meaning)
        error_set(err, ERROR_TRANSIENT, "%s: %s", meaning, reply->str);
    return meaning;
}

static long long read_port(const char *text) {
    char *end;
    long long port = strtoll(text, &end, 10);
    return *end ? 0 : port;
}

/* A node leaves the host out to mean its own, and gives "?" for one that it does not know. */
static bool name_node(struct redis_address *node, const struct redis_address *sender, const char *host, size_t len,
                      long long port) {
    struct redis_address own = *sender; /* It may be `node`. */
    if (!len)
        return redis_address_set(node, own.host, strlen(own.host), port);
    return *host != '?' && redis_address_set(node, host, len, port);
}

bool redis_read_moved(const redisReply *reply, struct redis_address *address) {
    const char *space = redis_is_error(reply, "MOVED ") ? strchr(reply->str + strlen("MOVED "), ' ') : NULL;
    const char *colon = space ? strrchr(space, ':') : NULL;
    return colon && name_node(address, address, space + 1, (size_t)(colon - space - 1), read_port(colon + 1));
}

static size_t count_of(const redisReply *reply) {
    return reply->type == REDIS_REPLY_ARRAY ? reply->elements : 0;
}

static const char *text_at(const redisReply *reply, size_t index) {
    return index < count_of(reply) && reply->element[index]->type == REDIS_REPLY_STRING ? reply->element[index]->str
                                                                                        : "";
}

size_t redis_read_nodes(const redisReply *reply, const struct redis_address *sender, struct redis_address *nodes,
                        size_t most) {
    size_t count = 0;
    for (size_t i = 0; i < count_of(reply); i++) {
        const redisReply *range = reply->element[i]; /* Its first and last slot, its primary, and its replicas. */
        for (size_t k = 2; k < count_of(range) && count < most; k++) {
            const redisReply *node = range->element[k];
            const char *host = text_at(node, 0);
            if (count_of(node) < 2 || !name_node(&nodes[count], sender, host, strlen(host), node->element[1]->integer))
                continue;
            size_t same = 0;
            while (!redis_address_equals(&nodes[same], &nodes[count]))
                same++;
            count += same == count;
        }
    }
    return count;
}

bool redis_read_address(const redisReply *reply, struct redis_address *address) {
    const char *host = text_at(reply, 0);
    return redis_address_set(address, host, strlen(host), read_port(text_at(reply, 1)));
}

const char *redis_read_member(const redisReply *reply, const char *name) {
    for (size_t i = 0; i < count_of(reply); i += 2)
        if (strcmp(text_at(reply, i), name) == 0)
            return text_at(reply, i + 1);
    return "";
}

json_t *redis_read_info(const redisReply *reply) {
    if (reply->type != REDIS_REPLY_STRING)
        return NULL;
    json_t *fields = must(json_object());
    scoped_text char *lines = text_copy(reply->str);
    for (char *rest = lines, *value; (value = strsep(&rest, "\r\n"));) {
        const char *name = strsep(&value, ":");
        if (value)
            json_object_set_new(fields, name, value_text(value, strlen(value)));
    }
    return fields;
}

int redis_info_replicas(const json_t *info) {
    int online = 0;
    for (int i = 0;; i++) {
        scoped_text char *name = text_format("slave%d", i);
        const char *replica = value_get_text(info, name);
        if (!replica)
            return online;
        online += strstr(replica, "state=online") != NULL;
    }
}

bool redis_info_may_evict(const json_t *info, struct error *why) {
    const char *policy = value_get_text(info, "maxmemory_policy");
    if (policy && strcmp(policy, "noeviction") == 0)
        return false;
    error_set(why, ERROR_INVALID, "maxmemory-policy is %s: at a maxmemory, results may be dropped and jobs run twice",
              policy ? policy : "unknown");
    return true;
}
