/* Reads a small text file that a flag or an argument names, such as code or API keys, in any of the encodings that
 * editors save. It stops reading at the caller's size limit. */
#pragma once

#include "common/base/buffer.h"

/* Reads the path, or stdin for "-", into an empty buffer as UTF-8: from UTF-8 or, after its mark, UTF-16; and without a
 * byte order mark. ERROR_INVALID past max_bytes, or if it is not such text. */
int text_file_read(const char *path, size_t max_bytes, struct buffer *text, struct error *err);

int text_file_open(const char *path, struct error *err); /* A descriptor to close, also for "-". */
const char *text_file_name(const char *path);            /* For messages. */
