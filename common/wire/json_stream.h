/* Cuts a file into JSON values, however it was saved: one a line, pretty-printed, or in arrays; with a byte order mark,
 * CRLF or blank lines; in UTF-8 or UTF-16. It goes by quotes and brackets alone, so the caller still decodes each item.
 * After an error it goes on at the next line that can begin a value. No I/O; it holds one item at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/error.h"

#define JSON_STREAM_MAX_DEPTH 200

struct json_item {
    const char *bytes; /* Lent until the next call. */
    size_t len;
    size_t values;  /* About how many it holds, which bounds the cost of decoding it. */
    int64_t line;   /* Where it begins, from 1. */
    uint64_t array; /* Which outermost array it is an element of, from 1; 0 if none. */
};

enum json_stream_step {
    JSON_STREAM_ITEM,
    JSON_STREAM_FAULT, /* err says what; the item has its line and array, and what there was of its bytes. */
    JSON_STREAM_MORE,  /* Feed it, or end it. */
    JSON_STREAM_END,
};

struct json_stream;

struct json_stream *json_stream_open(size_t max_item_bytes);
/* From now on, the further lines that are skipped after an error are reported as an error of their own. */
void json_stream_report_skips(struct json_stream *stream);
void json_stream_feed(struct json_stream *stream, const void *bytes, size_t len); /* Copies. */
void json_stream_end(struct json_stream *stream);
enum json_stream_step json_stream_next(struct json_stream *stream, struct json_item *item, struct error *err);
void json_stream_close(struct json_stream *stream);
