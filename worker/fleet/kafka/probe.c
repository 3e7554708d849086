#include "worker/fleet/kafka/probe.h"

#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/topics.h"
#include "worker/offload/threads.h"

#define TIMEOUT_MS 2000 /* Without a message. */
#define COLLECT_MS 500  /* After this long a fetch returns the records that it has, since other orders wait. */
/* The probe reads through a gap of up to this many unwanted records, which is cheaper than starting a new fetch. */
#define MAX_SKIPPED 2048
#define MAX_SKIPPED_BYTES MIB
#define POLL_MS 20 /* How soon it notices that it has been closed. */

struct request {
    char *topic;
    struct probe_order order;
    probed_fn *done;
    void (*counted)(void *arg, int partitions); /* In place of done and the order, for probe_count(). */
    void *arg;
    struct request *prev, *next;

    /* Only the probe's thread uses these fields, until the batch ends. */
    rd_kafka_topic_t *fetching; /* NULL unless its fetch has been started and not stopped. */
    bool collecting;            /* It is fetching order.offsets[taken], and not yet the anchor. */
    struct record **records;
    size_t taken, taken_bytes, skipped_bytes;
    char fingerprint[FINGERPRINT_SIZE];
    int partitions;
    struct error err;

    int64_t offsets[];
};

struct probe {
    const struct settings *settings;
    size_t fetch_bytes;
    struct threads *threads;
    const atomic_bool *stopping;
    uv_idle_t starter; /* Lets the requests of one turn of the loop share a batch. */
    struct request *waiting, *batch;
    bool closed;

    /* Fields for the probe's thread. */
    rd_kafka_conf_t *conf; /* For the next client, made on the loop. */
    rd_kafka_t *kafka;
    rd_kafka_queue_t *queue;  /* Of this batch. */
    int64_t collect_until_ms; /* Likewise. */
    struct topic {
        rd_kafka_topic_t *handle;
        int partitions;
        struct topic *next;
    } * topics;
};

static void disconnect(void *arg) {
    struct probe *probe = arg;
    struct topic *topic, *next;
    LL_FOREACH_SAFE (probe->topics, topic, next) {
        rd_kafka_topic_destroy(topic->handle);
        free(topic);
    }
    probe->topics = NULL;
    if (probe->kafka)
        kafka_close(probe->kafka);
    probe->kafka = NULL;
}

static struct topic *find_topic(struct probe *probe, const char *name) {
    struct topic *topic;
    LL_FOREACH (probe->topics, topic)
        if (strcmp(rd_kafka_topic_name(topic->handle), name) == 0)
            return topic;
    topic = memory_zeroed(sizeof *topic);
    topic->handle = must(rd_kafka_topic_new(probe->kafka, name, NULL));
    LL_PREPEND(probe->topics, topic);
    return topic;
}

static int64_t wanted_offset(const struct request *request) {
    return request->collecting ? request->offsets[request->taken] : request->order.anchor;
}

static void stop_fetch(struct request *request) {
    if (request->fetching)
        rd_kafka_consume_stop(request->fetching, request->order.partition);
    request->fetching = NULL;
}

/* librdkafka drops what an earlier fetch has left in the queue. */
static void start_fetch(struct probe *probe, struct request *request) {
    struct error ignored;
    struct topic *topic = find_topic(probe, request->topic);
    int32_t partition = request->order.partition;
    stop_fetch(request);
    request->skipped_bytes = 0;
    /* librdkafka would look up the partition's leader only at its next scan, up to a second later. */
    if (topic->partitions >= 0 && partition >= topic->partitions)
        topic->partitions = topics_count_partitions(probe->kafka, request->topic, probe->stopping, &ignored);
    if (partition < topic->partitions &&
        rd_kafka_consume_start_queue(topic->handle, partition, wanted_offset(request), probe->queue) == 0)
        request->fetching = topic->handle;
    else if (topic->partitions > 0 && partition >= topic->partitions)
        request->err.kind = 0; /* The topic was recreated with fewer partitions, so the record is absent. */
}

static bool find_ends(const struct probe *probe, const struct request *request, int64_t *low, int64_t *high) {
    return !rd_kafka_query_watermark_offsets(probe->kafka, request->topic, request->order.partition, low, high,
                                             TIMEOUT_MS);
}

/* The fetch gave something other than the anchor. `passed` says that it went beyond its offset. */
static void explain_absence(const struct probe *probe, struct request *request, bool passed) {
    int64_t low, high;
    if (!find_ends(probe, request, &low, &high))
        return;
    if (request->order.anchor < low)
        error_set(&request->err, ERROR_GONE, "retention has removed the record");
    else if (request->order.anchor >= high || passed)
        request->err.kind = 0;
}

