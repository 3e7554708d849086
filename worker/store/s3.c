/* The store's backend for S3. An upload is first written to a local file, since its key is its hash. A download is a
 * series of range requests for one version of the object. */
#include "worker/store/s3.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/store/credentials.h"

#define URL_MAX_LIFETIME_S (7 * 24 * 3600) /* SigV4's own limit. */
#define RANGE_MAX_MS 15000                 /* The rest is then asked for on a new connection, which may be faster. */
#define PROBE_INTERVAL_MS 60000
#define TROUBLED_PROBE_INTERVAL_MS 2000

static char *s3_uri_of(const struct backend *base, const char *key) {
    return text_format("%s%s", ((const struct s3 *)base)->root, key);
}

/* As in the AWS tools, an s3:// uri is not percent-encoded. */
static char *s3_key_of(const struct backend *base, const char *uri) {
    const char *root = ((const struct s3 *)base)->root;
    return strncmp(uri, root, strlen(root)) == 0 ? text_copy(uri + strlen(root)) : NULL;
}

static char *s3_sign(const struct backend *base, const char *key, const char *media_type) {
    const struct s3 *self = (const struct s3 *)base;
    scoped_credentials struct aws_credentials keys = {0};
    int64_t left_s = credentials_peek(base->credentials, &keys) / 1000;
    if (!left_s)
        return NULL;
    scoped_text char *path = s3_path_of(self, self->public_address.path, key);
    /* Untrusted code wrote it, so a browser must not run its scripts as the bucket's own. */
    bool active = media_type && (strcasestr(media_type, "html") || strcasestr(media_type, "xml") ||
                                 strcasestr(media_type, "xsl") || strcasestr(media_type, "multipart"));
    struct sigv4_request request = {
        .credentials = &keys,
        .region = self->config.region,
        .now_ms = clock_wall_ms(),
        .method = "GET",
        .origin = self->public_address.origin,
        .path = path,
        .query =
            PAIRS("response-content-type", media_type, "response-content-disposition", active ? "attachment" : NULL),
    };
    return sigv4_presign(&request, MIN(self->url_lifetime_s, left_s));
}

static int s3_spool(struct backend *base, const char *namespace, struct spool *spool, struct error *err) {
    int folder_fd = open(((struct s3 *)base)->spool_folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder_fd < 0)
        return files_error(err, "open TMPDIR");
    if (spool_open(spool, folder_fd, 0600, err) < 0)
        return error_wrap(err, "TMPDIR");
    spool_unlink(spool);
    return 0;
}

static int changed(struct error *err) {
    return error_set(err, ERROR_INVALID, "it changed while it was being read");
}

/* No range of an empty object, or from an object's end, can be asked for. */
static int read_end(const struct s3 *self, const char *key, struct cursor *cursor, struct error *err) {
    scoped_fetch struct fetch fetch = {0};
    if (cursor->size != SIZE_UNKNOWN)
        return changed(err);
    if (s3_request(self, key, (struct sigv4_request){.method = "HEAD"}, &fetch, err) < 0)
        return -1;
    if (strtoll(fetch_header("content-length"), NULL, 10) != cursor->offset)
        return changed(err);
    cursor->size = cursor->offset;
    return 0;
}

/* Checks that `got` bytes, which may be only the start of an answer, belong at the cursor, and notes in it what the
 * answer says of the object. */
static int check_range(const char *key, long status, struct cursor *cursor, size_t len, size_t got, bool whole,
                       struct error *err) {
    int64_t first = 0, size = (int64_t)got; /* A server may send all of a small object instead. */
    bool placed = status == 206 ? s3_parse_range(fetch_header("content-range"), &first, &size) : whole;
    if (placed && cursor->size != SIZE_UNKNOWN && size != cursor->size)
        return changed(err);
    int64_t wanted = MIN((int64_t)len, size - first);
    if (!placed || first != cursor->offset || (int64_t)got > wanted || (whole && (int64_t)got < wanted))
        return error_set(err, ERROR_SYSTEM, "S3 did not send the range that was asked for");
    cursor->size = size;
    /* An object that is named by its hash keeps its bytes, but under SSE-KMS each renewal gives it a new ETag. */
    const char *version = store_key_is_own(key) ? "" : fetch_header("etag");
    if (*version && cursor->version[0] && strcmp(version, cursor->version) != 0) /* The server ignores If-Match. */
        return changed(err);
    if (strlen(version) < sizeof cursor->version)
        (void)snprintf(cursor->version, sizeof cursor->version, "%s", version);
    return 0;
}

