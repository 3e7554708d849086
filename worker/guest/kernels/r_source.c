#include "worker/guest/kernels/r_source.h"

#include "common/base/base64.h"

/* Bytes, because R limits the length of a string that has Unicode escapes. It has no NUL: U+FFFD stands in. */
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

static void append_map(struct buffer *out, json_t *map) {
    bool plain = json_object_size(map) && !json_object_get(map, ""); /* list() cannot say the others. */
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
