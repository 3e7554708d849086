#include "common/wire/secure.h"

#include <arpa/inet.h>
#include <sodium.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"

/* The magic begins with a zero byte, as a frame does. The Docker backend uses that byte to tell the guest's output from
 * the engine's. Read as a frame's length, the magic is over the limit, so a guest without keys hangs up. */
#define MAGIC "\0SF1"
#define MAGIC_BYTES 4
#define TAG_BYTES crypto_aead_chacha20poly1305_ietf_ABYTES

/* What each side sends first. The guest refuses with one that is all zeroes after the magic. */
struct greeting {
    char magic[MAGIC_BYTES];
    uint8_t ephemeral[SECURE_KEY_BYTES];
    uint8_t code[SECURE_KEY_BYTES]; /* Of the side, the magic and the ephemeral key, under the shared key. */
};

struct direction {
    uint8_t key[SECURE_KEY_BYTES];
    uint64_t records;
};

struct secure {
    enum secure_side side;
    enum { GREETING, OPEN, FAILED } state;
    struct secure_keys keys;
    uint8_t ephemeral[SECURE_KEY_BYTES]; /* Private. */
    struct greeting greetings[2];        /* By side. */
    struct direction from[2];            /* By side. */
    struct buffer in, waiting;
};

static void start_library(void) {
    if (sodium_init() < 0)
        abort();
}

static void derive(uint8_t key[SECURE_KEY_BYTES], const char *purpose, const char *secret, const char *id) {
    const char *const parts[] = {purpose, secret, id};
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, SECURE_KEY_BYTES);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        crypto_generichash_update(&hash, (const uint8_t *)parts[i], strlen(parts[i]) + 1);
    crypto_generichash_final(&hash, key, SECURE_KEY_BYTES);
}

void secure_derive_keys(struct secure_keys *keys, enum secure_side side, const char *secret, const char *id) {
    start_library();
    uint8_t private_key[SECURE_KEY_BYTES];
    derive(keys->shared, "link 1 shared", secret, id);
    derive(side == SECURE_WORKER ? keys->worker : private_key, "link 1 worker", secret, id);
    if (side == SECURE_GUEST)
        crypto_scalarmult_base(keys->worker, private_key);
    sodium_memzero(private_key, sizeof private_key);
}

static enum secure_side peer_of(const struct secure *secure) {
    return secure->side == SECURE_WORKER ? SECURE_GUEST : SECURE_WORKER;
}

static void compute_code(const struct secure *secure, enum secure_side side, uint8_t code[SECURE_KEY_BYTES]) {
    uint8_t message[1 + offsetof(struct greeting, code)] = {(uint8_t)side};
    memcpy(message + 1, &secure->greetings[side], sizeof message - 1);
    crypto_generichash(code, SECURE_KEY_BYTES, message, sizeof message, secure->keys.shared, SECURE_KEY_BYTES);
}

static void greet(struct secure *secure, struct buffer *out) {
    struct greeting *greeting = &secure->greetings[secure->side];
    randombytes_buf(secure->ephemeral, sizeof secure->ephemeral);
    memcpy(greeting->magic, MAGIC, MAGIC_BYTES);
    crypto_scalarmult_base(greeting->ephemeral, secure->ephemeral);
    compute_code(secure, secure->side, greeting->code);
    buffer_append(out, greeting, sizeof *greeting);
}

struct secure *secure_open(enum secure_side side, const struct secure_keys *keys, struct buffer *out) {
    start_library();
    struct secure *secure = memory_zeroed(sizeof *secure);
    *secure = (struct secure){.side = side, .keys = *keys};
    if (side == SECURE_WORKER)
        greet(secure, out);
    return secure;
}

/* The first product makes the keys new for each link. Only a holder of the worker's private key, or of the guest's
 * ephemeral one, can compute the second. */
static bool agree_on_keys(struct secure *secure) {
    struct {
        struct greeting greetings[2];
        uint8_t products[2][SECURE_KEY_BYTES];
    } input;
    uint8_t keys[2][SECURE_KEY_BYTES];
    const uint8_t *theirs = secure->greetings[peer_of(secure)].ephemeral;
    bool worker = secure->side == SECURE_WORKER;
    memcpy(input.greetings, secure->greetings, sizeof input.greetings);
    if (crypto_scalarmult(input.products[0], secure->ephemeral, theirs) < 0 ||
        crypto_scalarmult(input.products[1], worker ? secure->keys.worker : secure->ephemeral,
                          worker ? theirs : secure->keys.worker) < 0)
        return false;
    crypto_generichash((uint8_t *)keys, sizeof keys, (const uint8_t *)&input, sizeof input, secure->keys.shared,
                       SECURE_KEY_BYTES);
    for (size_t side = 0; side < COUNT_OF(keys); side++)
        memcpy(secure->from[side].key, keys[side], SECURE_KEY_BYTES);
    sodium_memzero(&input, sizeof input);
    sodium_memzero(keys, sizeof keys);
    sodium_memzero(secure->ephemeral, sizeof secure->ephemeral);
    sodium_memzero(&secure->keys, sizeof secure->keys);
    return true;
}

