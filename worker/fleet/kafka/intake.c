#include "worker/fleet/kafka/intake.h"

#include <assert.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/outages.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/log.h"
#include "common/net/kafka/topics.h"

#define EVENTS_PER_TURN 256
#define REBALANCE_MAX_MS 8000 /* A rebalance waits up to the session timeout for a member that has died. */
#define COUNT_INTERVAL_MS 2000
#define HAS_QUEUE_BACKOFF 0x02020000 /* The first librdkafka with fetch.queue.backoff.ms. */

/* An amount of records in librdkafka's queue. */
struct queued {
    int64_t records, value_bytes;
};

/* How many partitions a topic has. */
struct topic_size {
    struct intake *intake;
    int partitions; /* 0 until it is known. */
    bool asking;
    int64_t ask_at_ms;
};

/* One assigned partition. */
struct reading {
    bool fetching;      /* It has given a record or its end. A seek fails until then. */
    int64_t restart_at; /* The offset to restart from, or -1. It stays set until a record arrives after the seek. */
    bool sought;        /* librdkafka has been told to seek to restart_at, and no pause has undone the seek. */
};

struct intake {
    uv_loop_t *loop;
    const struct settings *settings;
    const char *namespace;
    read_up_to_fn *read_up_to;
    char *topics[2]; /* Jobs, then control. */
    struct topic_size sizes[2];
    struct backlog *backlog;
    rd_kafka_t *kafka;
    rd_kafka_queue_t *queue;
    struct kafka_watch *watch;
    struct probe *anchor_probe, *record_probe;
    rd_kafka_topic_partition_list_t *assignment;
    struct reading *readings; /* One for each partition of `assignment`. */
    bool joined, leaving;
    bool restarted;                   /* A partition has gone back to a lower offset. */
    struct queued queue_limit, burst; /* The burst is what has come since the queue was last empty. */
    struct record_place burst_end;
    struct error fault;
    int64_t revoked_at_ms; /* 0 while it has an assignment. */
};

static bool is_control(const struct intake *intake, const char *topic) {
    return strcmp(topic, intake->topics[1]) == 0;
}

static void forget_assignment(struct intake *intake) {
    if (intake->assignment)
        rd_kafka_topic_partition_list_destroy(intake->assignment);
    intake->assignment = NULL;
    free(intake->readings);
    intake->readings = NULL;
    intake->burst = (struct queued){0};
}

static struct reading *reading_of(const struct intake *intake, bool control, int32_t partition) {
    const rd_kafka_topic_partition_t *found =
        intake->assignment ? rd_kafka_topic_partition_list_find(intake->assignment, intake->topics[control], partition)
                           : NULL;
    return found ? &intake->readings[found - intake->assignment->elems] : NULL;
}

static rd_kafka_topic_partition_list_t *only(const struct intake *intake, bool control, int32_t partition) {
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(1);
    rd_kafka_topic_partition_list_add(list, intake->topics[control], partition);
    return list;
}

/* librdkafka drops at once what it has fetched of the partition. */
static void seek(struct intake *intake, bool control, int32_t partition, int64_t offset) {
    rd_kafka_topic_partition_list_t *list = only(intake, control, partition);
    list->elems[0].offset = offset;
    rd_kafka_error_destroy(rd_kafka_seek_partitions(intake->kafka, list, 0));
    rd_kafka_topic_partition_list_destroy(list);
    intake->burst = (struct queued){0};
}

/* Whether to use this record or end-of-partition event. False if it was fetched before a pending restart, in which case
 * this function seeks to the restart offset. */
static bool is_current(struct intake *intake, const rd_kafka_message_t *message) {
    bool control = is_control(intake, rd_kafka_topic_name(message->rkt));
    struct reading *reading = reading_of(intake, control, message->partition);
    if (!reading)
        return true;
    reading->fetching = true;
    if (reading->restart_at >= 0 && !reading->sought) {
        seek(intake, control, message->partition, reading->restart_at);
        reading->sought = true;
        return false;
    }
    reading->restart_at = reading->restart_at >= 0 && message->err ? message->offset : -1;
    return true;
}

