/* The store's backend for S3. An upload is first written to a local file, since its key is its hash. A download is a
 * series of range requests for one version of the object. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/http.h"
#include "worker/offload/fetch.h"
#include "worker/offload/ini.h"
#include "worker/store/aws.h"
#include "worker/store/backend.h"
#include "worker/store/xml.h"

#define OBJECT_MAX_BYTES ((int64_t)5 << 30) /* What one PUT may carry. */
#define URL_MAX_LIFETIME_S (7 * 24 * 3600)  /* SigV4's own limit. */
#define ANSWER_MAX_BYTES (4 * MIB)
#define ATTEMPTS 3
#define QUICK_FAILURE_MS 1000
#define PAIRS(...) ((const char *const[]){__VA_ARGS__, NULL})

struct s3 {
    struct backend base;
    struct aws_config config;
    struct aws_address address, public_address;
    char *bucket, *prefix; /* The prefix is empty or ends in a slash. */
    char *root;            /* s3://bucket/prefix */
    char *spool_folder;
    int64_t url_lifetime_s;
};

static char *s3_uri_of(const struct backend *base, const char *key) {
    return text_format("%s%s", ((const struct s3 *)base)->root, key);
}

/* As in the AWS tools, an s3:// uri is not percent-encoded. */
static char *s3_key_of(const struct backend *base, const char *uri) {
    const char *root = ((const struct s3 *)base)->root;
    return strncmp(uri, root, strlen(root)) == 0 ? text_copy(uri + strlen(root)) : NULL;
}

/* The path of an object, or of the bucket if key is NULL. */
static char *path_of(const struct s3 *self, const char *start, const char *key) {
    struct buffer path = {0};
    buffer_printf(&path, "%s", start);
    if (key) {
        http_escape(&path, self->prefix, "/");
        http_escape(&path, key, "/");
    }
    return path.data;
}

static char *s3_sign(const struct backend *base, const char *key, const char *media_type) {
    const struct s3 *self = (const struct s3 *)base;
    scoped_text char *path = path_of(self, self->public_address.path, key);
    /* Untrusted code wrote it, so a browser must not run its scripts as the bucket's own. */
    bool active = media_type && (strcasestr(media_type, "html") || strcasestr(media_type, "xml") ||
                                 strcasestr(media_type, "xsl") || strcasestr(media_type, "multipart"));
    struct sigv4_request request = {
        .credentials = &self->config.credentials,
        .region = self->config.region,
        .now_ms = clock_wall_ms(),
        .method = "GET",
        .origin = self->public_address.origin,
        .path = path,
        .query =
            PAIRS("response-content-type", media_type, "response-content-disposition", active ? "attachment" : NULL),
    };
    return sigv4_presign(&request, self->url_lifetime_s);
}

/* Only the error's code is passed on: the rest of an answer may quote the request, with its token. */
static int refusal(const struct s3 *self, const struct fetch *fetch, struct error *err) {
    scoped_text char *found = xml_find(&fetch->body, "Code");
    const char *code = found ? found : "";
    if (fetch->status == 404 && (!*code || strcmp(code, "NoSuchKey") == 0))
        return error_set(err, ERROR_GONE, "it is not in the store; it may have expired");
    if (fetch->status == 412)
        return error_set(err, ERROR_INVALID, "it changed while it was being read");
    enum error_kind kind = ERROR_SYSTEM;
    if (fetch->status == 507 || strstr(code, "Quota"))
        kind = ERROR_FULL;
    else if (strstr(code, "TooLong") || strstr(code, "TooLarge") || strstr(code, "InvalidObjectName"))
        kind = ERROR_INVALID;
    else if (fetch->status >= 500 || fetch->status == 429 || fetch->status == 200 || strstr(code, "Timeout"))
        kind = ERROR_TRANSIENT;
    scoped_text char *region = fetch->status / 100 == 3 || fetch->status == 400
                                   ? text_copy(fetch_header("x-amz-bucket-region"))
                                   : text_copy("");
    bool elsewhere = *region && strcmp(region, self->config.region) != 0;
    return error_set(err, kind, "S3 answered %ld %.64s%s%.64s", fetch->status, code,
                     elsewhere ? "; set AWS_REGION to " : "", elsewhere ? region : "");
}

