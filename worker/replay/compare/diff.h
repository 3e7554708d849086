/* Writes a short line diff of two texts for the reports. Its time and size are bounded, so it shows only the lines
 * near the first differences. No I/O. */
#pragma once

#include "worker/replay/compare/rules.h"

#define DIFF_MAX_LINES 60

/* Appends lines that begin with a space, `-` (only in a), `+` (only in b) or `@` (something is left out). */
void diff_lines(const struct rules *rules, struct slice a, struct slice b, struct buffer *out);
