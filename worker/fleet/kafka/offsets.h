/* A first-in, first-out queue of rising offsets. It stores runs of consecutive ones, most in two or three bytes. A
 * zeroed struct is an empty queue. */
#pragma once

#include <stdint.h>

#include "common/base/buffer.h"

struct offsets_cursor {
    int64_t offset, run_end;
    size_t at; /* In `runs`, of the run that follows. */
};

struct offsets {
    size_t count;
    struct offsets_cursor first; /* Its offset is the lowest, unless count is 0. Copy it to walk the queue. */
    int64_t end;                 /* One above the highest, unless count is 0. */
    struct buffer runs;          /* For each run after the first: its distance from the one before, and its length. */
    size_t last_length_at;
};

void offsets_push(struct offsets *offsets, int64_t offset); /* It must be above all that are there. */
void offsets_pop(struct offsets *offsets);
void offsets_advance(const struct offsets *offsets, struct offsets_cursor *cursor); /* A push or pop voids a cursor. */
void offsets_clear(struct offsets *offsets);