/* Skips the wanted offsets below `offset`, at which the partition has no records. */
static void pass_absent(struct request *request, int64_t offset) {
    while (request->collecting && wanted_offset(request) < offset)
        request->collecting = ++request->taken < request->order.count;
}

static void take_failure(struct probe *probe, struct request *request, const rd_kafka_message_t *message) {
    stop_fetch(request);
    if (!request->collecting) {
        bool at_end = message->err == RD_KAFKA_RESP_ERR__PARTITION_EOF;
        explain_absence(probe, request, at_end && message->offset > request->order.anchor);
        return;
    }
    int64_t low, high;
    if (!find_ends(probe, request, &low, &high))
        return;
    if (wanted_offset(request) < low)
        pass_absent(request, low);
    else /* The anchor will show whether the partition has lost its end. */
        request->collecting = false;
    start_fetch(probe, request);
}

static void take_record(struct probe *probe, struct request *request, const rd_kafka_message_t *message) {
    struct record record = {.place = {.partition = message->partition,
                                      .offset = message->offset,
                                      .time_ms = rd_kafka_message_timestamp(message, NULL)}};
    struct header *headers = kafka_read_message(message, &record.message);
    if (request->collecting) {
        request->records[request->taken++] = record_copy(&record);
        request->taken_bytes += record_cost_bytes(&record);
        request->skipped_bytes = 0;
        request->collecting = request->taken < request->order.count &&
                              request->taken_bytes < request->order.max_bytes &&
                              clock_steady_ms() < probe->collect_until_ms;
    }
    if (message->offset == request->order.anchor) {
        stop_fetch(request);
        record_fingerprint(request->fingerprint, &record);
        request->err.kind = 0;
    }
    free(headers);
}

static void take_message(struct probe *probe, struct request *request, const rd_kafka_message_t *message) {
    if (message->err) {
        take_failure(probe, request, message);
        return;
    }
    pass_absent(request, message->offset);
    if (message->offset > wanted_offset(request)) {
        stop_fetch(request);
        explain_absence(probe, request, true);
    } else if (message->offset == wanted_offset(request)) {
        take_record(probe, request, message);
    } else {
        request->skipped_bytes += message->len;
    }
    if (request->fetching &&
        (wanted_offset(request) - message->offset > MAX_SKIPPED || request->skipped_bytes > MAX_SKIPPED_BYTES))
        start_fetch(probe, request);
}

static bool is_fetching(const struct probe *probe) {
    for (const struct request *request = probe->batch; request; request = request->next)
        if (request->fetching)
            return true;
    return false;
}

static void fetch_batch(void *arg) {
    struct probe *probe = arg;
    struct request *request;
    if (probe->conf)
        probe->kafka = kafka_open(RD_KAFKA_CONSUMER, probe->conf, &(struct error){0});
    probe->conf = NULL;
    if (!probe->kafka)
        return;
    probe->queue = rd_kafka_queue_new(probe->kafka);
    DL_FOREACH (probe->batch, request)
        if (request->counted)
            request->partitions =
                topics_count_partitions(probe->kafka, request->topic, probe->stopping, &(struct error){0});
        else
            start_fetch(probe, request);
    int64_t heard_at_ms = clock_steady_ms();
    probe->collect_until_ms = heard_at_ms + COLLECT_MS;
    while (is_fetching(probe) && !*probe->stopping && clock_steady_ms() - heard_at_ms < TIMEOUT_MS) {
        rd_kafka_message_t *message = rd_kafka_consume_queue(probe->queue, POLL_MS);
        if (!message)
            continue;
        DL_FOREACH (probe->batch, request)
            if (request->fetching && request->fetching == message->rkt &&
                request->order.partition == message->partition)
                take_message(probe, request, message);
        heard_at_ms = clock_steady_ms();
        rd_kafka_message_destroy(message);
    }
    bool failed = false;
    DL_FOREACH (probe->batch, request) {
        stop_fetch(request);
        failed |= request->err.kind == ERROR_TRANSIENT;
    }
    rd_kafka_queue_destroy(probe->queue);
    if (failed) /* What the client remembers of a deleted topic can keep it from finding the new one. */
        disconnect(probe);
}

static void free_requests(struct request *requests) {
    struct request *request, *next;
    DL_FOREACH_SAFE (requests, request, next) {
        for (size_t i = 0; i < request->taken; i++)
            free(request->records[i]);
        free((void *)request->records);
        free(request->topic);
        free(request);
    }
}

static void start_batch(uv_idle_t *starter);