static void assign(struct intake *intake, rd_kafka_topic_partition_list_t *partitions) {
    rd_kafka_assign(intake->kafka, partitions);
    intake->assignment = rd_kafka_topic_partition_list_copy(partitions);
    intake->readings = memory_zeroed((size_t)partitions->cnt * sizeof *intake->readings);
    for (int i = 0; i < partitions->cnt; i++)
        intake->readings[i].restart_at = -1;
    intake->joined = true;
    intake->revoked_at_ms = 0;
    for (int i = 0; i < partitions->cnt; i++)
        backlog_assign(intake->backlog, is_control(intake, partitions->elems[i].topic), partitions->elems[i].partition);
    log_info("assigned", "{sssi}", "namespace", intake->namespace, "partitions", partitions->cnt);
}

static void on_rebalance(rd_kafka_t *kafka, rd_kafka_resp_err_t kind, rd_kafka_topic_partition_list_t *partitions,
                         void *opaque) {
    struct intake *intake = opaque;
    forget_assignment(intake);
    if (kind == RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS && intake->backlog) {
        assign(intake, partitions);
        return;
    }
    if (intake->backlog)
        backlog_revoke_all(intake->backlog);
    intake->revoked_at_ms = clock_steady_ms();
    rd_kafka_assign(kafka, NULL);
}

static void receive(struct intake *intake, const rd_kafka_message_t *message) {
    struct record record = {.place = {.control = is_control(intake, rd_kafka_topic_name(message->rkt)),
                                      .partition = message->partition,
                                      .offset = message->offset,
                                      .time_ms = rd_kafka_message_timestamp(message, NULL)}};
    struct header *headers = kafka_read_message(message, &record.message);
    intake->burst.records++;
    intake->burst.value_bytes += (int64_t)message->len;
    intake->burst_end = record.place;
    if (intake->read_up_to)
        intake->read_up_to(intake->topics[record.place.control], message->partition, message->offset + 1);
    backlog_receive(intake->backlog, &record);
    free(headers);
}

static void log_failure(const rd_kafka_message_t *message) {
    const char *text = rd_kafka_message_errstr(message);
    outages_count("kafka");
    log_warn("dependency_error", "{ssso}", "dependency", "kafka", "error", value_text(text, strlen(text)));
}

static void subscribe(const struct intake *intake) {
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(2);
    for (size_t i = 0; i < COUNT_OF(intake->topics); i++)
        rd_kafka_topic_partition_list_add(list, intake->topics[i], RD_KAFKA_PARTITION_UA);
    rd_kafka_subscribe(intake->kafka, list);
    rd_kafka_topic_partition_list_destroy(list);
}

/* Subscribing again starts a rebalance, so only the reader of the topic's first partition does it. */
static void on_counted(void *arg, int partitions) {
    struct topic_size *size = arg;
    struct intake *intake = size->intake;
    const char *topic = intake->topics[size - intake->sizes];
    size->asking = false;
    if (partitions < 1 || partitions == size->partitions)
        return;
    log_debug("partitions_counted", "{sssi}", "topic", topic, "partitions", partitions);
    if (size->partitions && partitions > size->partitions && !intake->leaving && intake->assignment &&
        rd_kafka_topic_partition_list_find(intake->assignment, topic, 0)) {
        log_info("partitions_added", "{sssi}", "topic", topic, "partitions", partitions);
        subscribe(intake);
    }
    size->partitions = partitions;
}

/* Polls the topics' partition counts. The consumer would notice new partitions only at its next metadata refresh.
 * Refreshes must stay rare, since a refresh that finds a topic deleted revokes the jobs that were read from that
 * topic. */
static void count_partitions(struct intake *intake) {
    for (size_t i = 0; i < COUNT_OF(intake->sizes); i++) {
        struct topic_size *size = &intake->sizes[i];
        if (size->asking || clock_steady_ms() < size->ask_at_ms)
            continue;
        size->intake = intake;
        size->asking = true;
        size->ask_at_ms = clock_steady_ms() + COUNT_INTERVAL_MS;
        probe_count(intake->anchor_probe, intake->topics[i], on_counted, size);
    }
}

/* An older librdkafka that has found its queue full sleeps for up to a second. A seek to where it is wakes it. */
static void end_burst(struct intake *intake) {
    const struct record_place *end = &intake->burst_end;
    bool may_have_filled = intake->burst.records >= intake->queue_limit.records ||
                           intake->burst.value_bytes >= intake->queue_limit.value_bytes;
    intake->burst = (struct queued){0};
    if (may_have_filled && rd_kafka_version() < HAS_QUEUE_BACKOFF && !intake->leaving)
        seek(intake, end->control, end->partition, end->offset + 1);
}

