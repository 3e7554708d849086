#include "worker/packages/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/offload/fetch.h"

#define PAGE_MAX_BYTES (32 * MIB)
#define PAGE_FRESH_MS ((int64_t)600 * 1000)
#define DOWNLOADS_MAX_BYTES ((int64_t)16 << 30) /* In one resolution. */
#define FOR_EVER INT64_MAX
#define ATTEMPTS 3

static int status_error(const struct fetch *fetch, struct error *err) {
    long status = fetch->status;
    enum error_kind kind = status == 404 || status == 410   ? ERROR_GONE
                           : status >= 500 || status == 429 ? ERROR_TRANSIENT
                                                            : ERROR_SYSTEM;
    return error_set(err, kind, "it answered %ld%s", status,
                     status == 401 || status == 403 ? "; check the credentials in its URL" : "");
}

static void add_header(struct fetch *fetch, const char *header) {
    fetch->headers = must(curl_slist_append(fetch->headers, header));
}

/* Downloads into a new spool file if one is asked for, and otherwise into the fetch's body. */
static int request(struct catalog *catalog, const struct source *source, struct fetch *fetch, struct error *err) {
    scoped_text char *origin = url_origin(fetch->url);
    if (!origin)
        return error_set(err, ERROR_SYSTEM, "it links to what is not an http or https URL");
    if (source->authorization && strcmp(origin, source->origin) == 0)
        add_header(fetch, source->authorization); /* libcurl drops it on a redirect to another origin. */
    fetch->ca_file = catalog->sources->ca_file;
    fetch->abandon = catalog->abandon;
    fetch->follow = true;
    for (unsigned attempt = 1;; attempt++) {
        buffer_free(&fetch->body);
        if (fetch->download) {
            spool_close(fetch->download);
            if (cache_begin(catalog->cache, fetch->download, err) < 0)
                return -1;
        }
        if (fetch_perform(fetch, err) == 0 && (fetch->status == 200 || status_error(fetch, err) == 0))
            return 0;
        if (err->kind != ERROR_TRANSIENT || attempt == ATTEMPTS || *catalog->abandon)
            return -1;
        usleep(attempt * 200000);
    }
}

static int read_file(const char *path, size_t max_len, struct buffer *out, struct error *err) {
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    off_t size = fd < 0 ? -1 : lseek(fd, 0, SEEK_END);
    if (size < 0)
        return files_error(err, "read the package cache");
    buffer_reserve(out, 0);
    return files_read(fd, 0, (size_t)size < max_len ? (size_t)size : max_len, out, err);
}

/* `stated` is ALGORITHM=HEX. Anything else, such as no hash at all, states nothing. */
static int check_hash(struct spool *spool, const char *stated, struct error *err) {
    static const char *const algorithms[] = {"sha256=", "sha512=", "sha384=", "sha224=", "sha1=", "md5="};
    size_t i = 0;
    while (i < COUNT_OF(algorithms) && strncasecmp(stated, algorithms[i], strlen(algorithms[i])) != 0)
        i++;
    if (i == COUNT_OF(algorithms))
        return 0;
    char hex[2 * EVP_MAX_MD_SIZE + 1];
    scoped_text char *algorithm = memory_copy(algorithms[i], strlen(algorithms[i]) - 1);
    if (spool_digest_as(spool, algorithm, hex, err) < 0)
        return -1;
    const char *expected = stated + strlen(algorithms[i]);
    if (strcspn(expected, "&") != strlen(hex) || strncasecmp(expected, hex, strlen(hex)) != 0)
        return error_set(err, ERROR_SYSTEM, "its %s is not the one that the index states", algorithm);
    return 0;
}

