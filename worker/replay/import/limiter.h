/* Cuts oversized texts out of a JSON file as it is read, before anything holds or decodes them. A value in a file may
 * be hundreds of megabytes because of the files in a job, but no code or output that replay can use is nearly so large.
 *
 * A text is a string, or a list of strings as in a notebook. One that passes its limit ends there with a mark, and the
 * importers name it when they find that its job is too large. The strings in a list named `files` share a limit of
 * their own. All else passes unchanged, line breaks included, in UTF-8 or UTF-16. No I/O, and no memory of its own. */
#pragma once

#include <stdbool.h>

#include "common/base/buffer.h"

#define LIMITER_TEXT_MARK " [cut here by replay: the text is over its size limit]"
#define LIMITER_FILES_MARK "\x01 files over the limit" /* No valid JSON has that byte. */

/* The caller sets the first two fields, and leaves the rest zero. An escape counts as one byte. */
struct limiter {
    size_t max_text_bytes, max_files_bytes;

    size_t width;    /* Of a code unit: 1 or 2 bytes, or 0 until two have been read. */
    bool big_endian; /* In UTF-16. */
    unsigned char partial[2];
    size_t partial_len; /* Bytes that wait for the rest of their unit. */

    bool quoted, after_backslash;
    int hex_digits_left;
    int files_matched; /* How much of "files" the latest string is, or -1 if it is something else. */
    bool in_list, in_files;
    size_t used;        /* Of the current limit. */
    bool cutting;       /* The rest of the text is being dropped. */
    bool comma_dropped; /* It has to be put back if the list goes on with something other than a string. */
};

/* Each appends to `out` what is to be kept. */
void limiter_feed(struct limiter *limiter, const void *bytes, size_t len, struct buffer *out);
void limiter_end(struct limiter *limiter, struct buffer *out);
