#include "worker/gateway/e2b/names.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"

/* The prefix, and then in hexadecimal the time, the tag, random digits, and 1 for a public sandbox or 0. With a port
 * before it, that fits a label of DNS. */
#define TIME_DIGITS 11
#define RANDOM_DIGITS 24
#define TAG_AT (sizeof E2B_ID_PREFIX - 1 + TIME_DIGITS)
_Static_assert(TAG_AT + TAG_DIGITS + RANDOM_DIGITS + 2 == E2B_ID_SIZE, "the parts must fill an id");

void e2b_id_make(char out[E2B_ID_SIZE], const struct identity *owner, bool is_public, int64_t now_ms) {
    char random[RANDOM_DIGITS + 1];
    random_hex(random, RANDOM_DIGITS);
    (void)snprintf(out, E2B_ID_SIZE, E2B_ID_PREFIX "%0*llx%s%s%d", TIME_DIGITS, (unsigned long long)now_ms,
                   *owner->tag ? owner->tag : "000000000000", random, is_public);
}

bool e2b_id_is_valid(const char *text) {
    const char *digits = text_after(text, E2B_ID_PREFIX);
    return digits && strlen(text) == E2B_ID_SIZE - 1 && !digits[strspn(digits, "0123456789abcdef")];
}

bool e2b_id_is_public(const char *id) {
    return id[E2B_ID_SIZE - 2] == '1';
}

const struct identity *e2b_id_owner(const char *id, const struct keys *keys, const struct identity *anyone) {
    return keys->count ? keys_find_tag(keys, id + TAG_AT) : anyone;
}

int e2b_port_read(const char *text, size_t len) {
    long port = len >= 1 && len <= 5 && strspn(text, "0123456789") == len ? strtol(text, NULL, 10) : 0;
    return port <= UINT16_MAX ? (int)port : 0;
}

const char *e2b_host_read(const char *host, int *port, char id[E2B_ID_SIZE]) {
    size_t digits = strcspn(host, "-");
    int number = e2b_port_read(host, digits);
    if (!number || !host[digits] || strcspn(host + digits + 1, ".") != E2B_ID_SIZE - 1 || !host[digits + E2B_ID_SIZE])
        return NULL;
    char lower[E2B_ID_SIZE] = "";
    for (size_t i = 0; i < E2B_ID_SIZE - 1; i++)
        lower[i] = (char)tolower((unsigned char)host[digits + 1 + i]);
    if (!e2b_id_is_valid(lower))
        return NULL;
    *port = number;
    memcpy(id, lower, E2B_ID_SIZE);
    return host + digits + E2B_ID_SIZE + 1;
}

/* The same secret signs uris and grants. A token's text cannot pass for either: uris have no line break, and grants
 * begin with another word. */
void e2b_token_make(char out[E2B_TOKEN_SIZE], enum e2b_token kind, const struct identity *owner, const char *id) {
    unsigned char digest[DIGEST_BYTES];
    scoped_text char *text = text_format("e2b-%s\n%s", kind == E2B_ACCESS_TOKEN ? "access" : "traffic", id);
    keys_sign(digest, owner->secret, text, strlen(text));
    hex_encode(out, digest, sizeof digest);
}

static bool is_same_secret(const char *given, const char *expected) {
    return given && strlen(given) == strlen(expected) && CRYPTO_memcmp(given, expected, strlen(expected)) == 0;
}

bool e2b_token_matches(const char *token, enum e2b_token kind, const struct identity *owner, const char *id) {
    char expected[E2B_TOKEN_SIZE];
    e2b_token_make(expected, kind, owner, id);
    return is_same_secret(token, expected);
}

bool e2b_signature_matches(const struct e2b_signed *url, const struct identity *owner, const char *id) {
    if (url->user &&
        strchr(url->user, ':')) /* Otherwise the end of a signed path could be read as the operation and the user. */
        return false;
    char token[E2B_TOKEN_SIZE];
    e2b_token_make(token, E2B_ACCESS_TOKEN, owner, id);
    scoped_text char *text =
        text_format("%s:%s:%s:%s%s%s", url->path ? url->path : "", url->operation, url->user ? url->user : "", token,
                    url->expiration ? ":" : "", url->expiration ? url->expiration : "");
    unsigned char digest[DIGEST_BYTES];
    SHA256((const unsigned char *)text, strlen(text), digest);
    scoped_buffer struct buffer expected = {0};
    buffer_printf(&expected, "v1_");
    base64_encode(&expected, digest, sizeof digest);
    expected.data[strcspn(expected.data, "=")] = '\0';
    return is_same_secret(url->signature, expected.data);
}
