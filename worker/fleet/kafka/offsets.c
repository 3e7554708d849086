#include "worker/fleet/kafka/offsets.h"

#include <assert.h>

/* Seven bits a byte, lowest first. The top bit says that more follow. */
static void put_number(struct buffer *out, int64_t number) {
    for (uint64_t rest = (uint64_t)number; rest; rest >>= 7)
        buffer_append(out, &(uint8_t){(uint8_t)((rest & 0x7F) | (rest > 0x7F ? 0x80 : 0))}, 1);
}

static int64_t take_number(const struct buffer *in, size_t *at) {
    uint64_t number = 0;
    for (unsigned shift = 0;; shift += 7) {
        uint8_t byte = (uint8_t)in->data[(*at)++];
        number |= (uint64_t)(byte & 0x7F) << shift;
        if (byte <= 0x7F)
            return (int64_t)number;
    }
}

void offsets_push(struct offsets *offsets, int64_t offset) {
    assert(!offsets->count || offset >= offsets->end);
    if (!offsets->count) {
        offsets->first = (struct offsets_cursor){.offset = offset, .run_end = offset + 1};
    } else if (offset > offsets->end) {
        put_number(&offsets->runs, offset - offsets->end);
        offsets->last_length_at = offsets->runs.len;
        put_number(&offsets->runs, 1);
    } else if (offsets->first.at == offsets->runs.len) {
        offsets->first.run_end++;
    } else {
        int64_t length = take_number(&offsets->runs, &(size_t){offsets->last_length_at});
        offsets->runs.len = offsets->last_length_at;
        put_number(&offsets->runs, length + 1);
    }
    offsets->end = offset + 1;
    offsets->count++;
}

void offsets_advance(const struct offsets *offsets, struct offsets_cursor *cursor) {
    if (++cursor->offset < cursor->run_end || cursor->at == offsets->runs.len)
        return;
    cursor->offset += take_number(&offsets->runs, &cursor->at);
    cursor->run_end = cursor->offset + take_number(&offsets->runs, &cursor->at);
}

void offsets_pop(struct offsets *offsets) {
    assert(offsets->count);
    offsets->count--;
    offsets_advance(offsets, &offsets->first);
    size_t used = offsets->first.at, left = offsets->runs.len - used;
    if (used <= left / 4)
        return;
    struct buffer rest = {0}; /* A new one, since a buffer never shrinks. */
    if (left)
        buffer_append(&rest, offsets->runs.data + used, left);
    buffer_free(&offsets->runs);
    offsets->runs = rest;
    offsets->last_length_at = left ? offsets->last_length_at - used : 0;
    offsets->first.at = 0;
}

void offsets_clear(struct offsets *offsets) {
    buffer_free(&offsets->runs);
    *offsets = (struct offsets){0};
}