static void fail(const struct request *request, const struct error *why) {
    if (request->counted)
        request->counted(request->arg, 0);
    else
        request->done(request->arg, NULL, why);
}

static void on_batch_fetched(void *arg) {
    struct probe *probe = arg;
    struct request *request;
    DL_FOREACH (probe->closed ? NULL : probe->batch, request) {
        struct probe_answer answer = {request->records, request->taken, request->fingerprint};
        if (request->counted)
            request->counted(request->arg, request->partitions);
        else
            request->done(request->arg, &answer, request->err.kind ? &request->err : NULL);
    }
    free_requests(probe->batch);
    probe->batch = NULL;
    if (probe->waiting)
        uv_idle_start(&probe->starter, start_batch);
}

/* These win over -X, which is meant for the group's consumer. */
static rd_kafka_conf_t *configure(const struct probe *probe) {
    static const char *const options[][2] = {
        {"group.id", ""},
        {"enable.auto.commit", "false"},
        {"auto.offset.reset", "error"},
        {"enable.partition.eof", "true"},
        {"isolation.level", "read_uncommitted"},
        {"fetch.min.bytes", "1"},
        {"fetch.wait.max.ms", "1"},
        {"queued.min.messages", "100000"}, /* A full queue can stop the fetch for a second. */
    };
    rd_kafka_conf_t *conf = kafka_configure(probe->settings, RD_KAFKA_CONSUMER, &(struct error){0});
    if (!conf)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(options); i++)
        (void)rd_kafka_conf_set(conf, options[i][0], options[i][1], NULL, 0);
    scoped_text char *fetch_bytes = text_format("%zu", probe->fetch_bytes); /* A larger batch still comes whole. */
    (void)rd_kafka_conf_set(conf, "max.partition.fetch.bytes", fetch_bytes, NULL, 0);
    rd_kafka_conf_set_error_cb(conf, NULL); /* Errors then go to the log, and not to a queue. */
    return conf;
}

static void start_batch(uv_idle_t *starter) {
    struct probe *probe = starter->data;
    uv_idle_stop(starter);
    if (probe->batch)
        return;
    probe->batch = probe->waiting;
    probe->waiting = NULL;
    if (!probe->kafka)
        probe->conf = configure(probe);
    threads_run(probe->threads, fetch_batch, on_batch_fetched, probe);
}

struct probe *probe_open(uv_loop_t *loop, const struct settings *settings, size_t fetch_bytes) {
    struct probe *probe = memory_zeroed(sizeof *probe);
    *probe = (struct probe){.settings = settings, .fetch_bytes = fetch_bytes, .threads = threads_open(loop, 1)};
    probe->stopping = threads_stopping(probe->threads);
    uv_idle_init(loop, &probe->starter);
    probe->starter.data = probe;
    return probe;
}

void probe_fetch(struct probe *probe, const char *topic, const struct probe_order *order, probed_fn *done, void *arg) {
    struct request *request = memory_zeroed(sizeof *request + order->count * sizeof *request->offsets);
    *request = (struct request){.topic = text_copy(topic),
                                .order = *order,
                                .done = done,
                                .arg = arg,
                                .collecting = order->count > 0,
                                .records = (struct record **)memory_zeroed(order->count * sizeof(struct record *))};
    for (size_t i = 0; i < order->count; i++)
        request->offsets[i] = order->offsets[i];
    request->order.offsets = request->offsets;
    error_set(&request->err, ERROR_TRANSIENT, "could not fetch a record of %s again", topic);
    DL_APPEND(probe->waiting, request);
    uv_idle_start(&probe->starter, start_batch);
}

void probe_count(struct probe *probe, const char *topic, void (*done)(void *arg, int partitions), void *arg) {
    struct request *request = memory_zeroed(sizeof *request);
    *request = (struct request){.topic = text_copy(topic), .counted = done, .arg = arg};
    DL_APPEND(probe->waiting, request);
    uv_idle_start(&probe->starter, start_batch);
}

static void do_nothing(void *arg) {}

static void on_starter_closed(uv_handle_t *starter) {
    struct probe *probe = starter->data;
    threads_run(probe->threads, disconnect, do_nothing, probe);
    threads_close(probe->threads, free, probe);
}

void probe_close(struct probe *probe) {
    probe->closed = true;
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "the worker is stopping");
    struct request *lists[] = {probe->batch, probe->waiting}, *request;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        DL_FOREACH (lists[i], request)
            fail(request, &why);
    free_requests(probe->waiting);
    probe->waiting = NULL;
    uv_close((uv_handle_t *)&probe->starter, on_starter_closed);
}
