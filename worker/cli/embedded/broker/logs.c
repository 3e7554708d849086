#include "worker/cli/embedded/broker/logs.h"

#include <malloc.h>
#include <pthread.h>
#include <string.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "worker/cli/embedded/broker/fields.h"

#define TOPIC_MAX_BYTES 249
#define KEY_MAX_BYTES (4 + TOPIC_MAX_BYTES) /* The partition's number, and then its topic. */

/* Where the fields of a batch's header are. Its checksum covers only what follows the checksum. */
enum {
    AT_FIRST_OFFSET = 0,
    AT_LENGTH = 8,
    AT_LEADER_EPOCH = 12,
    AT_FORMAT = 16,
    AT_LAST_OFFSET_DELTA = 23,
    AT_FIRST_TIME = 27,
    AT_LATEST_TIME = 35,
    HEADER_BYTES = 61
};

/* Batches of any logs, the oldest first. */
struct queue {
    struct batch *batches;
    size_t bytes;
};

struct batch {
    struct log *log;
    int64_t first, end;        /* Offsets. */
    struct batch *prev, *next; /* In its log. */
    struct queue *queue;
    struct batch *older, *newer; /* In that. */
    size_t len;
    char bytes[];
};

/* The offset that a reader last asked for. */
struct position {
    const void *reader;
    int64_t offset;
    struct position *next;
};

struct log {
    char key[KEY_MAX_BYTES];
    struct batch *batches;
    int64_t end;
    struct position *positions;
    bool is_for_worker;
    UT_hash_handle hh;
};

struct logs {
    pthread_mutex_t lock;
    pthread_cond_t appended;
    struct log *all;
    /* A batch that leaves the history is held for as long as it is awaited, and so are the later ones of its log. */
    struct queue history, held_for_worker, held_for_clients;
    bool has_held_much, has_lost;
};

struct logs *logs_open(void) {
    struct logs *logs = memory_zeroed(sizeof *logs);
    *logs = (struct logs){.lock = PTHREAD_MUTEX_INITIALIZER, .appended = PTHREAD_COND_INITIALIZER};
    return logs;
}

static void enqueue(struct queue *queue, struct batch *batch) {
    batch->queue = queue;
    queue->bytes += sizeof *batch + batch->len;
    DL_APPEND2(queue->batches, batch, older, newer);
}

static void dequeue(struct batch *batch) {
    batch->queue->bytes -= sizeof *batch + batch->len;
    DL_DELETE2(batch->queue->batches, batch, older, newer);
}

static void drop_first(struct log *log) {
    struct batch *batch = log->batches;
    dequeue(batch);
    DL_DELETE(log->batches, batch);
    free(batch);
}

void logs_close(struct logs *logs) {
    struct log *log = logs->all;
    HASH_CLEAR(hh, logs->all);
    for (struct log *next; log; log = next) {
        next = log->hh.next;
        while (log->batches)
            drop_first(log);
        for (struct position *position; (position = log->positions); free(position))
            log->positions = position->next;
        free(log);
    }
    free(logs);
}

struct log *logs_find(struct logs *logs, const char *topic, size_t topic_len, int32_t partition) {
    if (!topic_len || topic_len > TOPIC_MAX_BYTES || partition < 0)
        return NULL;
    char key[KEY_MAX_BYTES] = "";
    field_store(key, 4, partition);
    memcpy(key + 4, topic, topic_len);
    size_t key_len = 4 + topic_len;
    struct log *log;
    pthread_mutex_lock(&logs->lock);
    HASH_FIND(hh, logs->all, key, key_len, log);
    if (!log && HASH_COUNT(logs->all) < LOGS_MAX_PARTITIONS) {
        log = memory_zeroed(sizeof *log);
        memcpy(log->key, key, key_len);
        HASH_ADD(hh, logs->all, key, key_len, log);
    }
    pthread_mutex_unlock(&logs->lock);
    return log;
}

static int64_t start_of(const struct log *log) {
    return log->batches ? log->batches->first : log->end;
}

static bool is_awaited(const struct batch *batch) {
    for (const struct position *position = batch->log->positions; position; position = position->next)
        if (position->offset < batch->end)
            return true;
    return false;
}

static void release_held(struct logs *logs, struct log *log) {
    while (log->batches && log->batches->queue != &logs->history && !is_awaited(log->batches))
        drop_first(log);
}

static size_t held_bytes(const struct logs *logs) {
    return logs->held_for_worker.bytes + logs->held_for_clients.bytes;
}

/* A log's last batch is never lost, because it is the gap before it that tells a reader of the loss. */
static void drop_excess(struct logs *logs, struct queue *held) {
    for (struct batch *batch = held->batches, *newer; batch && held_bytes(logs) > LOGS_MAX_BYTES; batch = newer) {
        newer = batch->newer;
        logs->has_lost |= batch->next != NULL;
        if (batch->next)
            drop_first(batch->log);
    }
}

static void make_room(struct logs *logs, size_t len) {
    for (struct batch *batch; (batch = logs->history.batches) && logs->history.bytes + len > LOGS_HISTORY_BYTES;) {
        dequeue(batch);
        enqueue(batch->log->is_for_worker ? &logs->held_for_worker : &logs->held_for_clients, batch);
        release_held(logs, batch->log);
    }
    drop_excess(logs, &logs->held_for_clients);
    drop_excess(logs, &logs->held_for_worker);
}

