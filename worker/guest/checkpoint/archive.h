/* The archive in which a checkpoint holds the sandbox's folders. packer.c writes it as a sequence of pieces, and
 * unpacker.c restores the folders from them. docs/durable.md has the format.
 *
 * Where a piece ends depends only on nearby content, so a change to one file leaves the other pieces as they were. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

#define ARCHIVE_VERSION 1
#define ARCHIVE_MAX_DEPTH 256

struct archive_root {
    const char *name; /* In the archive. A list of roots ends with one that has none. */
    const char *path;
    bool rewritten; /* Its files are made anew each time: their times mean nothing, and their content shifts. */
};

enum record_kind {
    RECORD_ROOT = 1, /* number: the version. text: the root's name. Open until its END, as are the next two. */
    RECORD_FOLDER,   /* text: its name. */
    RECORD_FILE,
    RECORD_END,       /* mode, and number: the time of the last change, in nanoseconds. */
    RECORD_DATA,      /* text: the open file's next bytes. */
    RECORD_HOLE,      /* number: how many zeroes follow in it. */
    RECORD_SYMLINK,   /* text: its name, a NUL and the target. number: the time. */
    RECORD_HARD_LINK, /* text: its name, a NUL and an earlier file's path below the root. */
    RECORD_PIPE,      /* text: its name. mode and number: as for END. */
};

/* Big-endian, and followed by len bytes of text. */
struct record_head {
    uint16_t kind, mode;
    uint32_t len;
    uint64_t number;
};

struct packer;
struct unpacker;

struct packer *packer_open(const struct archive_root *roots); /* Borrows roots. A missing one is left out. */
/* Replaces the buffer's content with the next piece and returns 1. Returns 0 after the last. */
int packer_next(struct packer *packer, struct buffer *piece, struct error *err);
void packer_close(struct packer *packer);

struct unpacker *unpacker_open(const struct archive_root *roots); /* Borrows roots. Writes only below them. */
/* ERROR_INVALID: it is not an archive's next piece. After any error, only close the unpacker. */
int unpacker_feed(struct unpacker *unpacker, const char *piece, size_t len, struct error *err);
bool unpacker_is_whole(const struct unpacker *unpacker); /* Whether an archive may end here. */
void unpacker_close(struct unpacker *unpacker);
