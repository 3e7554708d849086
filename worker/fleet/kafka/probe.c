#include "worker/fleet/kafka/probe.h"

#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/kafka.h"
#include "common/net/topics.h"
#include "worker/offload/threads.h"

#define BATCH_TIMEOUT_MS 2000
#define POLL_MS 20 /* How soon it notices that it has been closed. */

struct request {
    char *topic;
    int32_t partition;
    int64_t offset;
    probed_fn *done;
    void *arg;
    struct request *prev, *next;

    /* The thread's, until the batch ends. */
    rd_kafka_topic_t *fetching; /* NULL unless its fetch has been started and not stopped. */
    char fingerprint[FINGERPRINT_SIZE];
    struct error err;
};

struct probe {
    const struct settings *settings;
    struct threads *threads;
    const atomic_bool *stopping;
    uv_idle_t starter; /* Lets the requests of one turn of the loop share a batch. */
    struct request *waiting, *batch;
    bool closed;

    /* The thread's. */
    rd_kafka_conf_t *conf; /* For the next client, made on the loop. */
    rd_kafka_t *kafka;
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

static void start_fetch(struct probe *probe, struct request *request, rd_kafka_queue_t *queue) {
    struct error ignored;
    struct topic *topic = find_topic(probe, request->topic);
    /* librdkafka would look up the partition's leader only at its next scan, up to a second later. */
    if (topic->partitions >= 0 && request->partition >= topic->partitions)
        topic->partitions = topics_count_partitions(probe->kafka, request->topic, probe->stopping, &ignored);
    if (request->partition < topic->partitions &&
        rd_kafka_consume_start_queue(topic->handle, request->partition, request->offset, queue) == 0)
        request->fetching = topic->handle;
}

static void stop_fetch(struct request *request) {
    if (request->fetching)
        rd_kafka_consume_stop(request->fetching, request->partition);
    request->fetching = NULL;
}

/* The fetch gave something other than the record. `passed` says that it went beyond its offset. */
static void explain_absence(const struct probe *probe, struct request *request, bool passed) {
    int64_t low, high;
    if (rd_kafka_query_watermark_offsets(probe->kafka, request->topic, request->partition, &low, &high,
                                         BATCH_TIMEOUT_MS))
        return;
    if (request->offset < low)
        error_set(&request->err, ERROR_GONE, "retention has removed the record");
    else if (request->offset >= high || passed)
        request->err.kind = 0;
}

static void take_message(const struct probe *probe, struct request *request, const rd_kafka_message_t *message) {
    stop_fetch(request);
    if (message->err || message->offset != request->offset) {
        bool has_offset = !message->err || message->err == RD_KAFKA_RESP_ERR__PARTITION_EOF;
        explain_absence(probe, request, has_offset && message->offset > request->offset);
        return;
    }
    struct record record = {.place.time_ms = rd_kafka_message_timestamp(message, NULL)};
    struct header *headers = kafka_read_message(message, &record.message);
    record_fingerprint(request->fingerprint, &record);
    free(headers);
    request->err.kind = 0;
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
    rd_kafka_queue_t *queue = rd_kafka_queue_new(probe->kafka);
    DL_FOREACH (probe->batch, request)
        start_fetch(probe, request, queue);
    int64_t deadline_ms = clock_steady_ms() + BATCH_TIMEOUT_MS;
    while (is_fetching(probe) && !*probe->stopping && clock_steady_ms() < deadline_ms) {
        rd_kafka_message_t *message = rd_kafka_consume_queue(queue, POLL_MS);
        if (!message)
            continue;
        DL_FOREACH (probe->batch, request)
            if (request->fetching && request->fetching == message->rkt && request->partition == message->partition)
                take_message(probe, request, message);
        rd_kafka_message_destroy(message);
    }
    bool failed = false;
    DL_FOREACH (probe->batch, request) {
        stop_fetch(request);
        failed |= request->err.kind == ERROR_TRANSIENT;
    }
    rd_kafka_queue_destroy(queue);
    if (failed) /* What the client remembers of a deleted topic can keep it from finding the new one. */
        disconnect(probe);
}

static void free_requests(struct request *requests) {
    struct request *request, *next;
    DL_FOREACH_SAFE (requests, request, next) {
        free(request->topic);
        free(request);
    }
}

static void start_batch(uv_idle_t *starter);

static void on_batch_fetched(void *arg) {
    struct probe *probe = arg;
    struct request *request;
    DL_FOREACH (probe->closed ? NULL : probe->batch, request)
        request->done(request->arg, request->fingerprint, request->err.kind ? &request->err : NULL);
    free_requests(probe->batch);
    probe->batch = NULL;
    if (probe->waiting)
        uv_idle_start(&probe->starter, start_batch);
}

/* These win over -X, which is meant for the group's consumer. */
static rd_kafka_conf_t *configure(const struct settings *settings) {
    static const char *const options[][2] = {
        {"group.id", ""},
        {"enable.auto.commit", "false"},
        {"auto.offset.reset", "error"},
        {"enable.partition.eof", "true"},
        {"isolation.level", "read_uncommitted"},
        {"fetch.min.bytes", "1"},
        {"fetch.wait.max.ms", "1"},
        {"max.partition.fetch.bytes", "16384"}, /* A larger batch still comes whole. */
    };
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_CONSUMER, &(struct error){0});
    for (size_t i = 0; conf && i < COUNT_OF(options); i++)
        (void)rd_kafka_conf_set(conf, options[i][0], options[i][1], NULL, 0);
    if (conf)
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
        probe->conf = configure(probe->settings);
    threads_run(probe->threads, fetch_batch, on_batch_fetched, probe);
}

struct probe *probe_open(uv_loop_t *loop, const struct settings *settings) {
    struct probe *probe = memory_zeroed(sizeof *probe);
    *probe = (struct probe){.settings = settings, .threads = threads_open(loop, 1)};
    probe->stopping = threads_stopping(probe->threads);
    uv_idle_init(loop, &probe->starter);
    probe->starter.data = probe;
    return probe;
}

void probe_fetch(struct probe *probe, const char *topic, int32_t partition, int64_t offset, probed_fn *done,
                 void *arg) {
    struct request *request = memory_zeroed(sizeof *request);
    *request =
        (struct request){.topic = text_copy(topic), .partition = partition, .offset = offset, .done = done, .arg = arg};
    error_set(&request->err, ERROR_TRANSIENT, "could not fetch a record of %s again, to check that it is still there",
              topic);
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
            request->done(request->arg, NULL, &why);
    free_requests(probe->waiting);
    probe->waiting = NULL;
    uv_close((uv_handle_t *)&probe->starter, on_starter_closed);
}
