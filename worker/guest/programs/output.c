#include "worker/guest/programs/output.h"

#include <assert.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define READ_MAX_BYTES ((int64_t)64 << 10)
/* Repairing bytes that are not UTF-8 can triple their size, and the result holds the exact bytes as well. */
#define BINARY_READ_MAX_BYTES (16 * KIB)
#define EVIDENCE_BYTES 256

static size_t block_index(int64_t offset) {
    return (size_t)(offset / OUTPUT_BLOCK_BYTES % OUTPUT_MAX_BLOCKS);
}

int64_t output_block_count(const struct output *output) {
    return (output->end - output->start + OUTPUT_BLOCK_BYTES - 1) / OUTPUT_BLOCK_BYTES;
}

void output_drop_block(struct output *output) {
    assert(output_block_count(output) > 1);
    free(output->blocks[block_index(output->start)]);
    output->blocks[block_index(output->start)] = NULL;
    output->start += OUTPUT_BLOCK_BYTES;
}

void output_append(struct output *output, const char *bytes, size_t len) {
    for (size_t done = 0; done < len;) {
        int64_t used = output->end % OUTPUT_BLOCK_BYTES;
        if (!used && output_block_count(output) == OUTPUT_MAX_BLOCKS)
            output_drop_block(output);
        if (!used)
            output->blocks[block_index(output->end)] = must(malloc(OUTPUT_BLOCK_BYTES));
        size_t step = MIN(len - done, (size_t)(OUTPUT_BLOCK_BYTES - used));
        memcpy(output->blocks[block_index(output->end)] + used, bytes + done, step);
        output->end += (int64_t)step;
        done += step;
    }
}

void output_free(struct output *output) {
    for (size_t i = 0; i < COUNT_OF(output->blocks); i++)
        free(output->blocks[i]);
    *output = (struct output){0};
}

static void copy(const struct output *output, int64_t from, int64_t to, struct buffer *out) {
    for (int64_t step; from < to; from += step) {
        step = MIN(to - from, OUTPUT_BLOCK_BYTES - from % OUTPUT_BLOCK_BYTES);
        buffer_append(out, output->blocks[block_index(from)] + from % OUTPUT_BLOCK_BYTES, (size_t)step);
    }
}

/* The offset of the next character, if this one is inside a character. */
static int64_t skip_continuation(const struct output *output, int64_t offset) {
    int64_t last = MIN(offset + 3, output->end);
    while (offset < last && (output->blocks[block_index(offset)][offset % OUTPUT_BLOCK_BYTES] & 0xC0) == 0x80)
        offset++;
    return offset;
}

/* Binary output can end in what looks like the start of a character, and its reader must not wait for the rest. */
static bool ends_as_text(const struct output *output) {
    int64_t from = MAX(output->start, output->end - EVIDENCE_BYTES);
    scoped_buffer struct buffer last = {0};
    copy(output, from ? skip_continuation(output, from) : 0, output->end, &last);
    return utf8_is_valid(last.data, last.len - utf8_unfinished_suffix(last.data, last.len));
}

int64_t output_read(const struct output *output, int64_t offset, bool growing, struct buffer *out) {
    assert(!out->len);
    int64_t from = offset < output->start ? skip_continuation(output, output->start) : MIN(offset, output->end);
    copy(output, from, MIN(output->end, from + READ_MAX_BYTES), out);
    size_t unfinished = utf8_unfinished_suffix(out->data, out->len);
    if (unfinished && (from + (int64_t)out->len < output->end || (growing && ends_as_text(output))))
        out->len -= unfinished;
    size_t valid = utf8_valid_prefix(out->data, out->len);
    if (valid >= BINARY_READ_MAX_BYTES)
        out->len = valid;
    else if (out->len > BINARY_READ_MAX_BYTES)
        out->len = BINARY_READ_MAX_BYTES - utf8_unfinished_suffix(out->data, BINARY_READ_MAX_BYTES);
    return from;
}

int64_t output_read_lines(const struct output *output, int64_t offset, struct buffer *out) {
    int64_t from = output_read(output, offset, false, out);
    const char *first_end = from > offset && out->len ? memchr(out->data, '\n', out->len) : NULL;
    if (first_end) { /* What was dropped may have held this line's beginning. */
        from += first_end + 1 - out->data;
        out->len = 0;
        output_read(output, from, false, out);
    }
    const char *last_end = out->len ? memrchr(out->data, '\n', out->len) : NULL;
    if (last_end)
        out->len = (size_t)(last_end + 1 - out->data);
    return from;
}
