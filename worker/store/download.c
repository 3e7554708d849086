/* The download functions of store.h. Each piece of an object is read on a thread, and handed to the caller on the
 * loop. */
#include <assert.h>

#include "common/base/memory.h"
#include "worker/store/internal.h"

struct store_download {
    struct store *store;
    char *key; /* NULL if the uri was refused. */
    bool busy, closed;
    chunk_fn *done;
    void *arg;

    /* Only the thread uses these while busy is set. */
    size_t max_len;
    struct cursor cursor;
    struct buffer bytes;
    bool failed;
    struct error err;
};

struct store_download *store_download_open(struct store *store, const char *namespace, const char *uri,
                                           int64_t offset) {
    struct store_download *download = memory_zeroed(sizeof *download);
    download->store = store;
    download->cursor = (struct cursor){.offset = offset, .fd = -1};
    download->key = store_key_of(store, namespace, uri, &download->err);
    return download;
}

static void work(void *arg) {
    struct store_download *download = arg;
    struct backend *backend = download->store->backend;
    buffer_reserve(&download->bytes, 0);
    download->failed = !download->key || backend->ops->read(backend, download->key, &download->cursor,
                                                            download->max_len, &download->bytes, &download->err) < 0;
}

static void on_read(void *arg) {
    struct store_download *download = arg;
    scoped_buffer struct buffer bytes = download->bytes;
    download->bytes = (struct buffer){0};
    download->busy = false;
    if (download->closed) {
        store_download_close(download);
        return;
    }
    struct store_chunk chunk = {bytes.data, bytes.len, download->cursor.offset, download->cursor.size};
    struct error err = download->err;
    download->cursor.offset += (int64_t)bytes.len;
    store_count_failure(download->failed ? &err : NULL);
    download->done(download->arg, download->failed ? NULL : &chunk, download->failed ? &err : NULL);
}

void store_download_next(struct store_download *download, size_t max_len, chunk_fn *done, void *arg) {
    assert(!download->busy && max_len);
    download->busy = true;
    download->max_len = max_len;
    download->done = done;
    download->arg = arg;
    threads_run(download->store->threads, work, on_read, download);
}

void store_download_close(struct store_download *download) {
    download->closed = true;
    if (download->busy)
        return;
    close_fd(&download->cursor.fd);
    free(download->key);
    free(download);
}

struct get {
    struct store_download *download;
    size_t max_len;
    loaded_fn *done;
    void *arg;
};

static void on_got(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct get *get = arg;
    struct error large;
    store_download_close(get->download);
    if (chunk && (size_t)chunk->size > get->max_len) {
        error_set(&large, ERROR_INVALID, "it has %lld bytes, and the limit is %zu", (long long)chunk->size,
                  get->max_len);
        err = &large;
    }
    get->done(get->arg, err ? NULL : chunk->bytes, err ? 0 : chunk->len, err);
    free(get);
}

void store_get(struct store *store, const char *namespace, const char *uri, size_t max_len, loaded_fn *done,
               void *arg) {
    struct get *get = memory_zeroed(sizeof *get);
    *get = (struct get){store_download_open(store, namespace, uri, 0), max_len, done, arg};
    store_download_next(get->download, max_len ? max_len : 1, on_got, get);
}
