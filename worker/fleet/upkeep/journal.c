#include "worker/fleet/upkeep/journal.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "common/wire/frame.h"

#define NOTE_VERSION 1
#define MAX_COUNT ((int64_t)1 << 46) /* Lua prints larger numbers inexactly. */

/* HMAC() looks up its algorithms for each call, which takes longer than signing a note. Loop thread only. */
static EVP_MAC_CTX *shared_hmac(void) {
    static EVP_MAC_CTX *hmac;
    if (!hmac) {
        EVP_MAC *algorithm = must(EVP_MAC_fetch(NULL, "HMAC", NULL));
        hmac = must(EVP_MAC_CTX_new(algorithm));
        EVP_MAC_free(algorithm);
        char digest[] = "SHA256";
        OSSL_PARAM parameters[] = {OSSL_PARAM_utf8_string("digest", digest, sizeof digest - 1), OSSL_PARAM_END};
        if (!EVP_MAC_CTX_set_params(hmac, parameters))
            abort();
    }
    return hmac;
}

/* A note is this signature, and then a MessagePack map. */
static void sign(unsigned char out[SHA256_DIGEST_LENGTH], struct note_key key, enum note_kind kind, const char *body,
                 size_t len) {
    scoped_text char *purpose = text_format("%d %d %s\n", NOTE_VERSION, kind, key.sandbox);
    EVP_MAC_CTX *hmac = shared_hmac();
    if (!EVP_MAC_init(hmac, (const unsigned char *)key.secret, strlen(key.secret), NULL) ||
        !EVP_MAC_update(hmac, (const unsigned char *)purpose, strlen(purpose)) ||
        !EVP_MAC_update(hmac, (const unsigned char *)body, len) ||
        !EVP_MAC_final(hmac, out, NULL, SHA256_DIGEST_LENGTH))
        abort();
}

json_t *journal_sign(struct note_key key, enum note_kind kind, json_t *fields) {
    scoped_buffer struct buffer note = {0};
    buffer_append(&note, (char[SHA256_DIGEST_LENGTH]){0}, SHA256_DIGEST_LENGTH);
    codec_encode(ENCODING_MSGPACK, fields, &note);
    json_decref(fields);
    sign((unsigned char *)note.data, key, kind, note.data + SHA256_DIGEST_LENGTH, note.len - SHA256_DIGEST_LENGTH);
    return value_binary(note.data, note.len);
}

/* Its fields, or NULL. Nothing is decoded before it has been verified. */
static json_t *verify(struct note_key key, enum note_kind kind, const json_t *note) {
    unsigned char expected[SHA256_DIGEST_LENGTH];
    size_t len;
    const char *bytes = value_bytes(note, &len);
    if (len < sizeof expected)
        return NULL;
    sign(expected, key, kind, bytes + sizeof expected, len - sizeof expected);
    if (CRYPTO_memcmp(expected, bytes, sizeof expected) != 0)
        return NULL;
    return codec_decode(ENCODING_MSGPACK, bytes + sizeof expected, len - sizeof expected, &(struct error){0});
}

static json_t *verify_for_job(struct note_key key, enum note_kind kind, const json_t *note, int64_t count) {
    scoped_json json_t *fields = verify(key, kind, note);
    return value_get_int(fields, "count", -1) == count ? json_incref(fields) : NULL;
}

/* Redis's Lua cannot decode MessagePack's binary type, so the results travel beside the arguments. */
static void move_result(json_t *ending, struct buffer *results) {
    size_t len, at = results->len;
    const char *result = value_bytes(value_get(ending, "result"), &len);
    if (!result)
        return;
    buffer_append(results, result, len);
    json_object_del(ending, "result");
    json_object_update_new(ending,
                           value_pack("{sIsI}", "result_at", (json_int_t)at, "result_to", (json_int_t)results->len));
}

json_t *journal_verify(struct note_key key, const json_t *frame, struct buffer *results) {
    int64_t count = value_get_int(frame, "count", -1);
    if (count < 0 || count > MAX_COUNT)
        return must(json_object());
    const json_t *entries = value_get(frame, "jobs");
    json_t *jobs = must(json_array());
    for (size_t age = 0; age < json_array_size(entries) && age < JOURNAL_MAX_JOBS; age++) {
        const json_t *entry = json_array_get(entries, json_array_size(entries) - 1 - age);
        json_t *start = verify_for_job(key, NOTE_START, value_get(entry, "start"), count - (int64_t)age);
        if (!start)
            break;
        json_t *ending = verify_for_job(key, NOTE_ENDING, value_get(entry, "ending"), count - (int64_t)age);
        move_result(ending, results);
        json_array_insert_new(jobs, 0, value_pack("{soso*}", "start", start, "ending", ending));
    }
    return value_pack("{sIsbso*so}", "count", (json_int_t)count, "pending", value_get_flag(frame, "pending"),
                      "description", verify(key, NOTE_SESSION, value_get(frame, "session")), "jobs", jobs);
}
