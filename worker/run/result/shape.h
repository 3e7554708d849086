/* Measures values and shortens texts that came from a sandbox, so that a result or an event stays within the limits
 * of a reply. It does no I/O. */
#pragma once

#include "common/wire/codec.h"

/* The bounds on a value within a reply. They leave room for what wraps it: `meta`, a history, a recording. */
#define VALUE_MAX_DEPTH 90
#define VALUE_MAX_ITEMS (CODEC_MAX_ITEMS - 20000)

struct shape {
    size_t depth, items;
    size_t most_bytes; /* No encoding of it is longer. */
    bool tagged;       /* It holds binary or opaque data. */
    bool nul_key;      /* Jansson can write such a key, but not read it. */
};

struct shape shape_of(json_t *value);
size_t shape_size(enum encoding encoding, const json_t *value);
size_t shape_largest_size(const json_t *value); /* In either encoding. */

/* Bytes of which only the two ends may be at hand. If all are, both ends are the whole. */
struct text_ends {
    const char *head, *tail;
    size_t head_len, tail_len;
    int64_t size;
};

struct text_ends text_ends_of(const json_t *whole);
/* Whether the bytes themselves can be the text. */
bool text_ends_fit(const struct text_ends *ends, size_t max_len);
/* Valid UTF-8 of at most max_len (256 or more) bytes: all of it, or else its ends around a marker, which ends with
 * the advice (at most 44 bytes) unless that is NULL. */
json_t *text_excerpt(const struct text_ends *ends, size_t max_len, const char *advice);
