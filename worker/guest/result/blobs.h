/* The parts of a result that are too large for its frame, such as files and long output. The frame gives each a
 * number, by which the worker reads it in chunks. */
#pragma once

#include "common/base/buffer.h"
#include "worker/guest/files/workspace.h"

struct blob {
    const char *path; /* A plain path in the workspace, or NULL for a range of fd. */
    int fd;           /* Borrowed. */
    int64_t offset, size;
};

struct blobs {
    const struct workspace *workspace;
    struct blob *items;
    size_t count, inlined_bytes;
};

int64_t blobs_add(struct blobs *blobs, struct blob blob); /* Copies the path. Returns the blob's number. */
/* Describes a blob for the frame, as a map with its `size`. The map has the bytes as `data` if the result still has
 * room for them, and otherwise the blob's number as `blob`. */
json_t *blobs_content(struct blobs *blobs, struct blob blob);
/* The `chunk` frame that answers a `read`, without its count. */
json_t *blobs_read(const struct blobs *blobs, const json_t *request);
void blobs_clear(struct blobs *blobs);
