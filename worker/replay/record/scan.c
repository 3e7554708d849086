#include "worker/replay/record/scan.h"

#include "common/base/clock.h"
#include "common/net/kafka/topics.h"

#define POLL_MS 100

int scan_open(struct scan *scan, const struct settings *settings, int64_t wait_ms, struct error *err) {
    static const char *const fixed[][2] = {{"group.id", NULL},
                                           {"auto.offset.reset", "earliest"},
                                           {"enable.partition.eof", "true"},
                                           {"fetch.wait.max.ms", "5"}};
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_CONSUMER, err);
    for (size_t i = 0; conf && i < sizeof fixed / sizeof *fixed; i++)
        (void)rd_kafka_conf_set(conf, fixed[i][0], fixed[i][1], NULL, 0);
    *scan = (struct scan){conf ? kafka_open(RD_KAFKA_CONSUMER, conf, err) : NULL, wait_ms};
    return scan->kafka ? 0 : -1;
}

static int count_partitions(struct scan *scan, const char *topic, struct error *err) {
    static const atomic_bool never;
    for (int64_t deadline_ms = clock_steady_ms() + scan->wait_ms;; rd_kafka_poll(scan->kafka, POLL_MS)) {
        int count = topics_count_partitions(scan->kafka, topic, &never, err);
        if (count >= 0 || err->kind != ERROR_TRANSIENT || clock_steady_ms() >= deadline_ms)
            return count;
    }
}

/* Each partition's first offset at that time, which may be RD_KAFKA_OFFSET_END; negative if there is none. */
static rd_kafka_topic_partition_list_t *find_offsets(struct scan *scan, const char *topic, int count, int64_t at_ms,
                                                     struct error *err) {
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(count);
    for (int i = 0; i < count; i++)
        rd_kafka_topic_partition_list_add(list, topic, i)->offset = at_ms;
    rd_kafka_resp_err_t code = rd_kafka_offsets_for_times(scan->kafka, list, (int)scan->wait_ms);
    for (int i = 0; i < count && !code; i++)
        code = list->elems[i].err;
    if (!code)
        return list;
    rd_kafka_topic_partition_list_destroy(list);
    error_set(err, ERROR_TRANSIENT, "find the offsets of %s: %s", topic, rd_kafka_err2str(code));
    return NULL;
}

static int read_partition(struct scan *scan, rd_kafka_topic_t *topic, int partition, int64_t start, int64_t end,
                          scanned_fn *scanned, void *arg, struct error *err) {
    if (rd_kafka_consume_start(topic, partition, start) < 0)
        return error_set(err, ERROR_SYSTEM, "%s", rd_kafka_err2str(rd_kafka_last_error()));
    rd_kafka_resp_err_t last_error = RD_KAFKA_RESP_ERR__TIMED_OUT;
    for (int64_t heard_ms = clock_steady_ms(); start < end && clock_steady_ms() - heard_ms < scan->wait_ms;) {
        rd_kafka_message_t *record = rd_kafka_consume(topic, partition, POLL_MS);
        if (!record)
            continue;
        if (record->err == RD_KAFKA_RESP_ERR__PARTITION_EOF) {
            start = end;
        } else if (record->err) {
            last_error = record->err;
        } else {
            if (record->offset < end)
                scanned(arg, record);
            start = record->offset + 1;
            heard_ms = clock_steady_ms();
        }
        rd_kafka_message_destroy(record);
    }
    rd_kafka_consume_stop(topic, partition);
    return start < end ? error_set(err, ERROR_TRANSIENT, "%s", rd_kafka_err2str(last_error)) : 0;
}

int scan_topic(struct scan *scan, const char *topic, int64_t since_ms, scanned_fn *scanned, void *arg,
               struct error *err) {
    int count = count_partitions(scan, topic, err);
    rd_kafka_topic_partition_list_t *ends =
        count < 0 ? NULL : find_offsets(scan, topic, count, RD_KAFKA_OFFSET_END, err);
    rd_kafka_topic_partition_list_t *starts =
        ends ? find_offsets(scan, topic, count, since_ms > 0 ? since_ms : RD_KAFKA_OFFSET_BEGINNING, err) : NULL;
    rd_kafka_topic_t *handle = starts ? rd_kafka_topic_new(scan->kafka, topic, NULL) : NULL;
    int status = handle ? 0 : starts ? error_set(err, ERROR_INVALID, "%s cannot be read", topic) : -1;
    for (int i = 0; i < count && status == 0; i++) {
        int64_t start = starts->elems[i].offset, end = ends->elems[i].offset;
        if (start >= 0 && start < end && read_partition(scan, handle, i, start, end, scanned, arg, err) < 0)
            status = error_wrap(err, "read partition %d of %s", i, topic);
    }
    if (handle)
        rd_kafka_topic_destroy(handle);
    if (starts)
        rd_kafka_topic_partition_list_destroy(starts);
    if (ends)
        rd_kafka_topic_partition_list_destroy(ends);
    return status;
}

void scan_close(struct scan *scan) {
    if (scan->kafka)
        kafka_close(scan->kafka);
    scan->kafka = NULL;
}
