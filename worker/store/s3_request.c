/* Signs and sends one request to S3, and turns its answer into an error of ours. s3.h declares it. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/http/http.h"
#include "worker/store/credentials.h"
#include "worker/store/s3.h"
#include "worker/store/xml.h"

#define ANSWER_MAX_BYTES (4 * MIB)
#define ATTEMPTS 3
#define QUICK_FAILURE_MS 1000

char *s3_path_of(const struct s3 *self, const char *start, const char *key) {
    struct buffer path = {0};
    buffer_printf(&path, "%s", start);
    if (key) {
        http_escape(&path, self->prefix, "/");
        http_escape(&path, key, "/");
    }
    return path.data;
}

/* Only the error's code is passed on: the rest of an answer may quote the request, with its token. */
int s3_refusal(const struct s3 *self, const struct fetch *fetch, struct error *err) {
    scoped_text char *code = xml_error_code(&fetch->body);
    if (fetch->status == 404 && (!*code || strcmp(code, "NoSuchKey") == 0))
        return error_set(err, ERROR_GONE, "it is not in the store; it may have expired");
    if (fetch->status == 412)
        return error_set(err, ERROR_INVALID, "it changed while it was being read");
    enum error_kind kind = ERROR_SYSTEM;
    if (fetch->status == 507 || strstr(code, "Quota"))
        kind = ERROR_FULL;
    else if (strstr(code, "TooLong") || strstr(code, "TooLarge") || strstr(code, "InvalidObjectName"))
        kind = ERROR_INVALID;
    else if (fetch->status >= 500 || fetch->status == 429 || fetch->status == 200 || strstr(code, "Timeout") ||
             strcmp(code, "OperationAborted") == 0)
        kind = ERROR_TRANSIENT;
    scoped_text char *region = fetch->status / 100 == 3 || fetch->status == 400
                                   ? text_copy(fetch_header("x-amz-bucket-region"))
                                   : text_copy("");
    bool elsewhere = *region && strcmp(region, self->config.region) != 0;
    return error_set(err, kind, "S3 answered %ld %s%s%.64s", fetch->status, code,
                     elsewhere ? "; set AWS_REGION to " : "", elsewhere ? region : "");
}

/* Moves past the number and the character that must follow it. -1 if they are not there. */
static int64_t take_number(const char **at, char end) {
    size_t digits = strspn(*at, "0123456789");
    if (!digits || digits > 18 || (*at)[digits] != end)
        return -1;
    int64_t number = strtoll(*at, NULL, 10);
    *at += digits + 1;
    return number;
}

bool s3_parse_range(const char *header, int64_t *first, int64_t *size) {
    const char *at = text_after(header, "bytes ");
    if (!at || (*first = take_number(&at, '-')) < 0)
        return false;
    int64_t last = take_number(&at, '/');
    return last >= *first && (*size = take_number(&at, '\0')) > last;
}

/* A caller's key may hold what a proxy rewrites, which also spoils a signature, and must not make us unready. */
static bool blames_credentials(const char *code, const char *key) {
    static const char *const codes[] = {"ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId",
                                        "TokenRefreshRequired"};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (strcmp(code, codes[i]) == 0)
            return true;
    return strcmp(code, "SignatureDoesNotMatch") == 0 && (!key || store_key_is_own(key));
}

static int judge(const struct s3 *self, const char *key, const struct aws_credentials *keys, const struct fetch *fetch,
                 struct error *err) {
    struct credentials *credentials = self->base.credentials;
    if (fetch->status / 100 == 2) {
        credentials_accepted(credentials, keys);
        return 0;
    }
    s3_refusal(self, fetch, err);
    scoped_text char *code = xml_error_code(&fetch->body);
    if (blames_credentials(code, key)) {
        const struct credential_source *source = credentials_source(credentials);
        error_wrap(err, "the credentials from %s were refused", credential_source_name(source));
        err->kind = source->kind == SOURCE_VARIABLES ? ERROR_SYSTEM : ERROR_TRANSIENT;
        credentials_refused(credentials, keys, err);
    } else if (fetch->status == 404 || strcmp(code, "AccessDenied") == 0) {
        /* These errors show that S3 accepted the credentials. */
        credentials_accepted(credentials, keys);
    }
    return -1;
}

int s3_request(const struct s3 *self, const char *key, struct sigv4_request request, struct fetch *fetch,
               struct error *err) {
    fetch_clear(fetch);
    fetch->status = 0;
    scoped_credentials struct aws_credentials keys = {0};
    if (credentials_get(self->base.credentials, self->base.stopping, &keys, err) < 0)
        return -1;
    scoped_text char *path = s3_path_of(self, self->address.path, key);
    request.credentials = &keys;
    request.region = self->config.region;
    request.origin = self->address.origin;
    request.path = path;
    request.now_ms = clock_wall_ms();
    scoped_text char *url = sigv4_sign(&request, &fetch->headers);
    fetch->url = url;
    fetch->method = request.method;
    fetch->ca_file = self->config.ca_file;
    fetch->abandon = self->base.stopping;
    fetch->max_bytes = fetch->max_bytes ? fetch->max_bytes : ANSWER_MAX_BYTES;
    int result = fetch_perform(fetch, err);
    fetch->url = NULL;
    return result < 0 ? error_wrap(err, "S3") : judge(self, key, &keys, fetch, err);
}

bool s3_should_retry(struct attempts *attempts, const struct error *err) {
    if (err->kind != ERROR_TRANSIENT || ++attempts->failed == ATTEMPTS ||
        clock_steady_ms() - attempts->started_ms > QUICK_FAILURE_MS)
        return false;
    usleep(attempts->failed * 100000);
    return true;
}

int s3_perform(const struct s3 *self, const char *key, struct sigv4_request request, struct fetch *fetch,
               struct error *err) {
    struct attempts attempts = {.started_ms = clock_steady_ms()};
    while (s3_request(self, key, request, fetch, err) < 0)
        if (!s3_should_retry(&attempts, err))
            return -1;
    return 0;
}
