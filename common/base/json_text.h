/* Prints values as compact JSON. Jansson's printer takes several times as long, since it keeps a table against cycles,
 * and it knows neither binary data, which becomes base64 here, nor opaque values, which become null. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

#define JSON_TEXT_EXACT 0

/* Reals get that many digits, or with JSON_TEXT_EXACT the fewest from 15 up that read back as the same number. */
void json_text_append(struct buffer *out, const json_t *value, int digits);