static void take_message(struct intake *intake, const rd_kafka_message_t *message) {
    if (message->err && message->err != RD_KAFKA_RESP_ERR__PARTITION_EOF)
        log_failure(message);
    else if (!is_current(intake, message))
        return;
    else if (message->err)
        backlog_reach_end(intake->backlog, is_control(intake, rd_kafka_topic_name(message->rkt)), message->partition,
                          message->offset);
    else
        receive(intake, message);
}

static bool serve(void *arg) {
    struct intake *intake = arg;
    if (intake->backlog && !intake->leaving && !intake->settings->embedded)
        count_partitions(intake);
    for (int i = 0; i < EVENTS_PER_TURN; i++) {
        rd_kafka_message_t *message = rd_kafka_consumer_poll(intake->kafka, 0);
        if (!message && rd_kafka_queue_length(intake->queue) > 0) /* The poll ran a callback, and more is queued. */
            return true;
        if (!message) {
            end_burst(intake);
            return false;
        }
        take_message(intake, message);
        rd_kafka_message_destroy(message);
    }
    return true;
}

/* Sets the options on which the fleet's guarantees depend, so these win over -X. */
static int configure(rd_kafka_conf_t *conf, struct intake *intake, struct error *err) {
    scoped_text char *group = text_format("%s.workers", intake->namespace);
    rd_kafka_conf_set(conf, "group.id", group, NULL, 0);
    rd_kafka_conf_set(conf, "enable.auto.offset.store", "false", NULL, 0);
    rd_kafka_conf_set(conf, "enable.auto.commit", intake->settings->embedded ? "false" : "true", NULL, 0);
    rd_kafka_conf_set(conf, "auto.offset.reset", "earliest", NULL, 0);
    rd_kafka_conf_set(conf, "enable.partition.eof", "true", NULL, 0);
    rd_kafka_conf_set(conf, "auto.commit.interval.ms", "500", NULL, 0);
    rd_kafka_conf_set_rebalance_cb(conf, on_rebalance);
    rd_kafka_conf_set_opaque(conf, intake);
    intake->queue_limit = (struct queued){kafka_get_number(conf, "queued.min.messages"),
                                          kafka_get_number(conf, "queued.max.messages.kbytes") * 1000};
    char strategy[128] = "";
    rd_kafka_conf_get(conf, "partition.assignment.strategy", strategy, &(size_t){sizeof strategy});
    if (strstr(strategy, "cooperative"))
        return error_set(err, ERROR_INVALID, "-X partition.assignment.strategy: only eager strategies are supported");
    return 0;
}

struct intake *intake_open(uv_loop_t *loop, const struct settings *settings, const char *namespace,
                           read_up_to_fn *read_up_to, struct error *err) {
    struct intake *intake = memory_zeroed(sizeof *intake);
    *intake = (struct intake){.loop = loop, .settings = settings, .namespace = namespace, .read_up_to = read_up_to};
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_CONSUMER, err);
    if (conf && !settings->embedded) /* Empty fetches are much of what an idle worker costs. */
        kafka_prefer(conf, settings, "fetch.wait.max.ms", "250");
    if (conf && configure(conf, intake, err) < 0)
        rd_kafka_conf_destroy(conf);
    else if (conf)
        intake->kafka = kafka_open(RD_KAFKA_CONSUMER, conf, err);
    if (!intake->kafka) {
        free(intake);
        return NULL;
    }
    intake->topics[0] = text_format("%s.jobs", namespace);
    intake->topics[1] = text_format("%s.control", namespace);
    intake->anchor_probe = probe_open(loop, settings, 16 * KIB);
    intake->record_probe = probe_open(loop, settings, 256 * KIB);
    rd_kafka_poll_set_consumer(intake->kafka);
    intake->queue = rd_kafka_queue_get_consumer(intake->kafka);
    intake->watch = kafka_watch_open(loop, intake->queue, serve, intake);
    return intake;
}

