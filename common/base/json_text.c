#include "common/base/json_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/base64.h"

#define NUMBER_MAX_BYTES 32

static void put(struct buffer *out, const char *text) {
    buffer_append(out, text, strlen(text));
}

static void append_escape(struct buffer *out, char c) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt", hex[] = "0123456789ABCDEF";
    const char *found = c ? strchr(special, c) : NULL;
    if (found)
        buffer_append(out, (char[]){'\\', letters[found - special]}, 2);
    else
        buffer_append(out, (char[]){'\\', 'u', '0', '0', hex[c >> 4], hex[c & 15]}, 6);
}

static void append_text(struct buffer *out, const char *text, size_t len) {
    size_t plain_from = 0;
    put(out, "\"");
    for (size_t at = 0; at < len; at++) {
        if ((unsigned char)text[at] >= ' ' && text[at] != '"' && text[at] != '\\')
            continue;
        buffer_append(out, text + plain_from, at - plain_from);
        append_escape(out, text[at]);
        plain_from = at + 1;
    }
    buffer_append(out, text + plain_from, len - plain_from);
    put(out, "\"");
}

static void append_string(struct buffer *out, const json_t *value) {
    size_t len;
    const char *bytes = value_bytes(value, &len);
    if (value_is_text(value)) {
        append_text(out, bytes, len);
    } else if (value_is_binary(value)) {
        put(out, "\"");
        base64_encode(out, bytes, len);
        put(out, "\"");
    } else {
        put(out, "null");
    }
}

/* 17 digits always read back, but they print 0.1 as 0.10000000000000001. */
static int exact_digits(double number) {
    int digits = 15;
    for (char text[NUMBER_MAX_BYTES]; digits < 17; digits++) {
        (void)snprintf(text, sizeof text, "%.*g", digits, number);
        if (strtod(text, NULL) == number)
            break;
    }
    return digits;
}

/* Jansson prints the number, because its output does not depend on the locale. */
static void append_real(struct buffer *out, const json_t *value, int digits) {
    size_t flags =
        JSON_ENCODE_ANY | (size_t)JSON_REAL_PRECISION(digits ? digits : exact_digits(json_real_value(value)));
    buffer_commit(out, json_dumpb(value, buffer_reserve(out, NUMBER_MAX_BYTES), NUMBER_MAX_BYTES, flags));
}

static void append_integer(struct buffer *out, json_int_t number) {
    char *room = buffer_reserve(out, NUMBER_MAX_BYTES);
    buffer_commit(out, (size_t)snprintf(room, NUMBER_MAX_BYTES, "%" JSON_INTEGER_FORMAT, number));
}

void json_text_append(struct buffer *out, const json_t *value, int digits) {
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        put(out, "{");
        for (void *member = json_object_iter((json_t *)value); member;) {
            append_text(out, json_object_iter_key(member), json_object_iter_key_len(member));
            put(out, ":");
            json_text_append(out, json_object_iter_value(member), digits);
            if ((member = json_object_iter_next((json_t *)value, member)))
                put(out, ",");
        }
        put(out, "}");
        break;
    case JSON_ARRAY:
        put(out, "[");
        for (size_t i = 0; i < json_array_size(value); i++) {
            put(out, i ? "," : "");
            json_text_append(out, json_array_get(value, i), digits);
        }
        put(out, "]");
        break;
    case JSON_STRING:
        append_string(out, value);
        break;
    case JSON_INTEGER:
        append_integer(out, json_integer_value(value));
        break;
    case JSON_REAL:
        append_real(out, value, digits);
        break;
    case JSON_TRUE:
        put(out, "true");
        break;
    case JSON_FALSE:
        put(out, "false");
        break;
    case JSON_NULL:
        put(out, "null");
        break;
    }
}
