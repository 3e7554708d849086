/* Jansson's json_t is the one model of jobs, replies and frames, in either encoding.
 *
 * What JSON cannot hold is a string whose first byte never occurs in UTF-8: binary data, and "opaque" MessagePack
 * (extensions, integers past 2^63, NaN, maps with keys that are not text) kept verbatim so that it can be echoed.
 * So test input with value_is_text(), never json_is_string(), and encode with the codec, never json_dumps(). */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

#define scoped_json __attribute__((cleanup(json_decrefp)))

json_t *value_text(const char *bytes, size_t len); /* Repairs what is not UTF-8. */
json_t *value_binary(const void *bytes, size_t len);
json_t *value_opaque(const void *msgpack, size_t len);
/* json_pack(), but a mistake in the format or the arguments aborts. */
__attribute__((returns_nonnull)) json_t *value_pack(const char *format, ...);

bool value_is_text(const json_t *value);
bool value_is_binary(const json_t *value);
bool value_is_opaque(const json_t *value);
bool value_equals_text(const json_t *value, const char *text); /* All of it, so a NUL cannot hide a tail. */
/* The content of any of those three, lent; NULL and 0 for anything else. */
const char *value_bytes(const json_t *value, size_t *len);

/* Each takes NULL or a value of any type as the map. */
json_t *value_get(const json_t *map, const char *key);          /* NULL if absent or null. */
const char *value_get_text(const json_t *map, const char *key); /* NULL unless it is text. */
int64_t value_get_int(const json_t *map, const char *key, int64_t otherwise);
bool value_get_flag(const json_t *map, const char *key); /* Whether it is true. */
bool value_has_text(const json_t *map, const char *key, const char *text);
