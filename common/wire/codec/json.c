/* The JSON half of the codec. Jansson parses and prints; this file enforces the limits before it does, and converts the
 * values that JSON cannot hold. */
#include <stdio.h>
#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/wire/codec/formats.h"

/* Jansson takes no limits, and spends some 200 bytes on each `{}`, so count before it builds anything. */
static int check_size(const char *bytes, size_t len, struct error *err) {
    size_t depth = 0, deepest = 0, items = 1;
    bool quoted = false, opened = false;
    for (size_t i = 0; i < len; i++) {
        char c = bytes[i];
        if (quoted) {
            i += c == '\\';
            quoted = c != '"';
        } else if (c > ' ') {
            bool closes = c == ']' || c == '}';
            items += c == ',' || (opened && !closes);
            opened = c == '[' || c == '{';
            quoted = c == '"';
            depth = depth + opened - (closes && depth);
            deepest = depth > deepest ? depth : deepest;
        }
    }
    return codec_check_limits(deepest, items, err);
}

static size_t byte_order_mark(const char *bytes, size_t len) {
    return len >= 3 && memcmp(bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

static const char *skip_blanks(const char *at, const char *end) {
    while (at < end && (unsigned char)*at <= ' ')
        at++;
    return at;
}

/* Finds a key's or a value's end by quotes and brackets alone. NULL if it is cut short. */
static const char *skip_item(const char *at, const char *end) {
    size_t depth = 0;
    for (bool quoted = false; at < end; at++) {
        if (quoted && *at == '\\' && at + 1 < end) {
            at++;
        } else if (quoted || *at == '"') {
            quoted = quoted != (*at == '"');
            if (!quoted && !depth)
                return at + 1;
        } else if (*at == '[' || *at == '{') {
            depth++;
        } else if (!depth && ((unsigned char)*at <= ' ' || strchr(",:]}", *at))) {
            return at;
        } else if ((*at == ']' || *at == '}') && --depth == 0) {
            return at + 1;
        }
    }
    return NULL;
}

/* The item after the separator at *at, which it moves on. */
static bool next_item(const char **at, const char *end, char separator, struct span *item) {
    const char *start = skip_blanks(*at, end);
    if (start == end || *start != separator)
        return false;
    start = skip_blanks(start + 1, end);
    *at = skip_item(start, end);
    *item = (struct span){start, *at ? (size_t)(*at - start) : 0};
    return *at != NULL;
}

void codec_json_members(const char *bytes, size_t len, member_fn *visit, void *arg) {
    const char *at = bytes + byte_order_mark(bytes, len), *end = bytes + len;
    struct span key, value;
    for (char before = '{'; next_item(&at, end, before, &key) && next_item(&at, end, ':', &value); before = ',')
        visit(arg, key, value);
}

json_t *codec_json_decode(const char *bytes, size_t len, struct error *err) {
    size_t mark = byte_order_mark(bytes, len);
    if (check_size(bytes, len, err) < 0)
        return NULL;
    json_error_t problem;
    json_t *value = json_loadb(bytes + mark, len - mark, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (!value)
        error_set(err, ERROR_INVALID, "invalid JSON at line %d, column %d: %s", problem.line, problem.column,
                  problem.text);
    return value;
}

/* json_copy() would cut a key at a NUL. */
static json_t *copy_map(json_t *map) {
    json_t *copy = must(json_object()), *item;
    const char *key;
    size_t len;
    json_object_keylen_foreach (map, key, len, item)
        json_object_setn_nocheck(copy, key, len, item);
    return copy;
}

/* Which precisions every real survives. Jansson takes one for all, and its own 17 prints 0.1 as 0.10000000000000001.
 * Neither implies the other: 2^149 reads back from 15 digits, and not from 16. */
struct exactness {
    bool at_15, at_16;
};

static bool reads_back(double number, int digits) {
    char text[32];
    (void)snprintf(text, sizeof text, "%.*g", digits, number);
    return strtod(text, NULL) == number;
}

/* The value itself if it is plain JSON, else a copy of only the parts that are not. */
static json_t *printable(json_t *value, struct exactness *exact) {
    if (value_is_opaque(value))
        return json_null();
    if (value_is_binary(value)) {
        size_t len;
        const char *bytes = value_bytes(value, &len);
        scoped_buffer struct buffer text = {0};
        base64_encode(&text, bytes, len);
        return must(json_stringn_nocheck(text.data, text.len));
    }
    if (json_is_real(value)) {
        exact->at_15 = exact->at_15 && reads_back(json_real_value(value), 15);
        exact->at_16 = exact->at_16 && reads_back(json_real_value(value), 16);
    }
    json_t *copy = NULL, *item;
    size_t index, key_len;
    const char *key;
    json_array_foreach (value, index, item) {
        scoped_json json_t *changed = printable(item, exact);
        if (changed != item)
            json_array_set(copy = copy ? copy : must(json_copy(value)), index, changed);
    }
    json_object_keylen_foreach (value, key, key_len, item) {
        scoped_json json_t *changed = printable(item, exact);
        if (changed != item)
            json_object_setn_nocheck(copy = copy ? copy : copy_map(value), key, key_len, changed);
    }
    return copy ? copy : json_incref(value);
}

void codec_json_encode(const json_t *value, struct buffer *out) {
    struct exactness exact = {true, true};
    scoped_json json_t *plain = printable((json_t *)value, &exact);
    int digits = exact.at_15 ? 15 : exact.at_16 ? 16 : 17;
    size_t flags = JSON_COMPACT | JSON_ENCODE_ANY | (size_t)JSON_REAL_PRECISION(digits);
    if (json_dump_callback(plain, codec_append, out, flags) < 0)
        abort(); /* Only a cycle or text that is not UTF-8, and value.h makes neither. */
}
