/* The packer's place in one root: the folders that it has open, each with its entries in order. A position describes
 * such a place, so that a later save can go straight to it. */
#pragma once

#include <dirent.h>

#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/checkpoint/piece_cache.h"
#include "worker/guest/files/image.h"

struct level {
    struct cached_folder folder;
    int count, next;
    struct dirent **entries;
    struct stat info;
    size_t path_len;
    enum difference difference;
    bool sealed; /* It or a folder above it is closed to its owner, so no hard link can be made through it. */
};

struct cursor {
    const struct archive_root *root;
    int root_fd; /* It outlasts its level, until its last piece has been read. */
    size_t depth;
    size_t recorded;    /* How many of the levels have a record. An unchanged folder gets one only when needed. */
    struct buffer path; /* Of the current entry, below the root. */
    struct level levels[ARCHIVE_MAX_DEPTH];
};

/* Each returns 1 once it has opened a level, and 0 if there is no such folder to enter. A folder that its owner cannot
 * read is opened up until it is left. */
int cursor_enter_root(struct cursor *cursor, struct error *err);
int cursor_enter(struct cursor *cursor, const char *name, const struct stat *info, enum difference difference,
                 struct error *err);
void cursor_leave(struct cursor *cursor);
struct level *cursor_level(struct cursor *cursor); /* The innermost. */
const char *cursor_next(struct cursor *cursor);    /* Moves to that level's next entry, and returns its name. */

struct position cursor_position(const struct cursor *cursor);
/* Only forwards, and not to the root's end. A folder that has gone since counts as empty. */
int cursor_seek(struct cursor *cursor, const struct position *position, struct error *err);

bool cursor_lacks(const struct cursor *cursor, const struct stat *info, mode_t needed); /* That permission. */
int cursor_fail(const struct cursor *cursor, struct error *err); /* To read the current entry, with errno. */
