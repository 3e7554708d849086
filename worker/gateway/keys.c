#include "worker/gateway/keys.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"

void keys_sign(unsigned char out[DIGEST_BYTES], const unsigned char secret[DIGEST_BYTES], const char *text,
               size_t len) {
    must(HMAC(EVP_sha256(), secret, DIGEST_BYTES, (const unsigned char *)text, len, out, NULL));
}

static bool is_user(const char *text, size_t len) {
    for (size_t i = 0; i < len; i++)
        if (!isalnum((unsigned char)text[i]) && !strchr("._@+-", text[i]))
            return false;
    return len >= 1 && len <= USER_MAX_BYTES;
}

static bool is_key(const char *text) {
    size_t len = 0;
    while (isgraph((unsigned char)text[len]))
        len++;
    return !text[len] && len >= KEY_MIN_BYTES && len <= KEY_MAX_BYTES;
}

int keys_add(struct keys *keys, const char *entry, struct error *err) {
    const char *user = strchr(entry, ':'), *secret = user ? strchr(++user, ':') : NULL;
    if (!secret)
        return error_set(err, ERROR_INVALID, "expected NAMESPACE:USER:KEY");
    scoped_text char *namespace = memory_copy(entry, (size_t)(user - entry) - 1);
    size_t user_len = (size_t)(secret++ - user);
    if (!namespace_is_valid(namespace))
        return error_set(err, ERROR_INVALID, "the namespace must be 1 to %d of a-z, 0-9 and -", NAMESPACE_MAX_BYTES);
    if (!is_user(user, user_len))
        return error_set(err, ERROR_INVALID, "the user must be 1 to %d letters, digits and ._@+-", USER_MAX_BYTES);
    if (!is_key(secret))
        return error_set(err, ERROR_INVALID, "the key must be %d to %d printable ASCII characters, with no space",
                         KEY_MIN_BYTES, KEY_MAX_BYTES);
    if (keys_find(keys, secret))
        return error_set(err, ERROR_INVALID, "the key is given twice");
    keys->items = must(reallocarray(keys->items, keys->count + 1, sizeof *keys->items));
    struct key *key = memset(&keys->items[keys->count++], 0, sizeof *key);
    SHA256((const unsigned char *)secret, strlen(secret), key->digest);
    memcpy(key->identity.namespace, namespace, strlen(namespace) + 1);
    memcpy(key->identity.user, user, user_len);
    char digest[65];
    digest_sha256_hex(digest, entry, (size_t)(secret - entry));
    memcpy(key->identity.tag, digest, TAG_DIGITS);
    return 0;
}

int keys_add_lines(struct keys *keys, const char *text, struct error *err) {
    for (size_t number = 1; *text; number++) {
        text += strspn(text, " \t");
        size_t whole = strcspn(text, "\n"), len = whole;
        while (len && isspace((unsigned char)text[len - 1]))
            len--;
        scoped_text char *line = memory_copy(text, len);
        if (len && *line != '#' && keys_add(keys, line, err) < 0)
            return error_wrap(err, "line %zu", number);
        text += whole + (text[whole] != '\0');
    }
    return 0;
}

void keys_derive_secrets(struct keys *keys, const char *secret) {
    unsigned char root[DIGEST_BYTES] = {0};
    if (secret)
        SHA256((const unsigned char *)secret, strlen(secret), root);
    for (size_t i = 0; !secret && i < keys->count * DIGEST_BYTES; i++)
        root[i % DIGEST_BYTES] ^= keys->items[i / DIGEST_BYTES].digest[i % DIGEST_BYTES];
    for (size_t i = 0; i < keys->count; i++) {
        struct identity *identity = &keys->items[i].identity;
        scoped_text char *name = text_format("1:%s:%s", identity->namespace, identity->user);
        keys_sign(identity->secret, root, name, strlen(name));
    }
}

const struct identity *keys_find(const struct keys *keys, const char *key) {
    unsigned char digest[DIGEST_BYTES];
    SHA256((const unsigned char *)key, strlen(key), digest);
    size_t found = 0;
    for (size_t i = 0; i < keys->count; i++)
        found += (i + 1) * (CRYPTO_memcmp(digest, keys->items[i].digest, DIGEST_BYTES) == 0);
    return found ? &keys->items[found - 1].identity : NULL;
}

const struct identity *keys_find_tag(const struct keys *keys, const char *text) {
    for (size_t i = 0; i < keys->count; i++)
        if (strncmp(text, keys->items[i].identity.tag, TAG_DIGITS) == 0)
            return &keys->items[i].identity;
    return NULL;
}

void keys_free(struct keys *keys) {
    free(keys->items);
    *keys = (struct keys){0};
}