/* Fails unless the status is 2xx. A transient failure is retried if it came quickly. */
static int perform(const struct s3 *self, const char *key, struct sigv4_request request, struct fetch *fetch,
                   struct error *err) {
    scoped_text char *path = path_of(self, self->address.path, key);
    request.credentials = &self->config.credentials;
    request.region = self->config.region;
    request.origin = self->address.origin;
    request.path = path;
    fetch->method = request.method;
    fetch->ca_file = self->config.ca_file;
    fetch->abandon = self->base.stopping;
    fetch->max_bytes += ANSWER_MAX_BYTES;
    int64_t started_ms = clock_steady_ms();
    for (unsigned attempt = 1;; attempt++) {
        fetch_clear(fetch);
        request.now_ms = clock_wall_ms();
        scoped_text char *url = sigv4_sign(&request, &fetch->headers);
        fetch->url = url;
        fetch->status = 0;
        if (fetch_perform(fetch, err) < 0)
            error_wrap(err, "S3");
        else if (fetch->status / 100 == 2)
            return 0;
        else
            refusal(self, fetch, err);
        if (err->kind != ERROR_TRANSIENT || attempt == ATTEMPTS || clock_steady_ms() - started_ms > QUICK_FAILURE_MS)
            return -1;
        usleep(attempt * 100000);
    }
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

static int s3_commit(struct backend *base, const char *key, struct spool *spool, const char *sha256,
                     struct error *err) {
    if (spool->size > OBJECT_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "an object on S3 may take at most 5 GiB");
    scoped_fetch struct fetch fetch = {.upload = spool};
    return perform((struct s3 *)base, key, (struct sigv4_request){.method = "PUT", .sha256 = sha256}, &fetch, err);
}

/* No range of an empty object, or from an object's end, can be asked for. */
static int read_end(const struct s3 *self, const char *key, struct cursor *cursor, struct error *err) {
    scoped_fetch struct fetch fetch = {0};
    if (perform(self, key, (struct sigv4_request){.method = "HEAD"}, &fetch, err) < 0)
        return -1;
    cursor->size = strtoll(fetch_header("content-length"), NULL, 10);
    return cursor->size == cursor->offset ? 0 : error_set(err, ERROR_INVALID, "it changed while it was being read");
}

static int s3_read(struct backend *base, const char *key, struct cursor *cursor, size_t len, struct buffer *out,
                   struct error *err) {
    const struct s3 *self = (struct s3 *)base;
    len = len < (size_t)OBJECT_MAX_BYTES ? len : (size_t)OBJECT_MAX_BYTES;
    scoped_text char *range =
        text_format("bytes=%lld-%lld", (long long)cursor->offset, (long long)cursor->offset + (long long)len - 1);
    struct sigv4_request request = {
        .method = "GET", .headers = PAIRS("range", range, "if-match", cursor->version[0] ? cursor->version : NULL)};
    scoped_fetch struct fetch fetch = {.max_bytes = len};
    if (perform(self, key, request, &fetch, err) < 0)
        return fetch.status == 416 ? read_end(self, key, cursor, err) : -1;
    const char *total = fetch.status == 206 ? strchr(fetch_header("content-range"), '/') : NULL;
    cursor->size = total ? strtoll(total + 1, NULL, 10) : (int64_t)fetch.body.len;
    int64_t left = cursor->size - cursor->offset;
    if ((!total && cursor->offset) || (int64_t)fetch.body.len != (left < (int64_t)len ? left : (int64_t)len))
        return error_set(err, ERROR_SYSTEM, "S3 did not send the range that was asked for");
    const char *version = fetch_header("etag");
    if (strlen(version) < sizeof cursor->version)
        (void)snprintf(cursor->version, sizeof cursor->version, "%s", version);
    buffer_append(out, fetch.body.data, fetch.body.len);
    return 0;
}

/* A copy onto itself, which S3 makes without the bytes passing here. */
static int s3_renew(struct backend *base, const char *key, struct error *err) {
    const struct s3 *self = (struct s3 *)base;
    scoped_text char *start = text_format("/%s/", self->bucket), *source = path_of(self, start, key);
    struct sigv4_request request = {
        .method = "PUT", .headers = PAIRS("x-amz-copy-source", source, "x-amz-metadata-directive", "REPLACE")};
    scoped_fetch struct fetch fetch = {.upload = &(struct spool){.fd = -1}};
    if (perform(self, key, request, &fetch, err) < 0)
        return -1;
    scoped_text char *code = xml_find(&fetch.body, "Code"); /* A copy can fail after its 200. */
    return code ? refusal(self, &fetch, err) : 0;
}

static int s3_remove(struct backend *base, const char *key, struct error *err) {
    scoped_fetch struct fetch fetch = {0};
    int result = perform((struct s3 *)base, key, (struct sigv4_request){.method = "DELETE"}, &fetch, err);
    return result < 0 && err->kind != ERROR_GONE ? -1 : 0;
}

/* One page of a listing. */
struct page {
    const char *prefix;
    int64_t before_ms, modified_ms;
    char *key, *next;
    struct text_list old;
};

static void read_element(void *arg, const char *name, const char *text) {
    struct page *page = arg;
    if (strcmp(name, "Key") == 0 || strcmp(name, "NextContinuationToken") == 0) {
        char **field = name[0] == 'K' ? &page->key : &page->next;
        free(*field);
        *field = *text ? text_copy(text) : NULL;
    } else if (strcmp(name, "LastModified") == 0) {
        if (!clock_parse(text, &page->modified_ms))
            page->modified_ms = INT64_MAX;
    } else if (strcmp(name, "Contents") == 0) {
        if (page->key && strncmp(page->key, page->prefix, strlen(page->prefix)) == 0 &&
            store_name_is_hash(strrchr(page->key, '/') + 1) && page->modified_ms < page->before_ms)
            text_list_add(&page->old, page->key, strlen(page->key));
        page->modified_ms = INT64_MAX;
    }
}

static int64_t header_time_ms(const char *name, int64_t otherwise) {
    time_t seconds = curl_getdate(fetch_header(name), NULL);
    return seconds < 0 ? otherwise : (int64_t)seconds * 1000;
}

/* The listing may be minutes old by now, so look again. The header is in whole seconds, rounded down. */
static int expire_object(struct s3 *self, const char *key, int64_t before_ms, int64_t *removed, struct error *err) {
    scoped_fetch struct fetch fetch = {0};
    if (perform(self, key, (struct sigv4_request){.method = "HEAD"}, &fetch, err) < 0)
        return err->kind == ERROR_GONE ? 0 : -1;
    if (header_time_ms("last-modified", INT64_MAX) >= before_ms - 999)
        return 0;
    if (s3_remove(&self->base, key, err) < 0)
        return -1;
    ++*removed;
    return 0;
}

/* Ages are by the server's clock, which also stamped the objects. */
static int expire_page(struct s3 *self, const char *prefix, char **token, int64_t age_ms, int64_t *removed,
                       struct error *err) {
    struct sigv4_request request = {.method = "GET",
                                    .query = PAIRS("list-type", "2", "prefix", prefix, "continuation-token", *token)};
    scoped_fetch struct fetch fetch = {0};
    if (perform(self, NULL, request, &fetch, err) < 0)
        return -1;
    struct page page = {prefix, header_time_ms("date", clock_wall_ms()) - age_ms, .modified_ms = INT64_MAX};
    int result = xml_read(&fetch.body, read_element, &page, err);
    for (size_t i = 0; result == 0 && i < page.old.count; i++)
        result = expire_object(self, page.old.items[i] + strlen(self->prefix), page.before_ms, removed, err);
    if (result == 0 && page.next && *token && strcmp(page.next, *token) == 0)
        result = error_set(err, ERROR_SYSTEM, "S3's listing does not advance");
    free(*token);
    *token = page.next;
    free(page.key);
    text_list_free(&page.old);
    return result;
}

static int s3_expire(struct backend *base, const char *namespace, int64_t age_ms, int64_t *removed, struct error *err) {
    struct s3 *self = (struct s3 *)base;
    scoped_text char *prefix = text_format("%s%s/" STORE_LAYOUT "/", self->prefix, namespace), *token = NULL;
    do {
        if (expire_page(self, prefix, &token, age_ms, removed, err) < 0)
            return -1;
    } while (token);
    return 0;
}

static void s3_close(struct backend *base) {
    struct s3 *self = (struct s3 *)base;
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
    self->spool_folder = text_copy(env_get("TMPDIR") ? env_get("TMPDIR") : "/tmp");
    int64_t ttl_s = (settings->artifact_ttl_ms + 999) / 1000;
    self->url_lifetime_s = ttl_s > 0 && ttl_s < URL_MAX_LIFETIME_S ? ttl_s : URL_MAX_LIFETIME_S;
    if (aws_config_read(&self->config, err) < 0)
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
    static const struct backend_ops ops = {.uri_of = s3_uri_of,
                                           .key_of = s3_key_of,
                                           .sign = s3_sign,
                                           .spool = s3_spool,
                                           .commit = s3_commit,
                                           .read = s3_read,
                                           .renew = s3_renew,
                                           .remove = s3_remove,
                                           .expire = s3_expire,
                                           .close = s3_close};
    fetch_prepare();
    struct s3 *self = memory_zeroed(sizeof *self);
    self->base.ops = &ops;
    if (configure(self, settings, err) == 0)
        return &self->base;
    s3_close(&self->base);
    return NULL;
}
