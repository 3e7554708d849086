/* Any bytes, as replies from Redis. Every address that is read from them can be dialled. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/redis/reply.h"

static void check_address(const struct redis_address *address) {
    long port = strtol(address->port, NULL, 10);
    assert(*address->host && !strchr(address->host, ' ') && port >= 1 && port <= 65535);
}

static void read_all(const redisReply *reply) {
    const struct redis_address sender = {"sender", "6379"};
    struct redis_address address = sender, nodes[4];
    struct error err = {0};
    if (reply->type == REDIS_REPLY_ERROR) {
        redis_read_refusal(reply, &err);
        assert(err.kind == ERROR_INVALID || !strpbrk(err.message, "`'"));
    }
    bool not_served = redis_read_not_served(reply, &err);
    assert(!redis_read_moved(reply, &address) || not_served);
    check_address(&address);
    redis_read_address(reply, &address);
    check_address(&address);
    size_t count = redis_read_nodes(reply, &sender, nodes, COUNT_OF(nodes));
    for (size_t i = 0; i < count; i++) {
        check_address(&nodes[i]);
        assert(!i || !redis_address_equals(&nodes[0], &nodes[i]));
    }
    assert(redis_read_member(reply, "mode"));
    scoped_json json_t *info = redis_read_info(reply);
    assert((size_t)redis_info_replicas(info) <= json_object_size(info));
    assert(redis_info_may_evict(info, &err) || json_object_size(info));
}

/* hiredis allocates an array at the length that its header claims. */
static bool claims_a_long_array(const uint8_t *data, size_t size) {
    for (size_t i = 0; i + 3 < size; i++)
        if (data[i] == '*' && data[i + 2] != '\r' && data[i + 3] != '\r')
            return true;
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (claims_a_long_array(data, size))
        return 0;
    redisReader *reader = must(redisReaderCreate());
    redisReaderFeed(reader, (const char *)data, size);
    for (void *reply = NULL; redisReaderGetReply(reader, &reply) == REDIS_OK && reply;) {
        read_all(reply);
        freeReplyObject(reply);
    }
    redisReaderFree(reader);
    return 0;
}
