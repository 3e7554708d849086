/* Captures one of a job's output streams in bounded memory: its first bytes, its last bytes and its true size. The
 * result and the events are both read from it. */
#pragma once

#include "worker/guest/result/blobs.h"

#define CAPTURE_INLINE_BYTES ((size_t)64 * 1024)

struct capture {
    int64_t size, kept, limit;
    struct buffer recent; /* All the output, until it exceeds CAPTURE_INLINE_BYTES. Then at least its tail. */
    int spill_fd;         /* After that point, a memfd with the first `kept` bytes. */
};

void capture_init(struct capture *capture, int64_t limit);
void capture_free(struct capture *capture);
void capture_append(struct capture *capture, const char *bytes, size_t len);
/* Appends up to len of the kept bytes. */
void capture_read(const struct capture *capture, int64_t offset, size_t len, struct buffer *out);
/* A result's `stdout` or `stderr`, or NULL if there was none. Its blob lasts until capture_free(). */
json_t *capture_describe(const struct capture *capture, struct blobs *blobs);
