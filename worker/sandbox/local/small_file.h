/* Reads and writes files of a few lines, such as those of /proc, cgroups and the run directory. Each call blocks,
 * and on failure leaves errno set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/error.h"

#define SMALL_FILE_MAX_BYTES 65536

/* The text, to be freed, cut at the limit and without white space at its end; or NULL. */
char *small_file_read(const char *folder, const char *name);
/* Replaces the content in one write. A new file is for its owner alone. */
PRINTF(3) bool small_file_write(const char *folder, const char *name, const char *format, ...);
int small_file_open(const char *folder, const char *name, int flags);
int small_file_in_memory(const void *bytes, size_t len); /* A descriptor at the start of a copy, or -1. */
/* The path, to be freed, of a file in the folder that has those bytes and that all may read and run; or NULL. It
 * appears whole or not at all, and is named by its content, as workers of two releases may share the folder. */
char *small_file_by_digest(const char *folder, const char *bytes, size_t len);
