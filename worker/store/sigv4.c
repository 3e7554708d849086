#include "worker/store/sigv4.h"

#include <assert.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/net/http/http.h"
#include "common/wire/digest.h"

#define ALGORITHM "AWS4-HMAC-SHA256"
#define PAIRS_MAX_COUNT 16

struct pairs {
    struct pair {
        const char *name, *value;
    } items[PAIRS_MAX_COUNT];
    size_t count;
};

struct signing {
    const struct sigv4_request *request;
    char time[20], scope[128];
    struct pairs query, headers;
};

void aws_credentials_clear(struct aws_credentials *credentials) {
    free(credentials->key_id);
    free(credentials->secret);
    free(credentials->token);
    *credentials = (struct aws_credentials){0};
}

/* Keeps them sorted, as the canonical request wants them. */
static void add(struct pairs *pairs, const char *name, const char *value) {
    if (!value)
        return;
    assert(pairs->count < PAIRS_MAX_COUNT);
    size_t at = pairs->count++;
    for (; at && strcmp(pairs->items[at - 1].name, name) > 0; at--)
        pairs->items[at] = pairs->items[at - 1];
    pairs->items[at] = (struct pair){name, value};
}

static void begin(struct signing *signing, const struct sigv4_request *request) {
    *signing = (struct signing){.request = request};
    struct tm utc;
    (void)strftime(signing->time, sizeof signing->time, "%Y%m%dT%H%M%SZ",
                   gmtime_r(&(time_t){request->now_ms / 1000}, &utc));
    (void)snprintf(signing->scope, sizeof signing->scope, "%.8s/%s/s3/aws4_request", signing->time, request->region);
    for (const char *const *at = request->query; at && *at; at += 2)
        add(&signing->query, at[0], at[1]);
    for (const char *const *at = request->headers; at && *at; at += 2)
        add(&signing->headers, at[0], at[1]);
    add(&signing->headers, "host", strstr(request->origin, "://") + 3);
}

static char *join_query(const struct pairs *query) {
    struct buffer text = {0};
    buffer_reserve(&text, 0);
    for (size_t i = 0; i < query->count; i++) {
        buffer_printf(&text, "%s%s=", i ? "&" : "", query->items[i].name);
        http_escape(&text, query->items[i].value, "");
    }
    return text.data;
}

static char *join_names(const struct pairs *headers) {
    struct buffer text = {0};
    for (size_t i = 0; i < headers->count; i++)
        buffer_printf(&text, "%s%s", i ? ";" : "", headers->items[i].name);
    return text.data;
}

static void hmac(unsigned char out[32], const void *key, size_t key_len, const char *text, size_t len) {
    unsigned char mac[32];
    must(HMAC(EVP_sha256(), key, (int)key_len, (const unsigned char *)text, len, mac, NULL));
    memcpy(out, mac, sizeof mac);
}

static void sign(const struct signing *signing, const char *query, const char *names, const char *payload,
                 char signature[65]) {
    const struct sigv4_request *request = signing->request;
    scoped_buffer struct buffer canonical = {0};
    buffer_printf(&canonical, "%s\n%s\n%s\n", request->method, request->path, query);
    for (size_t i = 0; i < signing->headers.count; i++)
        buffer_printf(&canonical, "%s:%s\n", signing->headers.items[i].name, signing->headers.items[i].value);
    buffer_printf(&canonical, "\n%s\n%s", names, payload);
    char hash[65];
    digest_sha256_hex(hash, canonical.data, canonical.len);

    scoped_text char *secret = text_format("AWS4%s", request->credentials->secret);
    scoped_text char *text = text_format(ALGORITHM "\n%s\n%s\n%s", signing->time, signing->scope, hash);
    const char *const steps[] = {request->region, "s3", "aws4_request", text};
    unsigned char key[32];
    hmac(key, secret, strlen(secret), signing->time, 8);
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        hmac(key, key, sizeof key, steps[i], strlen(steps[i]));
    hex_encode(signature, key, sizeof key);
}

char *sigv4_sign(const struct sigv4_request *request, struct curl_slist **headers) {
    struct signing signing;
    begin(&signing, request);
    char empty[65], signature[65];
    digest_sha256_hex(empty, "", 0);
    const char *payload = request->sha256 ? request->sha256 : empty;
    add(&signing.headers, "x-amz-content-sha256", payload);
    add(&signing.headers, "x-amz-date", signing.time);
    add(&signing.headers, "x-amz-security-token", request->credentials->token);
    scoped_text char *query = join_query(&signing.query), *names = join_names(&signing.headers);
    sign(&signing, query, names, payload, signature);
    scoped_text char *authorization = text_format(ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                                                  request->credentials->key_id, signing.scope, names, signature);
    add(&signing.headers, "authorization", authorization);
    for (size_t i = 0; i < signing.headers.count; i++) {
        scoped_text char *line = text_format("%s: %s", signing.headers.items[i].name, signing.headers.items[i].value);
        *headers = must(curl_slist_append(*headers, line));
    }
    return text_format("%s%s%s%s", request->origin, request->path, *query ? "?" : "", query);
}

char *sigv4_presign(const struct sigv4_request *request, int64_t lifetime_s) {
    struct signing signing;
    begin(&signing, request);
    scoped_text char *credential = text_format("%s/%s", request->credentials->key_id, signing.scope);
    scoped_text char *lifetime = text_format("%lld", (long long)lifetime_s), *names = join_names(&signing.headers);
    add(&signing.query, "X-Amz-Algorithm", ALGORITHM);
    add(&signing.query, "X-Amz-Credential", credential);
    add(&signing.query, "X-Amz-Date", signing.time);
    add(&signing.query, "X-Amz-Expires", lifetime);
    add(&signing.query, "X-Amz-Security-Token", request->credentials->token);
    add(&signing.query, "X-Amz-SignedHeaders", names);
    scoped_text char *query = join_query(&signing.query);
    char signature[65];
    sign(&signing, query, names, "UNSIGNED-PAYLOAD", signature);
    return text_format("%s%s?%s&X-Amz-Signature=%s", request->origin, request->path, query, signature);
}