/* Returns how many bytes it took, as take_record() does: 0 if more must come, or -1. */
static ssize_t take_greeting(struct secure *secure, const char *bytes, size_t len, struct buffer *out,
                             struct error *err) {
    struct greeting *greeting = &secure->greetings[peer_of(secure)];
    if (memcmp(bytes, MAGIC, MIN(len, MAGIC_BYTES)) != 0)
        return error_set(err, ERROR_INVALID, "the peer did not begin the handshake");
    if (len < sizeof *greeting)
        return 0;
    memcpy(greeting, bytes, sizeof *greeting);
    uint8_t code[SECURE_KEY_BYTES];
    compute_code(secure, peer_of(secure), code);
    bool genuine = sodium_memcmp(code, greeting->code, sizeof code) == 0;
    static const char refusal[sizeof *greeting] = MAGIC;
    if (secure->side == SECURE_GUEST && genuine)
        greet(secure, out);
    else if (secure->side == SECURE_GUEST)
        buffer_append(out, refusal, sizeof refusal);
    if (!genuine || !agree_on_keys(secure))
        return error_set(err, ERROR_INVALID, "the peer does not have this sandbox's key");
    secure->state = OPEN;
    secure_send(secure, secure->waiting.data, secure->waiting.len, out);
    buffer_free(&secure->waiting);
    return sizeof *greeting;
}

static void next_nonce(struct direction *direction, uint8_t nonce[crypto_aead_chacha20poly1305_ietf_NPUBBYTES]) {
    uint64_t number = htole64(direction->records++);
    memset(nonce, 0, crypto_aead_chacha20poly1305_ietf_NPUBBYTES);
    memcpy(nonce, &number, sizeof number);
}

void secure_send(struct secure *secure, const void *bytes, size_t len, struct buffer *out) {
    if (secure->state == GREETING)
        buffer_append(&secure->waiting, bytes, len);
    struct direction *direction = &secure->from[secure->side];
    for (size_t done = 0, part; secure->state == OPEN && done < len; done += part) {
        part = MIN(len - done, SECURE_RECORD_MAX_BYTES);
        uint32_t prefix = htonl((uint32_t)part);
        uint8_t nonce[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
        next_nonce(direction, nonce);
        uint8_t *record = (uint8_t *)buffer_reserve(out, sizeof prefix + part + TAG_BYTES);
        memcpy(record, &prefix, sizeof prefix);
        crypto_aead_chacha20poly1305_ietf_encrypt(record + sizeof prefix, NULL, (const uint8_t *)bytes + done, part,
                                                  record, sizeof prefix, NULL, nonce, direction->key);
        buffer_commit(out, sizeof prefix + part + TAG_BYTES);
    }
}

size_t secure_waiting_bytes(const struct secure *secure) {
    return secure->waiting.len;
}

static ssize_t take_record(struct secure *secure, const char *bytes, size_t len, struct buffer *plain,
                           struct error *err) {
    uint32_t prefix;
    if (len < sizeof prefix)
        return 0;
    memcpy(&prefix, bytes, sizeof prefix);
    size_t part = ntohl(prefix);
    if (part == 0 || part > SECURE_RECORD_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "a record of %zu bytes is out of bounds", part);
    if (len < sizeof prefix + part + TAG_BYTES)
        return 0;
    struct direction *direction = &secure->from[peer_of(secure)];
    uint8_t nonce[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
    next_nonce(direction, nonce);
    const uint8_t *record = (const uint8_t *)bytes;
    if (crypto_aead_chacha20poly1305_ietf_decrypt((uint8_t *)buffer_reserve(plain, part), NULL, NULL,
                                                  record + sizeof prefix, part + TAG_BYTES, record, sizeof prefix,
                                                  nonce, direction->key) < 0)
        return error_set(err, ERROR_INVALID, "a record is forged, altered or out of order");
    buffer_commit(plain, part);
    return (ssize_t)(sizeof prefix + part + TAG_BYTES);
}

int secure_receive(struct secure *secure, const void *bytes, size_t len, struct buffer *plain, struct buffer *out,
                   struct error *err) {
    if (secure->state == FAILED)
        return error_set(err, ERROR_INVALID, "the link has already failed");
    struct buffer *in = &secure->in;
    buffer_append(in, bytes, len);
    size_t used = 0;
    for (ssize_t taken = 1; taken && used < in->len; used += (size_t)taken) {
        taken = secure->state == GREETING ? take_greeting(secure, in->data + used, in->len - used, out, err)
                                          : take_record(secure, in->data + used, in->len - used, plain, err);
        if (taken < 0) {
            secure->state = FAILED;
            return -1;
        }
    }
    if (used == in->len)
        buffer_free(in);
    else
        buffer_consume(in, used);
    return 0;
}

bool secure_has_keys(const struct secure *secure) {
    return secure->state == OPEN;
}

void secure_close(struct secure *secure) {
    if (!secure)
        return;
    buffer_free(&secure->in);
    buffer_free(&secure->waiting);
    sodium_memzero(secure, sizeof *secure);
    free(secure);
}
