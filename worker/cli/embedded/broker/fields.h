/* The fields of Kafka's protocol, in the versions that have no compact forms: signed big-endian integers of `size`
 * bytes, and strings, bytes and arrays that begin with their length. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

/* What is left of a message. After a read past its end, it is `broken`, and every read gives 0 or nothing. */
struct fields {
    const char *at;
    size_t left;
    bool broken;
};

int64_t field_load(const char *at, size_t size);
void field_store(char *at, size_t size, int64_t value);

int64_t fields_take_integer(struct fields *in, size_t size);
struct fields fields_take_bytes(struct fields *in, size_t length_size); /* Lent. A null is empty. */
size_t fields_take_count(struct fields *in); /* Of an array, and at most the bytes that are left. A null is empty. */

void fields_put_integer(struct buffer *out, size_t size, int64_t value);
void fields_put_bytes(struct buffer *out, size_t length_size, const char *bytes, size_t len);