static int s3_read(struct backend *base, const char *key, struct cursor *cursor, size_t len, struct buffer *out,
                   struct error *err) {
    const struct s3 *self = (struct s3 *)base;
    if (!len || cursor->offset == cursor->size) /* The last attempt failed after its last byte. */
        return 0;
    scoped_text char *range =
        text_format("bytes=%lld-%lld", (long long)cursor->offset, (long long)cursor->offset + (long long)len - 1);
    struct sigv4_request request = {
        .method = "GET", .headers = PAIRS("range", range, "if-match", cursor->version[0] ? cursor->version : NULL)};
    scoped_fetch struct fetch fetch = {.into = out, .max_bytes = len, .max_ms = RANGE_MAX_MS};
    size_t before = out->len;
    bool whole = s3_request(self, key, request, &fetch, err) == 0;
    if (fetch.status == 416)
        return read_end(self, key, cursor, err);
    /* The answer was longer than the range. That is the server's fault, and not the job's. */
    if (!whole && err->kind == ERROR_INVALID && fetch.status / 100 == 2)
        error_set(err, ERROR_SYSTEM, "S3 did not send the range that was asked for");
    if (!whole && out->len == before)
        return -1;
    struct error misfit;
    if (check_range(key, fetch.status, cursor, len, out->len - before, whole, whole ? err : &misfit) == 0)
        return whole ? 0 : -1;
    out->data[out->len = before] = '\0';
    return -1;
}

/* Asks for an object that cannot exist. Unlike a HEAD, a GET has an answer that says why it was refused. */
static void s3_check(struct backend *base, const char *namespace) {
    struct s3 *self = (struct s3 *)base;
    struct error noted; /* Ignored here: credentials.c records any failure that concerns the credentials. */
    scoped_credentials struct aws_credentials keys = {0};
    if (credentials_get(base->credentials, base->stopping, &keys, &noted) < 0)
        return;
    int64_t interval_ms = credentials_trouble(base->credentials) ? TROUBLED_PROBE_INTERVAL_MS : PROBE_INTERVAL_MS;
    if (self->probed_at_ms && clock_steady_ms() - self->probed_at_ms < interval_ms)
        return;
    scoped_text char *key = text_format("%s/" STORE_LAYOUT "/00/%064d", namespace, 0);
    scoped_fetch struct fetch fetch = {0};
    s3_request(self, key, (struct sigv4_request){.method = "GET"}, &fetch, &noted);
    self->probed_at_ms = clock_steady_ms();
}

static void s3_close(struct backend *base) {
    struct s3 *self = (struct s3 *)base;
    credentials_close(base->credentials);
    pthread_cond_destroy(&self->committed);
    pthread_mutex_destroy(&self->lock);
    aws_config_clear(&self->config);
    aws_address_clear(&self->address);
    aws_address_clear(&self->public_address);
    free(self->bucket);
    free(self->prefix);
    free(self->root);
    free(self->spool_folder);
    free(self);
}

static int configure(struct s3 *self, const struct settings *settings, struct error *err) {
    const char *place = settings->store + strlen("s3://");
    size_t len = strspn(place, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_");
    if (!len || (place[len] && place[len] != '/'))
        return error_set(err, ERROR_INVALID, "a bucket's name has only letters, digits, dots and dashes");
    self->bucket = memory_copy(place, len);
    place += len + strspn(place + len, "/");
    for (len = strlen(place); len && place[len - 1] == '/';)
        len--;
    scoped_text char *prefix = memory_copy(place, len);
    if (len && !text_is_plain_path(prefix))
        return error_set(err, ERROR_INVALID, "no part of its prefix may be empty, `.` or `..`");
    self->prefix = text_format("%s%s", prefix, len ? "/" : "");
    self->root = text_format("s3://%s/%s", self->bucket, self->prefix);
    self->spool_folder = text_copy(env_temp_folder());
    int64_t ttl_s = (settings->artifact_ttl_ms + 999) / 1000;
    self->url_lifetime_s = ttl_s > 0 && ttl_s < URL_MAX_LIFETIME_S ? ttl_s : URL_MAX_LIFETIME_S;
    self->artifact_slack_ms = store_artifact_slack_ms(settings);
    if (aws_config_read(&self->config, err) < 0 || !(self->base.credentials = credentials_open(&self->config, err)))
        return -1;
    const char *endpoint = self->config.endpoint, *region = self->config.region;
    if (aws_address_of(&self->address, endpoint, region, self->bucket, err) < 0)
        return error_wrap(err, "AWS_ENDPOINT_URL");
    endpoint = settings->store_public_endpoint ? settings->store_public_endpoint : endpoint;
    if (aws_address_of(&self->public_address, endpoint, region, self->bucket, err) < 0)
        return error_wrap(err, "--store-public-endpoint");
    return 0;
}

struct backend *s3_open(const struct settings *settings, struct error *err) {
    static const struct backend_ops ops = {.remote = true,
                                           .uri_of = s3_uri_of,
                                           .key_of = s3_key_of,
                                           .sign = s3_sign,
                                           .spool = s3_spool,
                                           .commit = s3_commit,
                                           .read = s3_read,
                                           .renew = s3_renew,
                                           .remove = s3_remove,
                                           .expire = s3_expire,
                                           .check = s3_check,
                                           .close = s3_close};
    fetch_prepare();
    struct s3 *self = memory_zeroed(sizeof *self);
    self->base.ops = &ops;
    if (pthread_mutex_init(&self->lock, NULL) || pthread_cond_init(&self->committed, NULL))
        abort();
    if (configure(self, settings, err) == 0)
        return &self->base;
    s3_close(&self->base);
    return NULL;
}
