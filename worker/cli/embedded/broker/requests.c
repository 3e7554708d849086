#include "worker/cli/embedded/broker/requests.h"

#include <sys/param.h>

#include "worker/cli/embedded/broker/fields.h"

#define FETCH_MAX_BYTES (8 * MIB)

enum { PRODUCE, FETCH, LIST_OFFSETS };
enum { NO_ERROR, OFFSET_OUT_OF_RANGE, CORRUPT_MESSAGE, UNKNOWN_TOPIC_OR_PARTITION };

/* From the first versions with batches of format 2, to the last ones before the compact fields. */
const struct request_kind request_kinds[] = {{PRODUCE, 3, 7}, {FETCH, 4, 11}, {LIST_OFFSETS, 1, 5}};

struct request {
    struct logs *logs;
    int64_t version;
    struct fields in;
    struct buffer *out;

    /* Of a fetch. */
    struct buffer reads; /* An array of struct log_read. */
    size_t answered;
    const char *batches;
};

/* Reads the rest of a partition's entry, and writes the rest of its answer. log is NULL if there can be none. */
typedef void partition_fn(struct request *request, struct log *log);

static int64_t take(struct request *request, int64_t since_version, size_t size) {
    return request->version >= since_version ? fields_take_integer(&request->in, size) : 0;
}

static void put(struct request *request, int64_t since_version, size_t size, int64_t value) {
    if (request->version >= since_version)
        fields_put_integer(request->out, size, value);
}

/* Each of the requests has an array of topics with an array of partitions, and its answer repeats both. */
static void for_each_partition(struct request *request, partition_fn *visit) {
    size_t topics = fields_take_count(&request->in), entries = topics;
    put(request, 0, 4, (int64_t)topics);
    while (topics-- && !request->in.broken) {
        struct fields name = fields_take_bytes(&request->in, 2);
        size_t partitions = fields_take_count(&request->in);
        request->in.broken |= (entries += partitions) > LOGS_MAX_PARTITIONS;
        fields_put_bytes(request->out, 2, name.at, name.left);
        put(request, 0, 4, (int64_t)partitions);
        while (partitions-- && !request->in.broken) {
            int32_t partition = (int32_t)take(request, 0, 4);
            put(request, 0, 4, partition);
            visit(request, logs_find(request->logs, name.at, name.left, partition));
        }
    }
}

static void append(struct request *request, struct log *log) {
    struct fields batch = fields_take_bytes(&request->in, 4);
    int64_t offset = log ? logs_append(request->logs, log, batch.at, batch.left) : -1;
    put(request, 0, 2, !log ? UNKNOWN_TOPIC_OR_PARTITION : offset < 0 ? CORRUPT_MESSAGE : NO_ERROR);
    put(request, 0, 8, offset);
    put(request, 0, 8, -1); /* The broker's own time, which records do not get. */
    put(request, 5, 8, log ? logs_offset_at(request->logs, log, LOGS_EARLIEST) : -1);
}

static enum request_outcome produce(struct request *request) {
    fields_take_bytes(&request->in, 2); /* The transaction. */
    int64_t acks = take(request, 0, 2);
    take(request, 0, 4); /* The timeout. */
    for_each_partition(request, append);
    put(request, 0, 4, 0); /* No throttling. */
    return acks ? REQUEST_ANSWERED : REQUEST_WANTS_NO_ANSWER;
}

static struct log_read take_read(struct request *request, struct log *log) {
    take(request, 9, 4); /* The leader's epoch. */
    int64_t offset = take(request, 0, 8);
    take(request, 5, 8); /* A follower's first offset. */
    int64_t max_bytes = take(request, 0, 4);
    return (struct log_read){.log = log, .offset = offset, .max_bytes = (size_t)MAX(max_bytes, 0)};
}

static void note_read(struct request *request, struct log *log) {
    struct log_read read = take_read(request, log);
    buffer_append(&request->reads, &read, sizeof read);
}

