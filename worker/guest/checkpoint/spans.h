/* Remembers the pieces of one root from one save to the next, so that a save can repeat the keys of those that no
 * change has reached, and pack only the rest.
 *
 * A span is the pieces between two positions: a single piece, or more if a file goes on past its end. The packer goes
 * on from the end of the spans that were repeated, until it ends a piece where an old span began. */
#pragma once

#include "common/base/buffer.h"
#include "common/wire/frame.h"

/* A place between two entries of a root. Its texts are allocated. */
struct position {
    /* Of the entry before it, below the root. It ends in a slash at a folder's start, and is empty at the root's end.
     */
    char *path;
    char *levels;    /* A digit for each open folder: its difference from the image. */
    size_t recorded; /* How many of those have a record. */
};

struct saved_piece {
    char key[GUEST_KEY_BYTES];
    char recipe[GUEST_KEY_BYTES]; /* See piece_cache.h. */
    bool has_recipe;
    bool is_recent; /* One of its files has changed lately or may be changing, so the next save looks again. */
    bool has_links; /* One of its files has several names. */
};

struct span_list {
    struct buffer spans, pieces;
    size_t ended_pieces; /* How many of the pieces are in a span. */
    bool is_whole;
};

/* A zeroed one has had no save. */
struct spans {
    struct span_list last, made;
    json_t *keys;     /* Of `last`, by recipe. NULL until one is looked up. */
    bool may_repeat;  /* All changes since `last` have been marked. */
    bool has_changes; /* At least one change has been marked. */
    bool is_short;    /* There was no memory for some of `made`. */
    bool is_in_step;  /* The save stands at the start of the span `next` of `last`, or is repeating it. */
    size_t next, repeated;
};

void spans_free(struct spans *spans);

/* What the last save made, whole or not, becomes the one to compare with. */
void spans_begin_save(struct spans *spans, bool may_repeat);
/* Says that something other than a folder was changed, made or removed. Its path is below the root and begins with a
 * slash, or is NULL if it is elsewhere on the mount. Call it before the next two. */
void spans_mark(struct spans *spans, const char *path);
/* The next piece's key, if it is as in the last save and is among the keys of `known`. Otherwise NULL, and the packer
 * must make that piece. Lent until the next save. */
const char *spans_repeat(struct spans *spans, const json_t *known);
const struct position *spans_repeated_end(const struct spans *spans); /* Of the span that was repeated last. */
bool spans_have_ended(const struct spans *spans);                     /* That span has ended the root. */
const char *spans_find(struct spans *spans, const char recipe[GUEST_KEY_BYTES]); /* A key of the last save, or NULL. */

void spans_add_piece(struct spans *spans, const struct saved_piece *piece);
void spans_end_span(struct spans *spans, struct position end); /* Takes its texts. */