/* The path of what is at url. A SHA-256 names it better than a URL, which may be signed anew each time. */
static char *download(struct catalog *catalog, const struct source *source, const char *url, const char *hash,
                      int64_t max_bytes, struct error *err) {
    scoped_text char *key = strncmp(hash, "sha256=", 7) == 0 ? text_copy(hash) : text_format("%s#%s", url, hash);
    scoped_text char *path = cache_path(catalog->cache, key);
    if (cache_use(path, FOR_EVER))
        return text_copy(path);
    if (catalog->downloaded_bytes > DOWNLOADS_MAX_BYTES) {
        error_set(err, ERROR_FULL, "the search has downloaded over 16 GiB; state narrower versions");
        return NULL;
    }
    __attribute__((cleanup(spool_close))) struct spool spool = {0};
    scoped_fetch struct fetch fetch = {.url = url, .download = &spool, .max_bytes = (size_t)max_bytes};
    if (request(catalog, source, &fetch, err) < 0 || check_hash(&spool, hash, err) < 0 ||
        cache_commit(&spool, path, err) < 0)
        return NULL;
    catalog->downloaded_bytes += spool.size;
    return text_copy(path);
}

char *catalog_fetch(struct catalog *catalog, const struct wheel *wheel, struct error *err) {
    const struct source *source = &catalog->sources->items[wheel->source];
    if (source->kind == SOURCE_FOLDER)
        return text_copy(wheel->url);
    char *path = download(catalog, source, wheel->url, wheel->hash, catalog->wheel_max_bytes, err);
    if (!path && err->kind == ERROR_INVALID)
        error_wrap(err, "%s does not fit sandbox.disk_mb", wheel->filename);
    else if (!path)
        error_wrap(err, "%s from %s", wheel->filename, source->label);
    return path;
}

/* False if the index does not serve the metadata separately, so that it must be read from the wheel. */
static bool fetch_metadata(struct catalog *catalog, const struct wheel *wheel, struct buffer *text) {
    if (!wheel->metadata_hash)
        return false;
    struct error ignored;
    size_t len = strcspn(wheel->url, "?");
    scoped_text char *url = text_format("%.*s.metadata%s", (int)len, wheel->url, wheel->url + len);
    scoped_text char *path = download(catalog, &catalog->sources->items[wheel->source], url, wheel->metadata_hash,
                                      (int64_t)METADATA_MAX_BYTES, &ignored);
    return path && read_file(path, METADATA_MAX_BYTES, text, &ignored) == 0;
}

static int examine(void *arg, const char *name, struct wheel *wheel, struct error *err) {
    struct catalog *catalog = arg;
    scoped_buffer struct buffer text = {0};
    if (!fetch_metadata(catalog, wheel, &text)) {
        scoped_text char *path = catalog_fetch(catalog, wheel, err);
        if (!path)
            return -1;
        scoped_fd int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (fd < 0)
            return files_error(err, wheel->filename);
        struct error cause;
        buffer_free(&text);
        if (metadata_extract(fd, name, &text, &cause) < 0) {
            wheel->defect = text_copy(cause.message);
            return 0;
        }
    }
    wheel_examine(wheel, name, catalog->target, text.data);
    return 0;
}

struct listing {
    const struct catalog *catalog;
    const char *name, *page_url;
    size_t source;
    struct wheels *wheels;
};

static void on_link(void *arg, const struct page_link *link) {
    struct listing *listing = arg;
    struct wheel *wheel = wheels_offer(listing->wheels, listing->name, listing->catalog->target, link);
    if (!wheel)
        return;
    scoped_text char *base = link->base ? url_join(listing->page_url, link->base) : text_copy(listing->page_url);
    wheel->url = url_join(base, link->url);
    wheel->source = listing->source;
}

static int list_folder(struct listing *listing, const char *path, bool must_exist, struct error *err) {
    scoped_folder DIR *folder = opendir(path);
    if (!folder)
        return must_exist || (errno != ENOENT && errno != ENOTDIR) ? files_error(err, "open it") : 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct wheel *wheel = wheels_offer(listing->wheels, listing->name, listing->catalog->target,
                                           &(struct page_link){.filename = entry->d_name});
        if (wheel) {
            wheel->url = text_format("%s/%s", path, entry->d_name);
            wheel->source = listing->source;
        }
    }
    return 0;
}

