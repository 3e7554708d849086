#include "common/net/kafka/topics.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"

#define FIRST_WAIT_MS 250
#define LAST_WAIT_MS 2000
#define CREATE_TIMEOUT_MS 10000
#define SPREAD_TIMEOUT_MS 3000 /* For a new topic to appear in the brokers' metadata. */
#define SPREAD_POLL_US 20000

const char *const topic_suffixes[TOPIC_SUFFIXES] = {"jobs", "control", "replies", "dead", "audit"};

static int read_count(const rd_kafka_metadata_t *metadata, const char *topic, struct error *err) {
    rd_kafka_resp_err_t code = metadata->topic_cnt ? metadata->topics[0].err : RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    if (code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART)
        return error_set(err, ERROR_GONE, "the topic %s does not exist", topic);
    if (code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED || code == RD_KAFKA_RESP_ERR_TOPIC_EXCEPTION)
        return error_set(err, ERROR_INVALID, "topic %s: %s", topic, rd_kafka_err2str(code));
    if (code || metadata->topics[0].partition_cnt < 1)
        return error_set(err, ERROR_TRANSIENT, "the topic %s is not ready: %s", topic, rd_kafka_err2str(code));
    return metadata->topics[0].partition_cnt;
}

int topics_count_partitions(rd_kafka_t *kafka, const char *topic, const atomic_bool *abandoned, struct error *err) {
    rd_kafka_topic_t *handle = rd_kafka_topic_new(kafka, topic, NULL);
    if (!handle)
        return error_set(err, ERROR_INVALID, "topic %s: %s", topic, rd_kafka_err2str(rd_kafka_last_error()));
    const rd_kafka_metadata_t *metadata = NULL;
    rd_kafka_resp_err_t code = RD_KAFKA_RESP_ERR__TIMED_OUT;
    /* Short waits first, so that abandoning is quick; then long enough for a distant broker. */
    for (int wait_ms = FIRST_WAIT_MS; code && wait_ms <= LAST_WAIT_MS && !*abandoned; wait_ms *= 2)
        code = rd_kafka_metadata(kafka, 0, handle, &metadata, wait_ms);
    rd_kafka_topic_destroy(handle);
    if (code)
        return error_set(err, ERROR_TRANSIENT, "no Kafka broker answers (%s)", rd_kafka_err2str(code));
    int count = read_count(metadata, topic, err);
    rd_kafka_metadata_destroy(metadata);
    return count;
}

static int read_creation(rd_kafka_event_t *event, struct error *err) {
    if (!event)
        return error_set(err, ERROR_TRANSIENT, "the brokers did not answer");
    if (rd_kafka_event_error(event))
        return error_set(err, ERROR_TRANSIENT, "%s", rd_kafka_event_error_string(event));
    size_t count;
    const rd_kafka_topic_result_t **results =
        rd_kafka_CreateTopics_result_topics(rd_kafka_event_CreateTopics_result(event), &count);
    rd_kafka_resp_err_t code = count ? rd_kafka_topic_result_error(results[0]) : RD_KAFKA_RESP_ERR_NO_ERROR;
    if (!code || code == RD_KAFKA_RESP_ERR_TOPIC_ALREADY_EXISTS)
        return 0;
    const char *reason = rd_kafka_topic_result_error_string(results[0]);
    return error_set(err, ERROR_TRANSIENT, "%s", reason ? reason : rd_kafka_err2str(code));
}

/* The control, replies and audit topics get fewer partitions, because each one adds to the broker's work. Each fetch of
 * jobs also names every control partition, each client fetches every partition of the replies, and a batch of records
 * is a request for each partition. */
static int partitions_for(const char *name, int wanted) {
    const char *suffix = strrchr(name, '.');
    if (!suffix ||
        (strcmp(suffix, ".control") != 0 && strcmp(suffix, ".replies") != 0 && strcmp(suffix, ".audit") != 0))
        return wanted;
    return MAX(MIN(wanted, 4), wanted / 4);
}

static int create(rd_kafka_t *kafka, const char *name, const struct topics_plan *plan, const atomic_bool *abandoned,
                  struct error *err) {
    char reason[256];
    rd_kafka_NewTopic_t *topic =
        rd_kafka_NewTopic_new(name, partitions_for(name, plan->partitions),
                              plan->replication > 0 ? plan->replication : -1, reason, sizeof reason);
    if (!topic)
        return error_set(err, ERROR_INVALID, "%s", reason);
    rd_kafka_queue_t *queue = rd_kafka_queue_new(kafka);
    rd_kafka_CreateTopics(kafka, &topic, 1, NULL, queue);
    rd_kafka_event_t *event = NULL;
    for (int waited_ms = 0; !event && waited_ms < CREATE_TIMEOUT_MS && !*abandoned; waited_ms += FIRST_WAIT_MS)
        event = rd_kafka_queue_poll(queue, FIRST_WAIT_MS);
    int outcome = read_creation(event, err);
    rd_kafka_event_destroy(event);
    rd_kafka_queue_destroy(queue);
    rd_kafka_NewTopic_destroy(topic);
    return outcome;
}

int topics_ensure(rd_kafka_t *kafka, const struct topics_plan *plan, const atomic_bool *abandoned, struct error *err) {
    bool created = false;
    for (size_t i = 0; i < plan->names.count; i++) {
        const char *name = plan->names.items[i];
        if (topics_count_partitions(kafka, name, abandoned, err) > 0)
            continue;
        if (err->kind != ERROR_GONE)
            return -1;
        if (create(kafka, name, plan, abandoned, err) < 0)
            return error_wrap(err, "the topic %s does not exist, and creating it failed", name);
        created = true;
    }
    int64_t deadline_ms = clock_steady_ms() + SPREAD_TIMEOUT_MS;
    for (size_t i = 0; created && i < plan->names.count; i++) {
        while (topics_count_partitions(kafka, plan->names.items[i], abandoned, err) < 0) {
            if (*abandoned || clock_steady_ms() > deadline_ms) {
                err->kind = ERROR_TRANSIENT;
                return -1;
            }
            usleep(SPREAD_POLL_US);
        }
    }
    return 0;
}
