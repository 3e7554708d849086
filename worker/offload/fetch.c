#include "worker/offload/fetch.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/http/easy.h"

#define ERROR_BODY_MAX_BYTES (64 * KIB)

struct transfer {
    struct fetch *fetch;
    CURL *easy;
    int64_t sent;
    size_t received;
    struct error *err;
    bool failed; /* err is set. */
};

static pthread_key_t easy_key;

static void free_easy(void *easy) {
    curl_easy_cleanup(easy);
}

static void prepare_once(void) {
    http_easy_prepare();
    if (pthread_key_create(&easy_key, free_easy))
        abort();
}

void fetch_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_once);
}

static CURL *thread_easy(void) {
    CURL *easy = pthread_getspecific(easy_key);
    if (!easy)
        pthread_setspecific(easy_key, easy = must(curl_easy_init()));
    return easy;
}

static size_t on_body(char *bytes, size_t size, size_t len, void *arg) {
    struct transfer *transfer = arg;
    struct fetch *fetch = transfer->fetch;
    curl_easy_getinfo(transfer->easy, CURLINFO_RESPONSE_CODE, &fetch->status);
    transfer->received += len;
    if (fetch->status / 100 != 2) {
        if (transfer->received > ERROR_BODY_MAX_BYTES)
            return 0;
        buffer_append(&fetch->body, bytes, len);
    } else if (transfer->received > fetch->max_bytes) {
        transfer->failed = error_set(transfer->err, ERROR_INVALID, "the answer is over %zu bytes", fetch->max_bytes);
    } else if (fetch->download) {
        transfer->failed = spool_write(fetch->download, bytes, len, transfer->err) < 0;
    } else {
        buffer_append(fetch->into ? fetch->into : &fetch->body, bytes, len);
    }
    return transfer->failed ? 0 : len;
}

static size_t on_upload(char *out, size_t size, size_t count, void *arg) {
    struct transfer *transfer = arg;
    if (transfer->sent >= transfer->fetch->upload->size)
        return 0;
    ssize_t got = pread(transfer->fetch->upload->fd, out, size * count, transfer->sent);
    if (got < 0)
        return CURL_READFUNC_ABORT;
    transfer->sent += got;
    return (size_t)got;
}

/* libcurl starts again when a kept connection turns out to be dead. */
static int on_seek(void *arg, curl_off_t offset, int origin) {
    ((struct transfer *)arg)->sent = offset;
    return CURL_SEEKFUNC_OK;
}

static int on_progress(void *arg, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    const atomic_bool *abandon = ((struct transfer *)arg)->fetch->abandon;
    return abandon && *abandon;
}

static void configure(struct transfer *transfer) {
    CURL *easy = transfer->easy;
    const struct fetch *fetch = transfer->fetch;
    curl_easy_reset(easy);
    http_easy_configure(easy, fetch->url);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, fetch->headers);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, 5L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1024L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, 15L);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(easy, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(easy, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(easy, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)fetch->max_ms);
    if (fetch->no_proxy)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
    if (fetch->form)
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, fetch->form);
    if (fetch->ca_file)
        curl_easy_setopt(easy, CURLOPT_CAINFO, fetch->ca_file);
    if (fetch->follow) {
        curl_easy_setopt(easy, CURLOPT_FOLLOWLOCATION, 1L);
        curl_easy_setopt(easy, CURLOPT_MAXREDIRS, 5L);
        curl_easy_setopt(easy, CURLOPT_REDIR_PROTOCOLS_STR, strncmp(fetch->url, "https:", 6) ? "http,https" : "https");
        if (!fetch->download)
            curl_easy_setopt(easy, CURLOPT_ACCEPT_ENCODING, "");
    }
    if (fetch->upload) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)fetch->upload->size);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_upload);
        curl_easy_setopt(easy, CURLOPT_READDATA, transfer);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_seek);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, transfer);
    }
    if (fetch->method && strcmp(fetch->method, "HEAD") == 0)
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    else
        curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, fetch->method);
}

int fetch_perform(struct fetch *fetch, struct error *err) {
    if (fetch->abandon && *fetch->abandon)
        return error_set(err, ERROR_TRANSIENT, "the request was abandoned");
    struct transfer transfer = {.fetch = fetch, .easy = thread_easy(), .err = err};
    configure(&transfer);
    buffer_reserve(&fetch->body, 0);
    CURLcode code = curl_easy_perform(transfer.easy);
    if (transfer.failed)
        return -1;
    /* CURLE_WRITE_ERROR means that we cut a long error page short. Its status is still good. */
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR)
        return error_set(err, ERROR_TRANSIENT, "%s", curl_easy_strerror(code));
    curl_easy_getinfo(transfer.easy, CURLINFO_RESPONSE_CODE, &fetch->status);
    if (code != CURLE_OK && fetch->status / 100 == 2)
        return error_set(err, ERROR_TRANSIENT, "the answer cannot be decoded");
    return 0;
}

const char *fetch_header(const char *name) {
    struct curl_header *header;
    return curl_easy_header(thread_easy(), name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

int64_t fetch_header_time_ms(const char *name, int64_t otherwise) {
    time_t seconds = curl_getdate(fetch_header(name), NULL);
    return seconds < 0 ? otherwise : (int64_t)seconds * 1000;
}

const char *fetch_final_url(void) {
    char *url = NULL;
    curl_easy_getinfo(thread_easy(), CURLINFO_EFFECTIVE_URL, &url);
    return url ? url : "";
}

void fetch_clear(struct fetch *fetch) {
    curl_slist_free_all(fetch->headers);
    fetch->headers = NULL;
    buffer_free(&fetch->body);
}

char *url_unescape(const char *text, size_t len) {
    int plain_len = 0;
    char *plain = must(curl_easy_unescape(NULL, len ? text : "", (int)len, &plain_len));
    char *copy = strlen(plain) == (size_t)plain_len ? text_copy(plain) : NULL;
    curl_free(plain);
    return copy;
}

char *url_origin(const char *url) {
    if (strncasecmp(url, "http://", 7) != 0 && strncasecmp(url, "https://", 8) != 0)
        return NULL;
    CURLU *parts = must(curl_url());
    char *host = NULL, *port = NULL, *origin = NULL;
    if (curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK) {
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
        origin = text_format("%.*s://%s%s%s", (int)strcspn(url, ":"), url, host, port ? ":" : "", port ? port : "");
        for (char *at = origin; *at; at++)
            *at = (char)tolower((unsigned char)*at);
    }
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return origin;
}

char *url_file_path(const char *url) {
    size_t skip = strncmp(url, "file://localhost/", 17) == 0 ? 16 : strncmp(url, "file:///", 8) == 0 ? 7 : 0;
    return skip ? url_unescape(url + skip, strlen(url + skip)) : NULL;
}

char *url_join(const char *base, const char *link) {
    CURLU *parts = must(curl_url());
    char *url = NULL;
    if (curl_url_set(parts, CURLUPART_URL, base, 0) == CURLUE_OK &&
        curl_url_set(parts, CURLUPART_URL, link, 0) == CURLUE_OK)
        curl_url_get(parts, CURLUPART_URL, &url, 0);
    char *copy = text_copy(url ? url : "");
    curl_free(url);
    curl_url_cleanup(parts);
    return copy;
}
