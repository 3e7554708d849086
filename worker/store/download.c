/* The download functions of store.h. An object is read on threads, as a queue of ranges, and handed to the caller on
 * the loop, in order.
 *
 * From a remote store, several large ranges are read ahead of the caller, in memory that all downloads share. A range
 * that fails goes on from the byte that it had reached. A download that finds no memory still reads what its caller is
 * waiting for, so none ever waits for another. */
#include <assert.h>
#include <sys/param.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/store/internal.h"

#define READ_AHEAD_TOTAL_BYTES (64 * MIB)
#define READ_AHEAD_RANGES 4
#define RANGE_MIN_BYTES (256 * KIB)
#define RANGE_FIRST_BYTES MIB
#define RANGE_MAX_BYTES (8 * MIB)
#define RANGE_SLOW_MS 4000 /* Ranges shrink on a slow link, since the caller gets nothing of one until it is whole. */
#define PROGRESS_MIN_BYTES (16 * KIB)
#define RETRY_MAX_WAIT_MS 1000

struct range {
    struct store_download *download;
    int64_t offset;
    size_t len;
    bool ahead; /* It counts towards the shared memory. */
    enum { RANGE_READING, RANGE_READ, RANGE_FAILED } state;
    atomic_bool dropped; /* It has left the queue, and is freed when its thread returns. */
    size_t kept;         /* How much it held before this attempt. */
    unsigned failures;
    int64_t give_up_at_ms;
    struct range *prev, *next;

    /* Only the thread uses these while the state is RANGE_READING. */
    struct cursor cursor;
    struct buffer bytes;
    int64_t took_ms;
    struct error err; /* Of no kind after a success. */
};

struct store_download {
    struct store *store;
    char *key;            /* NULL if the uri was refused. */
    struct cursor cursor; /* Its offset is that of the first byte that is not yet in a chunk. */
    struct range *ranges; /* They follow one another, and the first holds that byte. */
    size_t range_bytes, ahead_bytes;
    bool reads_ahead, closed;
    unsigned tasks; /* Callbacks from the threads that are still to come. */
    struct store_download *prev, *next;

    size_t max_len; /* Of the chunk that the caller is waiting for, or 0. */
    struct buffer chunk;
    struct error err;
    chunk_fn *done;
    void *arg;
};

struct store_download *store_download_open(struct store *store, const char *namespace, const char *uri,
                                           int64_t offset) {
    struct store_download *download = memory_zeroed(sizeof *download);
    download->store = store;
    download->cursor = (struct cursor){.offset = offset, .size = SIZE_UNKNOWN, .fd = -1};
    download->range_bytes = RANGE_FIRST_BYTES;
    download->key = store_key_of(store, namespace, uri, &download->err);
    return download;
}

static void read_range(void *arg) {
    struct range *range = arg;
    struct backend *backend = range->download->store->backend;
    int64_t started_ms = clock_steady_ms();
    range->cursor.offset = range->offset + (int64_t)range->bytes.len;
    if (range->dropped || backend->ops->read(backend, range->download->key, &range->cursor,
                                             range->len - range->bytes.len, &range->bytes, &range->err) == 0)
        range->err.kind = 0;
    range->took_ms = clock_steady_ms() - started_ms;
}

static void on_range_read(void *arg);

static void start_attempt(struct range *range, int64_t delay_ms) {
    range->state = RANGE_READING;
    range->kept = range->bytes.len;
    range->download->tasks++;
    threads_run_after(range->download->store->threads, delay_ms, read_range, on_range_read, range);
}

static void add_range(struct store_download *download, int64_t offset, size_t len, bool ahead) {
    struct range *range = memory_zeroed(sizeof *range);
    *range =
        (struct range){.download = download, .offset = offset, .len = len, .ahead = ahead, .cursor = download->cursor};
    /* Here and not on the thread, where malloc would keep the freed memory for that thread alone. */
    buffer_reserve(&range->bytes, len);
    download->ahead_bytes += ahead ? len : 0;
    download->store->ahead_bytes += ahead ? len : 0;
    DL_APPEND(download->ranges, range);
    start_attempt(range, 0);
}

static void free_range(struct range *range) {
    range->download->ahead_bytes -= range->ahead ? range->len : 0;
    range->download->store->ahead_bytes -= range->ahead ? range->len : 0;
    buffer_free(&range->bytes);
    free(range);
}

static void drop_range(struct store_download *download, struct range *range) {
    DL_DELETE(download->ranges, range);
    range->dropped = true;
    if (range->state != RANGE_READING)
        free_range(range);
}

/* Takes memory back from downloads that hold more than their share, such as one whose caller has stopped reading. They
 * read those ranges again when they need them. */
static bool make_room(struct store *store, size_t len, size_t share) {
    for (struct store_download *other = store->reading_ahead; other; other = other->next)
        while (store->ahead_bytes + len > READ_AHEAD_TOTAL_BYTES && other->ahead_bytes > share && other->ranges &&
               other->ranges->prev->state != RANGE_READING)
            drop_range(other, other->ranges->prev);
    return store->ahead_bytes + len <= READ_AHEAD_TOTAL_BYTES;
}

static void read_ahead(struct store_download *download) {
    struct store *store = download->store;
    if (!download->reads_ahead)
        DL_APPEND(store->reading_ahead, download);
    download->reads_ahead = true;
    const struct store_download *other;
    const struct range *range;
    size_t downloads, ranges;
    DL_COUNT(store->reading_ahead, other, downloads);
    DL_COUNT(download->ranges, range, ranges);
    size_t share = READ_AHEAD_TOTAL_BYTES / MAX(downloads, 1);
    size_t most = MIN(download->range_bytes, MAX(share / READ_AHEAD_RANGES, RANGE_MIN_BYTES));
    for (; ranges < READ_AHEAD_RANGES; ranges++) {
        const struct range *last = download->ranges ? download->ranges->prev : NULL;
        int64_t offset = last ? last->offset + (int64_t)last->len : download->cursor.offset;
        size_t len = (size_t)MIN((int64_t)most, download->cursor.size - offset);
        if (!len || download->ahead_bytes + len > share || !make_room(store, len, share))
            return;
        add_range(download, offset, len, true);
    }
}