bool logs_have_lost_records(struct logs *logs) {
    pthread_mutex_lock(&logs->lock);
    bool has_lost = logs->has_lost;
    logs->has_lost = false;
    pthread_mutex_unlock(&logs->lock);
    return has_lost;
}

int64_t logs_append(struct logs *logs, struct log *log, const char *bytes, size_t len) {
    if (len < HEADER_BYTES || bytes[AT_FORMAT] != 2 ||
        field_load(bytes + AT_LENGTH, 4) != (int64_t)len - AT_LEADER_EPOCH ||
        field_load(bytes + AT_LAST_OFFSET_DELTA, 4) < 0)
        return -1;
    struct batch *batch = must(malloc(sizeof *batch + len));
    *batch = (struct batch){.log = log, .len = len};
    memcpy(batch->bytes, bytes, len);
    field_store(batch->bytes + AT_LEADER_EPOCH, 4, -1); /* Or a client would check its offsets with librdkafka's log. */
    pthread_mutex_lock(&logs->lock);
    make_room(logs, len);
    int64_t first = batch->first = log->end;
    log->end = batch->end = first + field_load(bytes + AT_LAST_OFFSET_DELTA, 4) + 1;
    field_store(batch->bytes + AT_FIRST_OFFSET, 8, first);
    DL_APPEND(log->batches, batch);
    enqueue(&logs->history, batch);
    bool has_shrunk = logs->has_held_much && held_bytes(logs) < LOGS_HISTORY_BYTES / 4;
    logs->has_held_much = !has_shrunk && (logs->has_held_much || held_bytes(logs) > LOGS_HISTORY_BYTES);
    pthread_mutex_unlock(&logs->lock);
    pthread_cond_broadcast(&logs->appended);
    if (has_shrunk) /* The C library keeps freed memory that lies below newer batches. */
        malloc_trim(0);
    return first;
}

static void note_position(struct logs *logs, struct log *log, const void *reader, int64_t offset) {
    struct position *position;
    LL_SEARCH_SCALAR(log->positions, position, reader, reader);
    if (!position) {
        position = memory_zeroed(sizeof *position);
        position->reader = reader;
        LL_PREPEND(log->positions, position);
    }
    position->offset = offset;
    release_held(logs, log);
}

void logs_set_worker_position(struct logs *logs, struct log *log, int64_t offset) {
    static const char worker = 0;
    pthread_mutex_lock(&logs->lock);
    log->is_for_worker = true;
    note_position(logs, log, &worker, offset);
    pthread_mutex_unlock(&logs->lock);
}

/* From the end, which is where readers are. */
static const struct batch *find_batch(const struct log *log, int64_t offset) {
    if (offset < start_of(log) || offset >= log->end)
        return NULL;
    const struct batch *batch = log->batches->prev;
    while (batch->first > offset)
        batch = batch->prev;
    return batch;
}

static bool has_news(const struct log_read *reads, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!reads[i].log || reads[i].offset != reads[i].log->end)
            return true;
    return false;
}

void logs_read(struct logs *logs, const void *reader, struct log_read *reads, size_t count, size_t max_bytes,
               int64_t wait_ms, struct buffer *out) {
    int64_t until_us = clock_steady_us() + wait_ms * 1000;
    struct timespec until = {until_us / 1000000, until_us % 1000000 * 1000};
    pthread_mutex_lock(&logs->lock);
    for (size_t i = 0; i < count; i++)
        if (reads[i].log)
            note_position(logs, reads[i].log, reader, reads[i].offset);
    while (wait_ms > 0 && !has_news(reads, count) &&
           pthread_cond_clockwait(&logs->appended, &logs->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
    size_t total = 0;
    for (struct log_read *read = reads; read < reads + count; read++) {
        if (!read->log)
            continue;
        read->start = start_of(read->log);
        read->end = read->log->end;
        for (const struct batch *batch = find_batch(read->log, read->offset); batch; batch = batch->next) {
            if (total && (total + batch->len > max_bytes || read->len + batch->len > read->max_bytes))
                break;
            buffer_append(out, batch->bytes, batch->len);
            read->len += batch->len;
            total += batch->len;
        }
    }
    pthread_mutex_unlock(&logs->lock);
}

void logs_forget_reader(struct logs *logs, const void *reader) {
    pthread_mutex_lock(&logs->lock);
    for (struct log *log = logs->all; log; log = log->hh.next) {
        struct position *position;
        LL_SEARCH_SCALAR(log->positions, position, reader, reader);
        if (position)
            LL_DELETE(log->positions, position);
        free(position);
        release_held(logs, log);
    }
    pthread_mutex_unlock(&logs->lock);
}

/* It does not look inside a batch, which may be compressed. */
static int64_t search(const struct log *log, int64_t time_ms) {
    for (const struct batch *batch = log->batches; batch; batch = batch->next)
        if (field_load(batch->bytes + AT_LATEST_TIME, 8) >= time_ms)
            return batch->first + (field_load(batch->bytes + AT_FIRST_TIME, 8) < time_ms);
    return -1;
}

int64_t logs_offset_at(struct logs *logs, const struct log *log, int64_t time_ms) {
    pthread_mutex_lock(&logs->lock);
    int64_t offset = time_ms == LOGS_LATEST     ? log->end
                     : time_ms == LOGS_EARLIEST ? start_of(log)
                                                : search(log, time_ms);
    pthread_mutex_unlock(&logs->lock);
    return offset;
}
