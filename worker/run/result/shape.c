#include "worker/run/result/shape.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/utf8.h"

#define MARKER_MAX_BYTES 96
#define ITEM_MAX_BYTES 32  /* A number, or quotes and brackets, with a separator. */
#define ESCAPE_MAX_BYTES 6 /* For one byte of a string. */

static void add_shape(json_t *value, size_t depth, struct shape *shape) {
    shape->items++;
    shape->most_bytes += ITEM_MAX_BYTES + ESCAPE_MAX_BYTES * json_string_length(value);
    shape->tagged |= json_is_string(value) && !value_is_text(value);
    depth += json_is_array(value) || json_is_object(value);
    if (depth > shape->depth)
        shape->depth = depth;
    size_t index, key_len;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item)
        add_shape(item, depth, shape);
    json_object_keylen_foreach (value, key, key_len, item) {
        shape->most_bytes += ITEM_MAX_BYTES + ESCAPE_MAX_BYTES * key_len;
        shape->nul_key |= strlen(key) != key_len;
        add_shape(item, depth, shape);
    }
}

struct shape shape_of(json_t *value) {
    struct shape shape = {0};
    add_shape(value, 0, &shape);
    return shape;
}

size_t shape_size(enum encoding encoding, const json_t *value) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(encoding, value, &bytes);
    return bytes.len;
}

size_t shape_largest_size(const json_t *value) {
    size_t json = shape_size(ENCODING_JSON, value), msgpack = shape_size(ENCODING_MSGPACK, value);
    return json > msgpack ? json : msgpack;
}

struct text_ends text_ends_of(const json_t *whole) {
    size_t len;
    const char *bytes = value_bytes(whole, &len);
    bytes = bytes ? bytes : "";
    return (struct text_ends){bytes, bytes, len, len, (int64_t)len};
}

bool text_ends_fit(const struct text_ends *ends, size_t max_len) {
    return ends->size == (int64_t)ends->head_len && ends->head_len <= max_len &&
           utf8_is_valid(ends->head, ends->head_len);
}

static size_t repaired_len(const char *bytes, size_t len) {
    size_t grown = len;
    for (size_t at = 0; (at += utf8_valid_prefix(bytes + at, len - at)) < len; at++)
        grown += 2; /* One byte becomes U+FFFD. */
    return grown;
}

/* How many of the first bytes fit in room once repaired, ending between characters. */
static size_t fit_head(const char *bytes, size_t len, size_t room) {
    for (len = MIN(len, room);;) {
        len -= utf8_unfinished_suffix(bytes, len);
        size_t needed = repaired_len(bytes, len);
        if (needed <= room)
            return len;
        len -= (needed - room + 2) / 3;
    }
}

/* Likewise the last bytes before end. */
static size_t fit_tail(const char *end, size_t len, size_t room) {
    for (len = MIN(len, room);;) {
        for (int i = 0; i < 3 && len && ((unsigned char)*(end - len) & 0xC0) == 0x80; i++)
            len--;
        size_t needed = repaired_len(end - len, len);
        if (needed <= room)
            return len;
        len -= (needed - room + 2) / 3;
    }
}

json_t *text_excerpt(const struct text_ends *ends, size_t max_len, const char *advice) {
    if (ends->size == (int64_t)ends->head_len && ends->head_len <= max_len &&
        repaired_len(ends->head, ends->head_len) <= max_len)
        return value_text(ends->head, ends->head_len);
    size_t room = (max_len - MARKER_MAX_BYTES) / 2;
    const char *end = ends->tail + ends->tail_len;
    size_t head_len = fit_head(ends->head, ends->head_len, room);
    size_t tail_len = fit_tail(end, MIN(ends->tail_len, (size_t)ends->size - head_len), room);
    scoped_buffer struct buffer text = {0};
    utf8_append_repaired(&text, ends->head, head_len);
    buffer_printf(&text, "\n[... %lld bytes omitted", (long long)(ends->size - (int64_t)(head_len + tail_len)));
    if (advice)
        buffer_printf(&text, "; %s", advice);
    buffer_printf(&text, " ...]\n");
    utf8_append_repaired(&text, end - tail_len, tail_len);
    return value_text(text.data, text.len);
}
