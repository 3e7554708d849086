/* A Kafka record's content, as it is read or sent. A message only points to its parts. */
#pragma once

#include <stddef.h>

struct header {
    const char *name;
    const void *value; /* NULL for a null one. */
    size_t len;
};

struct message {
    const char *topic;
    const void *key, *value; /* The key may be NULL. */
    size_t key_len, value_len;
    const struct header *headers;
    size_t header_count;
};

size_t message_envelope_bytes(const struct message *message); /* The memory that its key and headers take. */
/* Copies the key, the headers and the value to `room`, which is aligned for a pointer and has message_envelope_bytes()
 * and value_len bytes. The copy shares the topic. */
struct message message_copy(const struct message *message, void *room);
