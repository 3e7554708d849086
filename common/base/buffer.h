/* A growing array of bytes, used to build text and to queue I/O. A zeroed struct is an empty buffer. A buffer has no
 * size limit of its own, so its user must enforce one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "common/base/error.h"

struct buffer {
    char *data; /* NULL until first used; then followed by a NUL. */
    size_t len, capacity;
};

PRINTF(2) void buffer_printf(struct buffer *buffer, const char *format, ...);
/* Appends the bytes, with U+FFFD for each that is not part of a valid character. */
void utf8_append_repaired(struct buffer *out, const char *bytes, size_t len);
/* Returns room for len more bytes. Write into it, and then tell buffer_commit() how many were written. */
char *buffer_reserve(struct buffer *buffer, size_t len);
void buffer_commit(struct buffer *buffer, size_t len);
void buffer_consume(struct buffer *buffer, size_t len); /* Drops bytes from the front. */
void buffer_free(struct buffer *buffer);                /* Leaves it empty and usable. */

/* Inline, because the encoders append a few bytes at a time. */
static inline void buffer_append(struct buffer *buffer, const void *bytes, size_t len) {
    bool fits = buffer->data && buffer->capacity - buffer->len > len;
    char *room = fits ? buffer->data + buffer->len : buffer_reserve(buffer, len);
    if (len)
        memcpy(room, bytes, len);
    room[len] = '\0';
    buffer->len += len;
}

#define scoped_buffer __attribute__((cleanup(buffer_free)))
