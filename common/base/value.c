#include "common/base/value.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/base/utf8.h"

enum { TAG_OPAQUE = 0xFE, TAG_BINARY = 0xFF };

json_t *value_text(const char *bytes, size_t len) {
    if (utf8_is_valid(bytes, len))
        return must(json_stringn_nocheck(len ? bytes : "", len));
    scoped_buffer struct buffer repaired = {0};
    utf8_append_repaired(&repaired, bytes, len);
    return must(json_stringn_nocheck(repaired.data, repaired.len));
}

static json_t *tagged(unsigned char tag, const void *bytes, size_t len) {
    scoped_buffer struct buffer text = {0};
    buffer_reserve(&text, len + 1);
    buffer_append(&text, &tag, 1);
    buffer_append(&text, bytes, len);
    return must(json_stringn_nocheck(text.data, text.len));
}

json_t *value_binary(const void *bytes, size_t len) {
    return tagged(TAG_BINARY, bytes, len);
}

json_t *value_opaque(const void *msgpack, size_t len) {
    return tagged(TAG_OPAQUE, msgpack, len);
}

json_t *value_pack(const char *format, ...) {
    va_list args;
    va_start(args, format);
    json_error_t problem;
    json_t *value = json_vpack_ex(&problem, 0, format, args);
    va_end(args);
    if (!value) {
        (void)fprintf(stderr, "sandfleet: cannot pack %s: %s\n", format, problem.text);
        abort();
    }
    return value;
}

static int first_byte(const json_t *value) {
    return json_is_string(value) ? (unsigned char)json_string_value(value)[0] : -1;
}

bool value_is_text(const json_t *value) {
    return json_is_string(value) && first_byte(value) < TAG_OPAQUE;
}

bool value_is_binary(const json_t *value) {
    return first_byte(value) == TAG_BINARY;
}

bool value_is_opaque(const json_t *value) {
    return first_byte(value) == TAG_OPAQUE;
}

bool value_equals_text(const json_t *value, const char *text) {
    return value_is_text(value) && json_string_length(value) == strlen(text) && !strcmp(json_string_value(value), text);
}

const char *value_bytes(const json_t *value, size_t *len) {
    size_t tag_len = first_byte(value) >= TAG_OPAQUE;
    *len = json_string_length(value) - tag_len;
    return json_is_string(value) ? json_string_value(value) + tag_len : NULL;
}

json_t *value_get(const json_t *map, const char *key) {
    json_t *value = json_object_get(map, key);
    return json_is_null(value) ? NULL : value;
}

const char *value_get_text(const json_t *map, const char *key) {
    const json_t *value = json_object_get(map, key);
    return value_is_text(value) ? json_string_value(value) : NULL;
}

int64_t value_get_int(const json_t *map, const char *key, int64_t otherwise) {
    const json_t *value = json_object_get(map, key);
    return json_is_integer(value) ? json_integer_value(value) : otherwise;
}

bool value_get_flag(const json_t *map, const char *key) {
    return json_is_true(json_object_get(map, key));
}

bool value_has_text(const json_t *map, const char *key, const char *text) {
    return value_equals_text(json_object_get(map, key), text);
}
