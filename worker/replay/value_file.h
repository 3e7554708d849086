/* A file of JSON values, one a line, that are appended and then read back by offset. Plans and journals are kept in
 * one, so that memory does not grow with the number of runs. A failed read or write is remembered, and
 * value_file_check() reports it. */
#pragma once

#include <stdio.h>

#include "common/base/value.h"

struct value_file {
    FILE *stream;
    int64_t size;
    int error_number; /* The errno of a read or write that failed, or 0. */
};

/* An unnamed file in TMPDIR. */
FILE *scratch_file_open(struct error *err);
int value_file_open(struct value_file *file, struct error *err);
/* Returns where the value is. It is in the file by then, and so outlives the process. */
int64_t value_file_append(struct value_file *file, const json_t *value);
/* The value at *offset, which it moves to the next. NULL at the end, and at a line that is not whole. */
json_t *value_file_read(struct value_file *file, int64_t *offset);
int value_file_check(const struct value_file *file, struct error *err);
void value_file_close(struct value_file *file); /* Also one that is all zeroes. */
