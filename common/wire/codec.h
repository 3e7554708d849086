/* Encodes and decodes a value (value.h) as JSON or MessagePack. Jobs, replies and frames all pass through here.
 * Decoding takes memory in proportion to the bytes present, whatever lengths they declare. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

#define CODEC_MAX_DEPTH 100
#define CODEC_MAX_ITEMS 200000 /* Values in one message, not counting keys. */

enum encoding { ENCODING_JSON, ENCODING_MSGPACK };

/* By content: MessagePack if the first byte opens a map. */
enum encoding codec_detect(const void *bytes, size_t len);
/* Exactly one value. NULL and ERROR_INVALID otherwise. */
json_t *codec_decode(enum encoding encoding, const void *bytes, size_t len, struct error *err);
/* From a map that codec_decode() refuses: those of its members, named in the NULL-ended `keys`, that can be read on
 * their own. Never NULL. An integer too large for Jansson comes back as the text of its digits. */
json_t *codec_salvage(enum encoding encoding, const void *bytes, size_t len, const char *const *keys);
/* Appends. In JSON, binary data becomes base64 and an opaque value null. */
void codec_encode(enum encoding encoding, const json_t *value, struct buffer *out);
