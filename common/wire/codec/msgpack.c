/* The MessagePack half of the codec. msgpack-c reads the scalars. Containers are walked here, because that library
 * allocates whatever length they declare and stops at a depth of 32. */
#include <math.h>
#include <msgpack.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/wire/codec/formats.h"

struct reader {
    const char *bytes;
    size_t len, at, items;
    msgpack_zone zone;
    struct error *err;
};

static json_t *read_value(struct reader *reader, size_t depth);

static json_t *malformed(struct reader *reader, const char *why) {
    error_set(reader->err, ERROR_INVALID, "invalid MessagePack at byte %zu: %s", reader->at, why);
    return NULL;
}

static json_t *verbatim(const struct reader *reader, size_t start) {
    return value_opaque(reader->bytes + start, reader->at - start);
}

/* Most of what is read, and all usual keys, are short text. It is found here without the library's parser. */
static bool read_short_text(struct reader *reader, struct span *text) {
    size_t left = reader->len - reader->at;
    unsigned char first = left ? (unsigned char)reader->bytes[reader->at] : 0;
    if ((first & 0xE0) != 0xA0 || (size_t)(first & 0x1F) >= left)
        return false;
    *text = (struct span){reader->bytes + reader->at + 1, first & 0x1F};
    if (!utf8_is_valid(text->bytes, text->len))
        return false;
    reader->at += 1 + text->len;
    return true;
}