/* In the cache, a page follows a line with the URL that it came from in the end, which its links are relative to. */
static int refresh_page(struct catalog *catalog, const struct source *source, const char *url, const char *path,
                        bool *forbidden, struct error *err) {
    scoped_fetch struct fetch fetch = {.url = url, .max_bytes = PAGE_MAX_BYTES};
    add_header(&fetch, "Accept: application/vnd.pypi.simple.v1+html, text/html;q=0.9");
    if (request(catalog, source, &fetch, err) < 0) {
        *forbidden = fetch.status == 403;
        return -1;
    }
    scoped_text char *head = text_format("%s\n", fetch_final_url());
    __attribute__((cleanup(spool_close))) struct spool spool = {0};
    if (cache_begin(catalog->cache, &spool, err) < 0 || spool_write(&spool, head, strlen(head), err) < 0 ||
        spool_write(&spool, fetch.body.data, fetch.body.len, err) < 0)
        return -1;
    catalog->downloaded_bytes += spool.size;
    return cache_commit(&spool, path, err);
}

static char *page_url(const struct source *source, const char *name) {
    int len = (int)strcspn(source->place, "?#");
    if (source->kind == SOURCE_PAGE)
        return text_copy(source->place);
    return text_format("%.*s%s%s/%s", len, source->place, source->place[len - 1] == '/' ? "" : "/", name,
                       source->place + len);
}

static int list_page(struct catalog *catalog, struct listing *listing, struct error *err) {
    const struct source *source = &catalog->sources->items[listing->source];
    scoped_text char *url = page_url(source, listing->name), *key = text_format("page %s", url);
    scoped_text char *path = cache_path(catalog->cache, key);
    bool forbidden = false; /* How an index in an S3 bucket, such as PyTorch's, says that it lacks a project. */
    if (!cache_use(path, PAGE_FRESH_MS) && refresh_page(catalog, source, url, path, &forbidden, err) < 0) {
        listing->wheels->forbidden |= forbidden;
        if ((err->kind == ERROR_GONE || forbidden) && source->kind == SOURCE_INDEX)
            return 0;
        if (err->kind != ERROR_TRANSIENT || *catalog->abandon || !cache_use(path, FOR_EVER))
            return -1;
        log_warn("package_page_stale", "{ssssss}", "source", source->label, "package", listing->name, "error",
                 err->message);
    }
    scoped_buffer struct buffer page = {0};
    if (read_file(path, 2 * PAGE_MAX_BYTES, &page, err) < 0)
        return -1;
    char *html = page.data;
    listing->page_url = strsep(&html, "\n");
    page_read(html, on_link, listing);
    return 0;
}

static int list_source(struct catalog *catalog, struct listing *listing, struct error *err) {
    const struct source *source = &catalog->sources->items[listing->source];
    if (source->kind != SOURCE_FOLDER)
        return list_page(catalog, listing, err);
    scoped_text char *own = text_format("%s/%s", source->place, listing->name);
    return list_folder(listing, source->place, true, err) < 0 ? -1 : list_folder(listing, own, false, err);
}

/* Fails if any source does. Otherwise a package of the same name in another source could be installed in its place. */
static int list(void *arg, const char *name, struct wheels *wheels, struct error *err) {
    struct catalog *catalog = arg;
    if (*catalog->abandon)
        return error_set(err, ERROR_TRANSIENT, "the install was abandoned");
    struct listing listing = {.catalog = catalog, .name = name, .wheels = wheels};
    for (; listing.source < catalog->sources->count; listing.source++) {
        if (list_source(catalog, &listing, err) < 0) {
            err->kind = ERROR_TRANSIENT;
            return error_wrap(err, "look up %s in %s", name, catalog->sources->items[listing.source].label);
        }
    }
    return 0;
}

struct provider catalog_provider(struct catalog *catalog) {
    return (struct provider){list, examine, catalog};
}
