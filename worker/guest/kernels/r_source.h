/* Turns the guest's messages into R source, because base R has no JSON reader. The R kernel evaluates each line, and
 * answers in JSON like any other. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

/* Appends a value as one line of ASCII R source. Text is given by its UTF-8 bytes, and binary data in base64. */
void r_source_encode(json_t *value, struct buffer *out);
/* Fails if R could not parse a message that has this value in one of its fields. */
int r_source_check(json_t *value, struct error *err);
