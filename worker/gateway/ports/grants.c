#include "worker/gateway/ports/grants.h"

#include <openssl/crypto.h>
#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/wire/job.h"

#define SIGNATURE_DIGITS 32
#define HEX_DIGITS "0123456789abcdef"
#define OWNER_MAX_BYTES (NAMESPACE_MAX_BYTES + USER_MAX_BYTES + NAME_MAX_BYTES + 2)

/* The same secret signs uris. They have no line break, so this text cannot pass for one. */
static void sign(char out[SIGNATURE_DIGITS + 1], const struct grant *grant, const char *purpose, int64_t expires_s) {
    unsigned char digest[DIGEST_BYTES];
    scoped_text char *text =
        text_format("%s\n%d\n%lld\n%s", purpose, grant->port, (long long)expires_s, grant->session);
    keys_sign(digest, grant->identity->secret, text, strlen(text));
    hex_encode(out, digest, SIGNATURE_DIGITS / 2);
}

char *grant_label(const struct grant *grant) {
    char signature[SIGNATURE_DIGITS + 1];
    sign(signature, grant, "host", 0);
    return text_format("%d-%s", grant->port, signature);
}

/* 1.EXPIRES.HEX(NAMESPACE:USER:SESSION).SIGNATURE. The port is in the host's name. */
char *grant_write(const struct grant *grant) {
    char signature[SIGNATURE_DIGITS + 1];
    scoped_text char *owner =
        text_format("%s:%s:%s", grant->identity->namespace, grant->identity->user, grant->session);
    scoped_text char *hex = memory_zeroed(2 * strlen(owner) + 1);
    hex_encode(hex, owner, strlen(owner));
    sign(signature, grant, "grant", grant->expires_s);
    return text_format("1.%lld.%s.%s", (long long)grant->expires_s, hex, signature);
}

size_t grant_label_len(const char *host) {
    size_t digits = strspn(host, "0123456789"), len = digits + 1 + SIGNATURE_DIGITS;
    bool fits = digits >= 1 && digits <= 5 && host[digits] == '-' &&
                strspn(host + digits + 1, HEX_DIGITS "ABCDEF") == SIGNATURE_DIGITS && host[len] == '.';
    return fits ? len : 0;
}

static const char *after_identity(const char *owner, const struct identity *identity) {
    scoped_text char *prefix = text_format("%s:%s:", identity->namespace, identity->user);
    return strncmp(owner, prefix, strlen(prefix)) == 0 ? owner + strlen(prefix) : NULL;
}

/* Parses the fields loosely, rebuilds the grant from them, and accepts the text only if the two are equal. */
bool grant_read(struct grant *grant, const char *text, const char *host, const struct keys *keys,
                const struct identity *anyone, int64_t now_s) {
    char owner[OWNER_MAX_BYTES + 1] = "", *hex = NULL;
    size_t label_len = grant_label_len(host);
    int64_t expires_s = strncmp(text, "1.", 2) == 0 ? strtoll(text + 2, &hex, 10) : 0;
    if (!label_len || !hex || *hex++ != '.' || expires_s <= now_s)
        return false;
    for (size_t i = 0, len = strspn(hex, HEX_DIGITS) / 2; i < len && i < OWNER_MAX_BYTES; i++)
        owner[i] = (char)strtol((const char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);

    const struct identity *identity = anyone;
    const char *session = keys->count ? NULL : after_identity(owner, anyone);
    for (size_t i = 0; !session && i < keys->count; i++)
        session = after_identity(owner, identity = &keys->items[i].identity);
    if (!session)
        return false;
    struct grant claimed = {identity, text_copy(session), (int)strtol(host, NULL, 10), expires_s};
    scoped_text char *expected = grant_write(&claimed);
    scoped_text char *label = grant_label(&claimed);
    bool valid = strlen(expected) == strlen(text) && CRYPTO_memcmp(expected, text, strlen(text)) == 0 &&
                 strlen(label) == label_len && strncasecmp(label, host, label_len) == 0;
    if (valid)
        *grant = claimed;
    else
        free(claimed.session);
    return valid;
}
