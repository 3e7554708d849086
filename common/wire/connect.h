/* The frames of a Connect stream in JSON, which is how E2B's envd and its clients talk: a byte of flags, a length of
 * four bytes, and a message. The E2B backend is such a client, and the gateway such a server. No I/O. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

#define CONNECT_STREAM_TYPE "application/connect+json"

struct connect_frame {
    json_t *message; /* An object, which the caller frees. NULL unless a frame was read. */
    size_t len;      /* Of the whole frame. */
    bool closing;    /* It is a stream's last, and holds any error. */
};

void connect_frame_write(struct buffer *out, const json_t *message, bool closing);
/* Reads the frame that the bytes begin with: 1, or 0 if it has not all come yet, or -1 with ERROR_INVALID. */
int connect_frame_read(struct connect_frame *frame, const char *bytes, size_t len, size_t max_bytes, struct error *err);
