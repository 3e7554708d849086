/* The gateway's API keys. Each key stands for an identity: a namespace, a user, and a secret that signs that user's
 * uris. Only the keys' digests are kept. No I/O. */
#pragma once

#include "common/base/settings.h"

#define USER_MAX_BYTES 32
#define KEY_MIN_BYTES 16
#define KEY_MAX_BYTES 512
#define DIGEST_BYTES 32
#define TAG_DIGITS 12

struct identity {
    char namespace[NAMESPACE_MAX_BYTES + 1];
    char user[USER_MAX_BYTES + 1];      /* Empty without keys, and then nothing is kept apart. */
    unsigned char secret[DIGEST_BYTES]; /* Signs this user's uris. */
    char tag[TAG_DIGITS + 1]; /* A digest of the namespace and the user, which is no secret. Empty without keys. */
};

struct key {
    unsigned char digest[DIGEST_BYTES];
    struct identity identity;
};

/* All zeroes is an empty one. */
struct keys {
    struct key *items;
    size_t count;
};

/* Takes NAMESPACE:USER:KEY. An error never quotes it. */
int keys_add(struct keys *keys, const char *entry, struct error *err);
int keys_add_lines(struct keys *keys, const char *text, struct error *err); /* Skips blank lines and # comments. */
/* After the last key. Without a secret, one is derived from all the keys, in whatever order they came. */
void keys_derive_secrets(struct keys *keys, const char *secret);
/* NULL for an unknown key. Its time depends only on the number of keys and on the length of `key`. */
const struct identity *keys_find(const struct keys *keys, const char *key);
const struct identity *keys_find_tag(const struct keys *keys, const char *text); /* The first whose tag begins it. */
void keys_free(struct keys *keys);

void keys_sign(unsigned char out[DIGEST_BYTES], const unsigned char secret[DIGEST_BYTES], const char *text, size_t len);
