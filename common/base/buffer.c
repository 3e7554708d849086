#include "common/base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

char *buffer_reserve(struct buffer *buffer, size_t len) {
    size_t needed = buffer->len + len + 1;
    if (needed > buffer->capacity) {
        size_t grown = buffer->capacity ? buffer->capacity * 2 : 256;
        buffer->capacity = needed > grown ? needed : grown;
        buffer->data = must(realloc(buffer->data, buffer->capacity));
        buffer->data[buffer->len] = '\0';
    }
    return buffer->data + buffer->len;
}

void buffer_commit(struct buffer *buffer, size_t len) {
    assert(buffer->len + len < buffer->capacity);
    buffer->len += len;
    buffer->data[buffer->len] = '\0';
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text = NULL;
    int len = vasprintf(&text, format, args);
    va_end(args);
    buffer_append(buffer, must(len < 0 ? NULL : text), (size_t)len);
    free(text);
}

void utf8_append_repaired(struct buffer *out, const char *bytes, size_t len) {
    buffer_reserve(out, len);
    for (size_t at = 0; at < len; at++) {
        size_t valid = utf8_valid_prefix(bytes + at, len - at);
        buffer_append(out, bytes + at, valid);
        at += valid;
        if (at < len)
            buffer_append(out, "\xEF\xBF\xBD", 3);
    }
}

void buffer_consume(struct buffer *buffer, size_t len) {
    assert(len <= buffer->len);
    if (!len)
        return;
    buffer->len -= len;
    memmove(buffer->data, buffer->data + len, buffer->len + 1);
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}
