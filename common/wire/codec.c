#include <string.h>

#include "common/base/json_text.h"
#include "common/base/memory.h"
#include "common/wire/codec/formats.h"

#define SALVAGE_MAX_BYTES (32 * KIB)

enum encoding codec_detect(const void *bytes, size_t len) {
    unsigned char first = len ? *(const unsigned char *)bytes : 0;
    return (first & 0xF0) == 0x80 || first == 0xDE || first == 0xDF ? ENCODING_MSGPACK : ENCODING_JSON;
}

json_t *codec_decode(enum encoding encoding, const void *bytes, size_t len, struct error *err) {
    if (!len) {
        error_set(err, ERROR_INVALID, "the value is empty");
        return NULL;
    }
    return encoding == ENCODING_JSON ? codec_json_decode(bytes, len, err) : codec_msgpack_decode(bytes, len, err);
}

struct salvage {
    enum encoding encoding;
    const char *const *keys;
    json_t *found;
};

static json_t *decode_small(enum encoding encoding, struct span span) {
    if (span.len > SALVAGE_MAX_BYTES)
        return NULL;
    struct error ignored;
    json_t *value = codec_decode(encoding, span.bytes, span.len, &ignored);
    if (value || encoding != ENCODING_JSON || !span.len)
        return value;
    scoped_text char *text = memory_copy(span.bytes, span.len);
    size_t sign = *text == '-', digits = strspn(text + sign, "0123456789");
    return digits && sign + digits == span.len ? value_text(text, span.len) : NULL;
}

static void keep_member(void *arg, struct span key, struct span value) {
    const struct salvage *salvage = arg;
    scoped_json json_t *name = decode_small(salvage->encoding, key);
    for (const char *const *wanted = salvage->keys; *wanted; wanted++)
        if (value_equals_text(name, *wanted))
            json_object_set_new(salvage->found, *wanted, decode_small(salvage->encoding, value));
}

json_t *codec_salvage(enum encoding encoding, const void *bytes, size_t len, const char *const *keys) {
    struct salvage salvage = {encoding, keys, must(json_object())};
    if (len)
        (encoding == ENCODING_JSON ? codec_json_members : codec_msgpack_members)(bytes, len, keep_member, &salvage);
    return salvage.found;
}

void codec_encode(enum encoding encoding, const json_t *value, struct buffer *out) {
    if (encoding == ENCODING_JSON)
        json_text_append(out, value, JSON_TEXT_EXACT);
    else
        codec_msgpack_encode(value, out);
}

int codec_check_limits(size_t depth, size_t items, struct error *err) {
    if (depth > CODEC_MAX_DEPTH)
        return error_set(err, ERROR_INVALID, "nested more than %d levels deep", CODEC_MAX_DEPTH);
    if (items > CODEC_MAX_ITEMS)
        return error_set(err, ERROR_INVALID, "more than %d values", CODEC_MAX_ITEMS);
    return 0;
}
