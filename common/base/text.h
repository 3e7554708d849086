/* Small tests on C strings that several folders need. Functions that allocate strings are in memory.h. */
#pragma once

#include <stdbool.h>

const char *text_after(const char *text, const char *prefix); /* The rest of text, or NULL if it begins otherwise. */
int text_compare(const void *a, const void *b);               /* For qsort() on an array of strings. */
bool text_is_plain_path(const char *path); /* It is relative, and no part of it is empty, `.` or `..`. */
