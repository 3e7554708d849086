/* Takes items in any order and gives them back in the order of their places. Past a budget of memory, those that wait
 * go to a nameless file in $TMPDIR. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

struct reorder_limits {
    size_t places;
    size_t memory_bytes;
    int64_t waiting_bytes; /* Above this, no new place may be reserved. Reserved places may still be filled. */
};

struct reorder;

struct reorder *reorder_open(struct reorder_limits limits);
bool reorder_is_full(const struct reorder *reorder);
bool reorder_is_empty(const struct reorder *reorder);
uint64_t reorder_reserve(struct reorder *reorder); /* The next place. It must not be full. */
/* Copies the bytes. If the file cannot take them, they stay in memory and it counts as full until they have left. */
void reorder_fill(struct reorder *reorder, uint64_t place, int64_t tag, const void *bytes, size_t len);
/* 1 with the first place's tag, and its bytes appended to out; 0 if that place is not filled yet; or -1. */
int reorder_take(struct reorder *reorder, int64_t *tag, struct buffer *out, struct error *err);
void reorder_close(struct reorder *reorder);
