/* Reads multipart/form-data as it arrives, in memory that does not grow with a part. No I/O. */
#pragma once

#include <stdbool.h>

#include "common/base/buffer.h"

#define MULTIPART_HEAD_MAX_BYTES 16384

enum multipart_event {
    MULTIPART_WANTS_MORE,
    MULTIPART_PART,     /* One begins. `name` and `filename` are its own, or NULL. */
    MULTIPART_PART_END, /* All of its content has been appended. */
    MULTIPART_INVALID,
};

struct multipart {
    char *name, *filename;
    enum { MULTIPART_PREAMBLE, MULTIPART_HEAD, MULTIPART_CONTENT, MULTIPART_COMPLETE } state;
    char *delimiter;
    struct buffer input;
    size_t taken; /* Of input. */
};

/* Takes the Content-Type header. Free it either way. */
int multipart_open(struct multipart *multipart, const char *media_type, struct error *err);
void multipart_feed(struct multipart *multipart, const void *bytes, size_t len);
/* Appends the current part's bytes to `content`, as far as they are known, and says what stopped it. */
enum multipart_event multipart_read(struct multipart *multipart, struct buffer *content, struct error *err);
void multipart_free(struct multipart *multipart);
