/* The records of the embedded stack's broker: a log of batches for each partition, in memory. Any thread.
 *
 * All the logs together keep the newest LOGS_HISTORY_BYTES. Beyond that the oldest batch is dropped, unless a connected
 * reader of its partition has yet to fetch it. Up to LOGS_MAX_BYTES of such batches are kept besides, and always
 * the last one of a partition. Over that limit, the logs that the worker reads are the last to lose a batch. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"

#define LOGS_HISTORY_BYTES (4 * MIB)
#define LOGS_MAX_BYTES (128 * MIB)
#define LOGS_MAX_PARTITIONS 32768
#define LOGS_LATEST (-1)
#define LOGS_EARLIEST (-2)

struct logs;
struct log; /* Of one partition. It lasts as long as its logs. */

struct log_read {
    struct log *log; /* If it is NULL, nothing is read. */
    int64_t offset;
    size_t max_bytes;
    /* The answer. Nothing is read if `offset` lies outside start to end. */
    int64_t start, end;
    size_t len;
};

struct logs *logs_open(void);
void logs_close(struct logs *logs);
/* Makes an empty one if there is none. NULL if the name is too long or there are too many. */
struct log *logs_find(struct logs *logs, const char *topic, size_t topic_len, int32_t partition);
/* Copies one record batch of Kafka's format 2, and returns its first offset, or -1 if it is not such a batch. */
int64_t logs_append(struct logs *logs, struct log *log, const char *bytes, size_t len);
bool logs_have_lost_records(struct logs *logs); /* That a reader awaited, since the last call. */
/* Waits until one of the reads has something to report, or for wait_ms. Then appends the batches of each to `out`, in
 * order. It exceeds a read's max_bytes, or the total's, only to give the first batch. `reader` is any address. */
void logs_read(struct logs *logs, const void *reader, struct log_read *reads, size_t count, size_t max_bytes,
               int64_t wait_ms, struct buffer *out);
/* Notes that the worker has yet to read the log from this offset on. */
void logs_set_worker_position(struct logs *logs, struct log *log, int64_t offset);
void logs_forget_reader(struct logs *logs, const void *reader);
/* For a time, an offset with no record of that time or later before it, or -1 if there is no such record. Also takes
 * LOGS_LATEST and LOGS_EARLIEST. */
int64_t logs_offset_at(struct logs *logs, const struct log *log, int64_t time_ms);
