#include "common/net/http/oidc.h"

#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "common/base/base64.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/value.h"
#include "common/net/http/easy.h"
#include "common/net/http/http.h"

#define ANSWER_MAX_BYTES (64 * KIB)
#define REQUEST_MAX_MS 8000L /* A command waits 10 s for Kafka, and must then be able to name the cause. */
#define LIFETIME_MAX_S (365.0 * 24 * 3600)

/* Only a code of RFC 6749 is passed on: the rest of an answer may quote the request. */
static int refusal(long status, const json_t *answer, struct error *err) {
    static const char *const codes[] = {"invalid_request",     "invalid_client",         "invalid_grant",
                                        "unauthorized_client", "unsupported_grant_type", "invalid_scope",
                                        "access_denied"};
    const char *code = NULL;
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        code = value_has_text(answer, "error", codes[i]) ? codes[i] : code;
    return error_set(err, status >= 500 || status == 429 ? ERROR_TRANSIENT : ERROR_SYSTEM,
                     "the token endpoint answered %ld%s%s", status, code ? " " : "", code ? code : "");
}

/* NULL unless the token is a JWT. It is for the broker to verify. */
static json_t *claims_of(const char *token) {
    const char *dot = strchr(token, '.');
    if (!dot)
        return NULL;
    scoped_text char *part = memory_copy(dot + 1, strcspn(dot + 1, "."));
    for (char *at = part; (at = strpbrk(at, "-_"));)
        *at = *at == '-' ? '+' : '/';
    scoped_buffer struct buffer text = {0};
    return base64_decode(&text, part, strlen(part)) && text.len ? json_loadb(text.data, text.len, 0, NULL) : NULL;
}

/* Some endpoints give a number as text. 0 if it is neither. */
static double seconds_of(const json_t *map, const char *key) {
    const char *text = value_get_text(map, key);
    return text ? (double)strtoll(text, NULL, 10) : json_number_value(value_get(map, key));
}

int oidc_read_answer(long status, const struct buffer *body, int64_t now_ms, struct oidc_token *token,
                     struct error *err) {
    scoped_json json_t *answer = body->len ? json_loadb(body->data, body->len, 0, NULL) : NULL;
    if (status != 200)
        return refusal(status, answer, err);
    const char *value = value_get_text(answer, "access_token");
    if (!value || !*value)
        return error_set(err, ERROR_SYSTEM, "the token endpoint's answer has no access_token");
    for (const char *at = value; *at; at++)
        if (*at <= ' ' || *at >= 0x7F)
            return error_set(err, ERROR_SYSTEM, "the token endpoint's access_token is not one word of ASCII");
    scoped_json json_t *claims = claims_of(value);
    /* Use the sooner of expires_in and the JWT's `exp`. If `exp` has passed but expires_in is positive, our clock is
     * ahead, so use expires_in. */
    double stated_s = seconds_of(answer, "expires_in"), exp = seconds_of(claims, "exp");
    double claimed_s = exp - (double)now_ms / 1000;
    double left_s = stated_s > 0 && claimed_s > 0 ? MIN(stated_s, claimed_s) : MAX(stated_s, claimed_s);
    if (left_s < 1)
        return error_set(err, ERROR_SYSTEM, "%s",
                         exp > 0 ? "the token endpoint gave a token that has expired by this machine's clock"
                                 : "the token endpoint gave neither expires_in nor a JWT with exp");
    *token = (struct oidc_token){text_copy(value), now_ms + (int64_t)(MIN(left_s, LIFETIME_MAX_S) * 1000)};
    return 0;
}

static size_t on_body(char *bytes, size_t size, size_t len, void *arg) {
    struct buffer *body = arg;
    if (body->len + len > ANSWER_MAX_BYTES)
        return 0;
    buffer_append(body, bytes, len);
    return len;
}

struct watch {
    abandoned_fn *abandoned;
    void *arg;
};

static int on_progress(void *arg, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    const struct watch *watch = arg;
    return watch->abandoned(watch->arg);
}

static void trust_only(CURL *easy, const char *location) {
    struct stat info;
    bool folder = stat(location, &info) == 0 && S_ISDIR(info.st_mode);
    curl_easy_setopt(easy, CURLOPT_CAINFO, folder ? NULL : location);
    curl_easy_setopt(easy, CURLOPT_CAPATH, folder ? location : NULL);
}

int oidc_get_token(const struct oidc_client *client, abandoned_fn *abandoned, void *arg, struct oidc_token *token,
                   struct error *err) {
    scoped_buffer struct buffer form = {0}, body = {0};
    buffer_printf(&form, "grant_type=client_credentials%s", client->scope ? "&scope=" : "");
    /* librdkafka escapes nothing here, so a scope that was escaped for it must pass unchanged. */
    http_escape(&form, client->scope ? client->scope : "", "%+&=:/");
    struct curl_slist *headers = must(curl_slist_append(NULL, "Accept: application/json"));
    struct watch watch = {abandoned, arg};
    CURL *easy = must(curl_easy_init());
    http_easy_configure(easy, client->url);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(easy, CURLOPT_USERNAME, client->id);
    curl_easy_setopt(easy, CURLOPT_PASSWORD, client->secret);
    curl_easy_setopt(easy, CURLOPT_POSTFIELDS, form.data);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, REQUEST_MAX_MS);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, &body);
    curl_easy_setopt(easy, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(easy, CURLOPT_XFERINFODATA, &watch);
    curl_easy_setopt(easy, CURLOPT_NOPROGRESS, 0L);
    if (client->ca_location)
        trust_only(easy, client->ca_location);
    CURLcode code = curl_easy_perform(easy);
    long status = 0;
    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(easy);
    curl_slist_free_all(headers);
    if (code == CURLE_WRITE_ERROR && status == 200)
        return error_set(err, ERROR_SYSTEM, "the token endpoint's answer is over %zu bytes", ANSWER_MAX_BYTES);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return error_set(err, ERROR_SYSTEM, "the token endpoint's certificate is not trusted; check https.ca.location");
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR)
        return error_set(err, ERROR_TRANSIENT, "the token endpoint: %s", curl_easy_strerror(code));
    return oidc_read_answer(status, &body, clock_wall_ms(), token, err);
}
