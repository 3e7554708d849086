/* The JSON and MessagePack halves of the codec, which codec.c chooses between. Other folders use codec.h. */
#pragma once

#include "common/wire/codec.h"

json_t *codec_json_decode(const char *bytes, size_t len, struct error *err);
json_t *codec_msgpack_decode(const char *bytes, size_t len, struct error *err);
void codec_msgpack_encode(const json_t *value, struct buffer *out);

/* Where a value lies in the input. */
struct span {
    const char *bytes;
    size_t len;
};
typedef void member_fn(void *arg, struct span key, struct span value);
/* Each visits the complete members of the map that opens the input, whatever their size and depth. It stops at the
 * first one whose end it cannot find. */
void codec_json_members(const char *bytes, size_t len, member_fn *visit, void *arg);
void codec_msgpack_members(const char *bytes, size_t len, member_fn *visit, void *arg);

int codec_check_limits(size_t depth, size_t items, struct error *err);
