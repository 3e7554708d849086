#include "common/net/kafka/message.h"

#include <string.h>

size_t message_envelope_bytes(const struct message *message) {
    size_t size = message->key_len;
    for (size_t i = 0; i < message->header_count; i++)
        size += sizeof(struct header) + strlen(message->headers[i].name) + 1 + message->headers[i].len;
    return size;
}

static const void *put(char **at, const void *bytes, size_t len) {
    if (!bytes)
        return NULL;
    const void *copy = memcpy(*at, bytes, len);
    *at += len;
    return copy;
}

struct message message_copy(const struct message *message, void *room) {
    struct message copy = *message;
    struct header *headers = room;
    char *at = (char *)(headers + message->header_count);
    for (size_t i = 0; i < message->header_count; i++) {
        headers[i] = message->headers[i];
        headers[i].name = put(&at, headers[i].name, strlen(headers[i].name) + 1);
        headers[i].value = put(&at, headers[i].value, headers[i].len);
    }
    copy.headers = headers;
    copy.key = put(&at, message->key, message->key_len);
    copy.value = put(&at, message->value, message->value_len);
    return copy;
}
