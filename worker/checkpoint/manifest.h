/* A manifest lists the pieces of one checkpoint and says where each is stored. This module builds manifests, and
 * encodes and verifies the stored form of manifests and pieces. It does no I/O. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <uthash.h>

#include "common/base/buffer.h"
#include "common/wire/frame.h"
#include "worker/checkpoint/stored_snapshot.h"

#define MANIFEST_MAX_PIECES 30000
#define MANIFEST_MAX_BYTES ((size_t)4 << 20)
#define MANIFEST_IMAGE_MAX_BYTES 256
#define OBJECT_HEAD_BYTES 50
#define OBJECT_MAX_BYTES (OBJECT_HEAD_BYTES + GUEST_PIECE_MAX_BYTES)

enum piece_place {
    PIECE_INLINE, /* In the manifest. */
    PIECE_OWN,    /* In an object that only this session's checkpoints name. */
    PIECE_SHARED, /* In one that only expiry may remove. */
};

struct piece {
    UT_hash_handle hh;
    char key[GUEST_KEY_BYTES];
    size_t size, index;
    enum piece_place place;
    char sha256[65]; /* The object's. Empty until it has been stored. */
    char *data;      /* Of an inline piece. */
};

struct manifest {
    unsigned references;
    bool shared;
    char *image;          /* What a writable sandbox's archive is the difference from. Otherwise NULL. */
    int64_t fresh_ms;     /* By the wall clock: none of its objects was last stored or renewed before this. */
    struct piece *pieces; /* Each once, by key. */
    struct piece **order; /* The archive, in which one may recur. */
    size_t count, inline_bytes;
    int64_t total_bytes;
    struct stored_snapshot *snapshot; /* Or NULL. No other manifest names its objects. */
};

struct manifest *manifest_new(void);
struct manifest *manifest_hold(struct manifest *manifest);
void manifest_release(struct manifest *manifest); /* Takes NULL too. */

struct piece *manifest_find(const struct manifest *manifest, const char *key); /* manifest may be NULL. */
/* The key must be new. With data, which is copied, the piece is inline. */
struct piece *manifest_define(struct manifest *manifest, const char *key, size_t size, const char *data);
void manifest_append(struct manifest *manifest, struct piece *piece);
bool manifest_same_content(const struct manifest *one, const struct manifest *other);

/* Both kinds of object are salted, so that no two ever have one name. */
void manifest_encode(const struct manifest *manifest, struct buffer *out);
void object_encode(const char *data, size_t len, struct buffer *out);
/* ERROR_GONE if it is damaged. ERROR_TRANSIENT if it is of a later version, which another worker may know. */
struct manifest *manifest_decode(const void *bytes, size_t len, struct error *err);
/* Whether an object is what its name says. ERROR_GONE if not. */
int object_verify(const void *bytes, size_t len, const char *sha256, struct error *err);
const char *object_name_of(const char *uri); /* The object's hash. It points into uri. */
/* A store's error as a restore reports it: ERROR_GONE if the object is missing or invalid, else ERROR_TRANSIENT. */
struct error object_read_error(const struct error *err);
