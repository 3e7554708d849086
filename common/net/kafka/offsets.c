#include "common/net/kafka/offsets.h"

#include "common/base/memory.h"

#define WAIT_MS 2000

static rd_kafka_topic_partition_list_t *list_partitions(const char *topic, int count, int64_t offset) {
    rd_kafka_topic_partition_list_t *list = rd_kafka_topic_partition_list_new(count);
    for (int i = 0; i < count; i++)
        rd_kafka_topic_partition_list_add(list, topic, i)->offset = offset;
    return list;
}

/* Given as timestamps, OFFSET_BEGINNING and OFFSET_END ask for a partition's edges, in one request to each broker. */
static int find_edge(rd_kafka_t *kafka, const char *topic, bool end, struct offset_span *spans, int count,
                     struct error *err) {
    rd_kafka_topic_partition_list_t *list =
        list_partitions(topic, count, end ? RD_KAFKA_OFFSET_END : RD_KAFKA_OFFSET_BEGINNING);
    rd_kafka_resp_err_t code = rd_kafka_offsets_for_times(kafka, list, WAIT_MS);
    for (int i = 0; !code && i < count; i++) {
        const rd_kafka_topic_partition_t *found = &list->elems[i];
        code = found->err || found->offset >= 0 ? found->err : RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE;
        *(end ? &spans[found->partition].end : &spans[found->partition].first) = found->offset;
    }
    rd_kafka_topic_partition_list_destroy(list);
    return code ? error_set(err, ERROR_TRANSIENT, "the offsets of %s: %s", topic, rd_kafka_err2str(code)) : 0;
}

static struct offset_span *find_spans(rd_kafka_t *kafka, const char *topic, int count, struct error *err) {
    struct offset_span *spans = memory_zeroed((size_t)count * sizeof *spans);
    if (find_edge(kafka, topic, false, spans, count, err) == 0 && find_edge(kafka, topic, true, spans, count, err) == 0)
        return spans;
    free(spans);
    return NULL;
}

struct offset_span *offsets_spans(rd_kafka_t *kafka, const char *topic, int *count, const atomic_bool *abandoned,
                                  struct error *err) {
    *count = topics_count_partitions(kafka, topic, abandoned, err);
    return *count < 0 ? NULL : find_spans(kafka, topic, *count, err);
}

static rd_kafka_resp_err_t take_committed(rd_kafka_event_t *event, int64_t *committed, int count) {
    if (!event || rd_kafka_event_error(event))
        return event ? rd_kafka_event_error(event) : RD_KAFKA_RESP_ERR__TIMED_OUT;
    size_t groups;
    const rd_kafka_group_result_t **results =
        rd_kafka_ListConsumerGroupOffsets_result_groups(rd_kafka_event_ListConsumerGroupOffsets_result(event), &groups);
    if (!groups || rd_kafka_group_result_error(results[0]))
        return groups ? rd_kafka_error_code(rd_kafka_group_result_error(results[0])) : RD_KAFKA_RESP_ERR__BAD_MSG;
    const rd_kafka_topic_partition_list_t *list = rd_kafka_group_result_partitions(results[0]);
    for (int i = 0; list && i < list->cnt; i++) {
        const rd_kafka_topic_partition_t *found = &list->elems[i];
        if (found->err)
            return found->err;
        if (found->partition >= 0 && found->partition < count)
            committed[found->partition] = found->offset;
    }
    return RD_KAFKA_RESP_ERR_NO_ERROR;
}

static int find_committed(rd_kafka_t *kafka, const char *group, const char *topic, int64_t *committed, int count,
                          struct error *err) {
    rd_kafka_topic_partition_list_t *list = list_partitions(topic, count, RD_KAFKA_OFFSET_INVALID);
    rd_kafka_ListConsumerGroupOffsets_t *request = rd_kafka_ListConsumerGroupOffsets_new(group, list);
    rd_kafka_AdminOptions_t *options = rd_kafka_AdminOptions_new(kafka, RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS);
    rd_kafka_AdminOptions_set_request_timeout(options, WAIT_MS, NULL, 0);
    rd_kafka_queue_t *queue = rd_kafka_queue_new(kafka);
    rd_kafka_ListConsumerGroupOffsets(kafka, &request, 1, options, queue);
    rd_kafka_event_t *event = rd_kafka_queue_poll(queue, 2 * WAIT_MS);
    rd_kafka_resp_err_t code = take_committed(event, committed, count);
    rd_kafka_event_destroy(event);
    rd_kafka_queue_destroy(queue);
    rd_kafka_AdminOptions_destroy(options);
    rd_kafka_ListConsumerGroupOffsets_destroy(request);
    rd_kafka_topic_partition_list_destroy(list);
    return code ? error_set(err, ERROR_TRANSIENT, "the offsets of the group %s: %s", group, rd_kafka_err2str(code)) : 0;
}

struct offset_span *offsets_unread(rd_kafka_t *kafka, const char *group, const char *topic, int *count,
                                   const atomic_bool *abandoned, struct error *err) {
    *count = topics_count_partitions(kafka, topic, abandoned, err);
    if (*count < 0)
        return NULL;
    /* The commits are read before the ends. One that lies past its end is then from an earlier log, not just newer. */
    int64_t *committed = memory_zeroed((size_t)*count * sizeof *committed);
    struct offset_span *spans =
        find_committed(kafka, group, topic, committed, *count, err) < 0 ? NULL : find_spans(kafka, topic, *count, err);
    for (int i = 0; spans && i < *count; i++)
        if (committed[i] > spans[i].first && committed[i] <= spans[i].end)
            spans[i].first = committed[i];
    free(committed);
    return spans;
}
