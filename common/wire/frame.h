/* Frames between a worker and a guest: a 4-byte big-endian length, then a MessagePack map with a text `type`. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

#define GUEST_PROTOCOL_VERSION 1
#define GUEST_MAX_OPEN_CALLS 64 /* Of one job. */
#define FRAME_MAX_BYTES ((size_t)4 << 20)
#define GUEST_INBOX_MAX_BYTES ((size_t)32 << 10) /* Of a frame that is sent to a guest's inbox. */
/* A checkpoint travels in pieces, each with a key that the guest derives from its content. */
#define GUEST_PIECE_MAX_BYTES ((size_t)1056 << 10)
#define GUEST_KEY_BYTES 16
/* The bounds of a guest's journal: its jobs, one job's first note, any other note, and the jobs' last notes together.
 */
#define JOURNAL_MAX_JOBS 1000
#define JOURNAL_START_MAX_BYTES ((size_t)2 << 10)
#define JOURNAL_NOTE_MAX_BYTES ((size_t)128 << 10)
#define JOURNAL_ENDINGS_MAX_BYTES ((size_t)512 << 10)

/* Appends. Fails with ERROR_INVALID, and appends nothing, if it would pass FRAME_MAX_BYTES. */
int frame_encode(const json_t *frame, struct buffer *out, struct error *err);
/* Takes the first frame off the front of `in`: 1 with *frame set, 0 if it has not all come yet, or -1. */
int frame_decode(struct buffer *in, json_t **frame, struct error *err);
