/* Checks UTF-8. Output from a sandbox is arbitrary bytes that arrive in arbitrary pieces, while replies, errors and
 * logs must be valid text. This module allocates nothing; the function that repairs text is in buffer.h. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* How many leading bytes form whole, valid characters. */
size_t utf8_valid_prefix(const char *bytes, size_t len);
bool utf8_is_valid(const char *bytes, size_t len);
/* How many trailing bytes begin a character that later bytes could complete: 0 to 3. */
size_t utf8_unfinished_suffix(const char *bytes, size_t len);