void intake_join(struct intake *intake, struct backlog *backlog) {
    intake->backlog = backlog;
    backlog_set_intake(backlog, intake);
    if (!intake->settings->embedded) {
        count_partitions(intake);
        subscribe(intake);
        return;
    }
    /* The in-process broker takes seconds to form a group. */
    static const atomic_bool never = false;
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(2);
    for (size_t i = 0; i < COUNT_OF(intake->topics); i++) {
        /* librdkafka would look up an assigned topic only at its next scan, up to a second later. */
        topics_count_partitions(intake->kafka, intake->topics[i], &never, &(struct error){0});
        for (int32_t partition = 0; partition < intake->settings->partitions; partition++)
            rd_kafka_topic_partition_list_add(list, intake->topics[i], partition)->offset = 0;
    }
    assign(intake, list);
    rd_kafka_topic_partition_list_destroy(list);
}

bool intake_has_joined(const struct intake *intake) {
    return intake->joined;
}

bool intake_is_in_group(const struct intake *intake) {
    return intake->joined && (!intake->revoked_at_ms || clock_steady_ms() - intake->revoked_at_ms < REBALANCE_MAX_MS);
}

void intake_pause(struct intake *intake, bool control, int32_t partition, bool paused) {
    struct reading *reading = reading_of(intake, control, partition);
    if (reading) /* librdkafka resumes after the last record that it gave, whatever seek came since. */
        reading->sought = false;
    rd_kafka_topic_partition_list_t *list = only(intake, control, partition);
    (paused ? rd_kafka_pause_partitions : rd_kafka_resume_partitions)(intake->kafka, list);
    rd_kafka_topic_partition_list_destroy(list);
}

void intake_commit(struct intake *intake, bool control, int32_t partition, int64_t offset) {
    rd_kafka_topic_partition_list_t *list = only(intake, control, partition);
    list->elems[0].offset = offset;
    rd_kafka_offsets_store(intake->kafka, list); /* Sent within the commit interval, and on revoke. */
    if (intake->restarted) /* librdkafka never sends a stored offset that is below the last one that it committed. */
        rd_kafka_commit(intake->kafka, list, true);
    rd_kafka_topic_partition_list_destroy(list);
}

/* Restarts with a seek rather than a new assignment. librdkafka aborts if an assignment comes while it is still
 * stopping the previous one. It also lets a late reply with the committed offset override the assigned offset. */
void intake_restart(struct intake *intake, bool control, int32_t partition, int64_t offset) {
    struct reading *reading = reading_of(intake, control, partition);
    assert(reading);
    reading->restart_at = offset;
    reading->sought = reading->fetching;
    if (reading->sought)
        seek(intake, control, partition, offset);
    intake->restarted = true;
    intake->burst = (struct queued){0};
    intake_commit(intake, control, partition, offset);
}

void intake_probe(struct intake *intake, bool control, const struct probe_order *order, probed_fn *done, void *arg) {
    probe_fetch(order->count ? intake->record_probe : intake->anchor_probe, intake->topics[control], order, done, arg);
}

bool intake_has_more(struct intake *intake, const struct record_place *place) {
    int64_t low, high; /* The watermarks that librdkafka cached from its last fetch. */
    return !rd_kafka_get_watermark_offsets(intake->kafka, intake->topics[place->control], place->partition, &low,
                                           &high) &&
           high > place->offset + 1;
}

const struct error *intake_fault(struct intake *intake) {
    char reason[400];
    if (!intake->fault.kind && rd_kafka_fatal_error(intake->kafka, reason, sizeof reason)) {
        kafka_log_scrub(reason);
        error_set(&intake->fault, ERROR_SYSTEM, "the Kafka consumer of %s has failed for good: %s", intake->namespace,
                  reason);
    }
    return intake->fault.kind ? &intake->fault : NULL;
}

void intake_leave(struct intake *intake) {
    if (intake->leaving || intake->settings->embedded || !intake->backlog)
        return;
    intake->leaving = true;
    rd_kafka_error_destroy(rd_kafka_consumer_close_queue(intake->kafka, intake->queue));
}

bool intake_has_left(const struct intake *intake) {
    return !intake->leaving || intake->fault.kind || rd_kafka_consumer_closed(intake->kafka);
}

void intake_close(struct intake *intake) {
    intake->backlog = NULL;
    forget_assignment(intake);
    probe_close(intake->anchor_probe);
    probe_close(intake->record_probe);
    kafka_watch_close(intake->watch);
    rd_kafka_queue_destroy(intake->queue);
    kafka_close(intake->kafka);
    free(intake->topics[0]);
    free(intake->topics[1]);
    free(intake);
}
