#include "worker/cli/embedded/broker/fields.h"

int64_t field_load(const char *at, size_t size) {
    uint64_t bits = (unsigned char)*at & 0x80 ? UINT64_MAX : 0;
    for (size_t i = 0; i < size; i++)
        bits = bits << 8 | (unsigned char)at[i];
    return (int64_t)bits;
}

void field_store(char *at, size_t size, int64_t value) {
    for (uint64_t bits = (uint64_t)value; size > 0; bits >>= 8)
        at[--size] = (char)(bits & 0xff);
}

static bool has(struct fields *in, size_t len) {
    if (len > in->left)
        *in = (struct fields){.at = in->at, .broken = true};
    return !in->broken;
}

static struct fields take(struct fields *in, size_t len) {
    struct fields taken = {.at = in->at, .left = has(in, len) ? len : 0};
    in->at += taken.left;
    in->left -= taken.left;
    return taken;
}

int64_t fields_take_integer(struct fields *in, size_t size) {
    struct fields bytes = take(in, size);
    return bytes.left ? field_load(bytes.at, size) : 0;
}

struct fields fields_take_bytes(struct fields *in, size_t length_size) {
    int64_t len = fields_take_integer(in, length_size);
    return take(in, len > 0 ? (size_t)len : 0);
}

size_t fields_take_count(struct fields *in) {
    int64_t count = fields_take_integer(in, 4);
    return count > 0 && has(in, (size_t)count) ? (size_t)count : 0;
}

void fields_put_integer(struct buffer *out, size_t size, int64_t value) {
    field_store(buffer_reserve(out, size), size, value);
    buffer_commit(out, size);
}

void fields_put_bytes(struct buffer *out, size_t length_size, const char *bytes, size_t len) {
    fields_put_integer(out, length_size, (int64_t)len);
    if (len)
        buffer_append(out, bytes, len);
}
