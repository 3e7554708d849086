/* The latest bytes of one stream of a spawned program, addressed by their offset in the whole stream. Reading removes
 * nothing, so any worker or client can read the same bytes again. They are held in blocks, and the oldest block is
 * dropped when the stream, or the set of all programs, has too many. It does no I/O. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

#define OUTPUT_BLOCK_BYTES ((int64_t)16 << 10)
#define OUTPUT_KEPT_BYTES ((int64_t)4 << 20)
#define OUTPUT_MAX_BLOCKS (OUTPUT_KEPT_BYTES / OUTPUT_BLOCK_BYTES + 1) /* The newest may be nearly empty. */

/* Starts as zeroes. */
struct output {
    int64_t start, end; /* Offsets of the first byte kept, and of the next to come. */
    char *blocks[OUTPUT_MAX_BLOCKS];
};

void output_append(struct output *output, const char *bytes, size_t len);
int64_t output_block_count(const struct output *output);
void output_drop_block(struct output *output); /* The oldest. Needs at least two. */
void output_free(struct output *output);

/* Fills an empty buffer with the next bytes from the offset, and returns the offset of the first, which is later if
 * some were dropped. They end between characters and fit a result's text even once repaired. While `growing`, the
 * first bytes of a last, unfinished character are left for a later read. */
int64_t output_read(const struct output *output, int64_t offset, bool growing, struct buffer *out);
/* The same for a stream of lines, of which it returns only whole ones. */
int64_t output_read_lines(const struct output *output, int64_t offset, struct buffer *out);