/* How many more bytes the chunk needs. Until the first range has been read, that may be more than there are. */
static size_t lacking(const struct store_download *download) {
    size_t room = download->max_len - download->chunk.len;
    const struct cursor *cursor = &download->cursor;
    return cursor->size == SIZE_UNKNOWN ? room : MIN(room, (size_t)(cursor->size - cursor->offset));
}

static void fill_chunk(struct store_download *download) {
    while (lacking(download) && download->ranges && download->ranges->state == RANGE_READ) {
        struct range *range = download->ranges;
        size_t skip = (size_t)(download->cursor.offset - range->offset),
               len = MIN(range->len - skip, lacking(download));
        bool ends_range = skip + len == range->len;
        if (!download->chunk.data && !skip && ends_range && len == lacking(download)) {
            download->chunk = range->bytes;
            range->bytes = (struct buffer){0};
        } else {
            buffer_reserve(&download->chunk, lacking(download));
            buffer_append(&download->chunk, range->bytes.data + skip, len);
        }
        download->cursor.offset += (int64_t)len;
        if (ends_range)
            drop_range(download, range);
    }
}

/* The download may be gone afterwards. */
static void hand_over(struct store_download *download) {
    buffer_reserve(&download->chunk, 0);
    scoped_buffer struct buffer bytes = download->chunk;
    struct store_chunk chunk = {bytes.data, bytes.len, download->cursor.offset - (int64_t)bytes.len,
                                download->cursor.size};
    struct error err = download->err;
    download->chunk = (struct buffer){0};
    download->max_len = 0;
    download->done(download->arg, err.kind ? NULL : &chunk, err.kind ? &err : NULL);
}

/* Works towards the chunk that the caller is waiting for. Reading ahead starts only once a chunk needs more than has
 * been read, since many callers want just the first chunk. */
static void advance(struct store_download *download) {
    bool remote = download->store->backend->ops->remote;
    if (!download->err.kind) {
        fill_chunk(download);
        if (remote && download->cursor.size != SIZE_UNKNOWN && (download->reads_ahead || lacking(download)))
            read_ahead(download);
    }
    struct range *first = download->ranges;
    if (download->err.kind || !lacking(download)) {
        hand_over(download);
    } else if (!first) {
        add_range(download, download->cursor.offset, MIN(lacking(download), RANGE_MAX_BYTES), false);
    } else if (first->state == RANGE_FAILED) { /* It failed before it was needed, and the cause may have passed. */
        first->failures = 0;
        start_attempt(first, 0);
    }
}

static bool should_retry(struct range *range) {
    const struct backend *backend = range->download->store->backend;
    if (!range->failures || range->bytes.len - range->kept >= PROGRESS_MIN_BYTES) {
        range->failures = 0;
        range->give_up_at_ms = clock_steady_ms() + STORE_RETRY_MS;
    }
    return backend->ops->remote && range->err.kind == ERROR_TRANSIENT && !*backend->stopping &&
           clock_steady_ms() < range->give_up_at_ms;
}

static void settle(struct range *range) {
    struct store_download *download = range->download;
    store_count_failure(range->err.kind ? &range->err : NULL);
    if (!range->err.kind) {
        range->state = RANGE_READ;
        range->len = range->bytes.len; /* The first range may have asked for more than the object holds. */
        size_t bytes = download->range_bytes;
        if (range->ahead)
            download->range_bytes =
                range->took_ms < RANGE_SLOW_MS ? MIN(bytes * 2, RANGE_MAX_BYTES) : MAX(bytes / 2, RANGE_MIN_BYTES);
    } else if (should_retry(range)) {
        start_attempt(range, backoff_ms(range->failures++, RETRY_MAX_WAIT_MS));
    } else {
        range->state = RANGE_FAILED;
        if (range == download->ranges && download->max_len)
            download->err = range->err;
    }
}

static void free_if_unused(struct store_download *download) {
    if (download->tasks)
        return;
    close_fd(&download->cursor.fd);
    buffer_free(&download->chunk);
    free(download->key);
    free(download);
}

static void on_task_ended(void *arg) {
    struct store_download *download = arg;
    download->tasks--;
    if (download->closed)
        free_if_unused(download);
    else if (download->max_len)
        advance(download);
}

static void on_range_read(void *arg) {
    struct range *range = arg;
    struct store_download *download = range->download;
    if (download->cursor.size == SIZE_UNKNOWN) { /* It is the only range so far, and has opened the object. */
        download->cursor.fd = range->cursor.fd;
        if (!range->err.kind) {
            download->cursor = range->cursor;
            download->cursor.offset = range->offset;
        }
    }
    if (range->dropped)
        free_range(range);
    else
        settle(range);
    on_task_ended(download);
}

void store_download_next(struct store_download *download, size_t max_len, chunk_fn *done, void *arg) {
    assert(!download->max_len && max_len);
    download->max_len = max_len;
    download->done = done;
    download->arg = arg;
    download->tasks++;
    threads_defer(download->store->threads, on_task_ended, download);
}

void store_download_close(struct store_download *download) {
    download->closed = true;
    while (download->ranges)
        drop_range(download, download->ranges);
    if (download->reads_ahead)
        DL_DELETE(download->store->reading_ahead, download);
    free_if_unused(download);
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