static void answer_read(struct request *request, struct log *log) {
    take_read(request, log);
    const struct log_read *read = (struct log_read *)request->reads.data + request->answered++;
    bool in_range = read->offset >= read->start && read->offset <= read->end;
    put(request, 0, 2, !read->log ? UNKNOWN_TOPIC_OR_PARTITION : in_range ? NO_ERROR : OFFSET_OUT_OF_RANGE);
    put(request, 0, 8, read->end);
    put(request, 0, 8, read->end); /* The last stable offset. */
    put(request, 5, 8, read->start);
    put(request, 0, 4, 0);   /* No aborted transactions. */
    put(request, 11, 4, -1); /* No replica to prefer. */
    fields_put_bytes(request->out, 4, request->batches, read->len);
    request->batches += read->len;
}

/* It goes through the partitions twice: to learn what to wait for, and then to answer. */
static enum request_outcome fetch(struct request *request, const void *reader, int64_t max_wait_ms) {
    take(request, 0, 4); /* The replica. */
    int64_t wait_ms = take(request, 0, 4), min_bytes = take(request, 0, 4), max_bytes = take(request, 0, 4);
    take(request, 0, 1);   /* The isolation level. */
    take(request, 7, 8);   /* The fetch session and its epoch. */
    put(request, 0, 4, 0); /* No throttling. */
    put(request, 7, 2, NO_ERROR);
    put(request, 7, 4, 0); /* No fetch session, so each fetch names all its partitions. */
    struct fields topics = request->in;
    size_t head_len = request->out->len;
    for_each_partition(request, note_read);
    if (request->in.broken)
        return REQUEST_MALFORMED;
    scoped_buffer struct buffer batches = {0};
    if (request->reads.len)
        logs_read(request->logs, reader, (struct log_read *)request->reads.data,
                  request->reads.len / sizeof(struct log_read), MIN((size_t)MAX(max_bytes, 0), FETCH_MAX_BYTES),
                  min_bytes > 0 ? MIN(wait_ms, max_wait_ms) : 0, &batches);
    request->in = topics;
    request->out->len = head_len;
    request->batches = batches.data ? batches.data : "";
    for_each_partition(request, answer_read);
    request->batches = NULL;
    return REQUEST_ANSWERED;
}

static void find_offset(struct request *request, struct log *log) {
    take(request, 4, 4); /* The leader's epoch. */
    int64_t time_ms = take(request, 0, 8);
    put(request, 0, 2, log ? NO_ERROR : UNKNOWN_TOPIC_OR_PARTITION);
    put(request, 0, 8, -1); /* The record's time. */
    put(request, 0, 8, log ? logs_offset_at(request->logs, log, time_ms) : -1);
    put(request, 4, 4, -1); /* The leader's epoch. */
}

static enum request_outcome list_offsets(struct request *request) {
    take(request, 0, 4);   /* The replica. */
    take(request, 2, 1);   /* The isolation level. */
    put(request, 2, 4, 0); /* No throttling. */
    for_each_partition(request, find_offset);
    return REQUEST_ANSWERED;
}

enum request_outcome request_answer(struct logs *logs, const void *reader, const char *bytes, size_t len,
                                    int64_t max_wait_ms, struct buffer *out) {
    struct request request = {.logs = logs, .in = {.at = bytes, .left = len}, .out = out};
    int64_t key = fields_take_integer(&request.in, 2), version = fields_take_integer(&request.in, 2);
    int64_t correlation = fields_take_integer(&request.in, 4);
    if (request.in.broken || key < 0)
        return REQUEST_MALFORMED;
    if (key >= (int64_t)COUNT_OF(request_kinds))
        return REQUEST_OF_ANOTHER_KIND;
    if (version < request_kinds[key].least_version || version > request_kinds[key].most_version)
        return REQUEST_MALFORMED;
    request.version = version;
    fields_take_bytes(&request.in, 2); /* The client's id. */
    fields_put_integer(out, 4, correlation);
    enum request_outcome outcome = key == PRODUCE ? produce(&request)
                                   : key == FETCH ? fetch(&request, reader, max_wait_ms)
                                                  : list_offsets(&request);
    buffer_free(&request.reads);
    return request.in.broken ? REQUEST_MALFORMED : outcome;
}
