/* The archive in which a checkpoint holds the sandbox's folders. packer.c writes it as a sequence of pieces, and
 * unpacker.c restores the folders from them. docs/internals/checkpoints.md has the format.
 *
 * Where a piece ends depends only on nearby content, so a change to one file leaves the other pieces as they were. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"
#include "common/wire/frame.h"

#define ARCHIVE_MAX_DEPTH 256
#define ARCHIVE_MAX_ROOTS 5

enum root_kind {
    ROOT_PLAIN, /* All that a folder holds, as one user's. This is version 1, which release 0.1.0 reads. */
    ROOT_OWNED, /* The same with owners, in version 2. The guest must act as root. */
    ROOT_IMAGE, /* Likewise, but only the difference from the image (files/image.h), of which it is the top. */
};

struct archive_root {
    const char *name; /* In the archive. A list of roots ends with one that has none. */
    const char *path;
    bool rewritten; /* Its files are made anew each time: their times mean nothing, and their content shifts. */
    enum root_kind kind;
    const char *skipped; /* A path below it, beginning with a slash, that is left as it is. Or NULL. */
};

static inline int archive_version(const struct archive_root *root) {
    return root->kind == ROOT_PLAIN ? 1 : 2;
}

/* A folder's entries come in the order of their names. In an image, a FOLDER or the ROOT has no others: whatever else
 * the image has there was deleted. */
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
    /* Version 2. */
    RECORD_OWNER,       /* number: the user << 32 | the group, of the next END, SYMLINK or PIPE. Otherwise root. */
    RECORD_KEPT,        /* text: the name of something that stays as the image has it. */
    RECORD_KEPT_FOLDER, /* text: its name. Open until its END. It stays, and so does each entry that has no record. */
    RECORD_ATTRIBUTE,   /* text: the name of an extended attribute of the open file, a NUL and its value. */
};

/* Big-endian, and followed by len bytes of text. */
struct record_head {
    uint16_t kind, mode;
    uint32_t len;
    uint64_t number;
};

struct packer;
struct piece_cache;
struct unpacker;

struct packed_piece {
    char key[GUEST_KEY_BYTES];
    const char *bytes; /* Lent until the next call. NULL if the key is known, and so nothing had to be read. */
    size_t len;
};

enum packer_step { PACKER_FAILED = -1, PACKER_ENDED, PACKER_PIECE, PACKER_SEARCHING };

/* Borrows all three. A missing root is left out. The keys of `known` are those of the pieces that the worker has. */
struct packer *packer_open(const struct archive_root *roots, struct piece_cache *cache, const json_t *known);
enum packer_step packer_next(struct packer *packer, struct packed_piece *piece, struct error *err);
void packer_close(struct packer *packer);

struct unpacker *unpacker_open(const struct archive_root *roots); /* Borrows roots. Writes only below them. */
/* ERROR_INVALID: it is not an archive's next piece. After any error, only close the unpacker. */
int unpacker_feed(struct unpacker *unpacker, const char *piece, size_t len, struct error *err);
bool unpacker_is_whole(const struct unpacker *unpacker); /* Whether an archive may end here. */
void unpacker_close(struct unpacker *unpacker);