static json_t *read_scalar(struct reader *reader) {
    struct span text;
    if (read_short_text(reader, &text))
        return must(json_stringn_nocheck(text.bytes, text.len));
    size_t start = reader->at;
    msgpack_object item;
    msgpack_unpack_return status = msgpack_unpack(reader->bytes, reader->len, &reader->at, &reader->zone, &item);
    if (status != MSGPACK_UNPACK_SUCCESS && status != MSGPACK_UNPACK_EXTRA_BYTES) {
        reader->at = start;
        return malformed(reader, status == MSGPACK_UNPACK_CONTINUE ? "it declares more than is there" : "unknown type");
    }
    switch (item.type) {
    case MSGPACK_OBJECT_NIL:
        return json_null();
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(item.via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return item.via.u64 > INT64_MAX ? verbatim(reader, start) : must(json_integer(item.via.i64));
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return must(json_integer(item.via.i64));
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return isfinite(item.via.f64) ? must(json_real(item.via.f64)) : verbatim(reader, start);
    case MSGPACK_OBJECT_STR:
        if (!utf8_is_valid(item.via.str.ptr, item.via.str.size))
            return verbatim(reader, start);
        return must(json_stringn_nocheck(item.via.str.size ? item.via.str.ptr : "", item.via.str.size));
    case MSGPACK_OBJECT_BIN:
        return value_binary(item.via.bin.ptr, item.via.bin.size);
    default:
        return verbatim(reader, start);
    }
}

static json_t *read_array(struct reader *reader, size_t count, size_t depth) {
    scoped_json json_t *array = must(json_array());
    for (size_t i = 0; i < count; i++) {
        json_t *item = read_value(reader, depth);
        if (!item)
            return NULL;
        json_array_append_new(array, item);
    }
    return json_incref(array);
}

static json_t *read_map(struct reader *reader, size_t count, size_t depth, size_t start) {
    scoped_json json_t *map = must(json_object());
    bool plain = true;
    for (size_t i = 0; i < count; i++) {
        struct span name;
        scoped_json json_t *key = NULL;
        if (!read_short_text(reader, &name)) {
            if (!(key = read_value(reader, depth)))
                return NULL;
            reader->items--; /* Keys are not counted. */
            plain = plain && value_is_text(key);
            name = (struct span){json_string_value(key), json_string_length(key)};
        }
        scoped_json json_t *item = read_value(reader, depth);
        if (!item)
            return NULL;
        if (plain)
            json_object_setn_nocheck(map, name.bytes, name.len, item);
    }
    return plain ? json_incref(map) : verbatim(reader, start);
}

static bool opens_map(unsigned char first) {
    return (first & 0xF0) == 0x80 || first == 0xDE || first == 0xDF;
}

static bool opens_container(unsigned char first) {
    return opens_map(first) || (first & 0xF0) == 0x90 || first == 0xDC || first == 0xDD;
}

/* Steps over a container's header. False if that is cut short. */
static bool read_count(struct reader *reader, size_t *count) {
    const unsigned char *header = (const unsigned char *)reader->bytes + reader->at;
    size_t width = header[0] < 0xDC ? 0 : (size_t)2 << (header[0] & 1);
    if (width >= reader->len - reader->at)
        return false;
    *count = width ? 0 : header[0] & 0x0F;
    for (size_t i = 1; i <= width; i++)
        *count = *count << 8 | header[i];
    reader->at += 1 + width;
    return true;
}

static json_t *read_value(struct reader *reader, size_t depth) {
    if (reader->at == reader->len)
        return malformed(reader, "it ends too soon");
    size_t start = reader->at, count;
    unsigned char first = (unsigned char)reader->bytes[start];
    if (codec_check_limits(depth + opens_container(first), ++reader->items, reader->err) < 0)
        return NULL;
    if (!opens_container(first))
        return read_scalar(reader);
    if (!read_count(reader, &count))
        return malformed(reader, "it ends too soon");
    if (count > reader->len - reader->at)
        return malformed(reader, "it declares more than is there");
    return opens_map(first) ? read_map(reader, count, depth + 1, start) : read_array(reader, count, depth + 1);
}

/* Steps over one value without building it or recursing. */
static bool skip_value(struct reader *reader, struct span *span) {
    size_t start = reader->at;
    for (uint64_t owed = 1; owed; owed--) {
        if (owed > reader->len - reader->at)
            return false;
        unsigned char first = (unsigned char)reader->bytes[reader->at];
        size_t count = 0;
        msgpack_object item;
        if (opens_container(first) ? !read_count(reader, &count)
                                   : msgpack_unpack(reader->bytes, reader->len, &reader->at, &reader->zone, &item) <= 0)
            return false;
        owed += (uint64_t)count << opens_map(first);
    }
    *span = (struct span){reader->bytes + start, reader->at - start};
    return true;
}

void codec_msgpack_members(const char *bytes, size_t len, member_fn *visit, void *arg) {
    struct reader reader = {.bytes = bytes, .len = len};
    size_t count;
    if (!opens_map((unsigned char)bytes[0]) || !read_count(&reader, &count))
        return;
    if (!msgpack_zone_init(&reader.zone, 16))
        abort();
    for (struct span key, value; count && skip_value(&reader, &key) && skip_value(&reader, &value); count--)
        visit(arg, key, value);
    msgpack_zone_destroy(&reader.zone);
}

json_t *codec_msgpack_decode(const char *bytes, size_t len, struct error *err) {
    struct reader reader = {.bytes = bytes, .len = len, .err = err};
    if (!msgpack_zone_init(&reader.zone, 16))
        abort();
    scoped_json json_t *value = read_value(&reader, 0);
    msgpack_zone_destroy(&reader.zone);
    if (value && reader.at < len)
        return malformed(&reader, "more follows the value");
    return json_incref(value);
}

static void pack_string(msgpack_packer *packer, const json_t *value) {
    size_t len;
    const char *bytes = value_bytes(value, &len);
    if (value_is_binary(value))
        msgpack_pack_bin(packer, len);
    else if (value_is_text(value))
        msgpack_pack_str(packer, len);
    buffer_append(packer->data, bytes, len);
}

static void pack(msgpack_packer *packer, json_t *value) {
    json_t *item;
    size_t index;
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        msgpack_pack_map(packer, json_object_size(value));
        for (void *member = json_object_iter(value); member; member = json_object_iter_next(value, member)) {
            size_t key_len = json_object_iter_key_len(member);
            msgpack_pack_str(packer, key_len);
            buffer_append(packer->data, json_object_iter_key(member), key_len);
            pack(packer, json_object_iter_value(member));
        }
        break;
    case JSON_ARRAY:
        msgpack_pack_array(packer, json_array_size(value));
        json_array_foreach (value, index, item)
            pack(packer, item);
        break;
    case JSON_STRING:
        pack_string(packer, value);
        break;
    case JSON_INTEGER:
        msgpack_pack_int64(packer, json_integer_value(value));
        break;
    case JSON_REAL:
        msgpack_pack_double(packer, json_real_value(value));
        break;
    case JSON_TRUE:
        msgpack_pack_true(packer);
        break;
    case JSON_FALSE:
        msgpack_pack_false(packer);
        break;
    case JSON_NULL:
        msgpack_pack_nil(packer);
        break;
    }
}

static int write_bytes(void *buffer, const char *bytes, size_t len) {
    buffer_append(buffer, bytes, len);
    return 0;
}

void codec_msgpack_encode(const json_t *value, struct buffer *out) {
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, write_bytes);
    pack(&packer, (json_t *)value);
}
