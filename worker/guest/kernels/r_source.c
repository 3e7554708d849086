#include "worker/guest/kernels/r_source.h"

#include <sys/param.h>

#include "common/base/base64.h"

#define PARSER_MAX_DEPTH 50 /* Of parentheses. */
#define SYMBOL_MAX_BYTES 10000

/* Escapes bytes rather than characters, because R limits the length of a string that has Unicode escapes. An R string
 * cannot hold a NUL, so U+FFFD replaces it. */
static void append_string(struct buffer *out, const char *bytes, size_t len) {
    buffer_append(out, "\"", 1);
    for (size_t i = 0; i < len; i++) {
        unsigned char byte = (unsigned char)bytes[i];
        if (byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\')
            buffer_append(out, &byte, 1);
        else if (byte)
            buffer_printf(out, "\\x%02x", byte);
        else
            buffer_printf(out, "\\xef\\xbf\\xbd");
    }
    buffer_append(out, "\"", 1);
}

/* Whether a map can be written as list(key=value), which makes a symbol of each key. */
static bool has_plain_keys(json_t *map) {
    const char *key;
    size_t key_len;
    json_t *item;
    json_object_keylen_foreach (map, key, key_len, item)
        if (!key_len || key_len > SYMBOL_MAX_BYTES)
            return false;
    return json_object_size(map) > 0;
}

static void append_map(struct buffer *out, json_t *map) {
    bool plain = has_plain_keys(map);
    scoped_buffer struct buffer names = {0};
    const char *key, *separator = "";
    size_t key_len;
    json_t *item;
    buffer_printf(out, "%s", plain ? "list(" : "structure(list(");
    json_object_keylen_foreach (map, key, key_len, item) {
        buffer_printf(out, "%s", separator);
        append_string(plain ? out : &names, key, key_len);
        buffer_append(plain ? out : &names, plain ? "=" : ",", 1);
        r_source_encode(item, out);
        separator = ",";
    }
    if (!plain)
        buffer_printf(out, "),names=c(%scharacter())", names.len ? names.data : "");
    buffer_append(out, ")", 1);
}

void r_source_encode(json_t *value, struct buffer *out) {
    size_t len;
    const char *bytes = value_bytes(value, &len);
    json_int_t integer = json_integer_value(value);
    if (json_is_object(value)) {
        append_map(out, value);
    } else if (json_is_array(value)) {
        buffer_printf(out, "list(");
        for (size_t i = 0; i < json_array_size(value); i++) {
            buffer_append(out, ",", i ? 1 : 0);
            r_source_encode(json_array_get(value, i), out);
        }
        buffer_append(out, ")", 1);
    } else if (value_is_text(value)) {
        append_string(out, bytes, len);
    } else if (value_is_binary(value)) {
        buffer_append(out, "\"", 1);
        base64_encode(out, bytes, len);
        buffer_append(out, "\"", 1);
    } else if (json_is_integer(value)) {
        buffer_printf(out, "%lld%s", integer, integer > INT32_MIN && integer <= INT32_MAX ? "L" : "");
    } else if (json_is_real(value)) {
        buffer_printf(out, "%a", json_real_value(value)); /* R's decimal reader can be off by a bit. */
    } else {
        buffer_printf(out, "%s", json_is_true(value) ? "TRUE" : json_is_false(value) ? "FALSE" : "NULL");
    }
}

/* How deep the parentheses of the value's source go. */
static int depth_of(json_t *value) {
    int deepest = 0;
    size_t index;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item) {
        int depth = depth_of(item);
        deepest = MAX(deepest, depth);
    }
    json_object_foreach (value, key, item) {
        int depth = depth_of(item);
        deepest = MAX(deepest, depth);
    }
    if (!json_is_object(value) || has_plain_keys(value))
        return deepest + (json_is_array(value) || json_is_object(value));
    return 2 + MAX(deepest, 1); /* structure(list(...),names=c(character())) */
}

int r_source_check(json_t *value, struct error *err) {
    if (1 + depth_of(value) > PARSER_MAX_DEPTH)
        return error_set(err, ERROR_INVALID, "R cannot hold data that is nested about %d levels deep",
                         PARSER_MAX_DEPTH);
    return 0;
}
