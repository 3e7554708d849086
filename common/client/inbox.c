#include "common/client/inbox.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/topics.h"

#define OFFSETS_TIMEOUT_MS 5000
#define METADATA_TIMEOUT_MS 1000
#define RECORDS_PER_TURN 256

struct partition {
    int64_t next_offset; /* Kept up to date only on the embedded stack. */
    /* A time later than that of the record at offset 0, or 0 if none is known. If a search by this time ever finds
     * offset 0, the log is a new one. No fetch shows that once the new log has grown past the offset being read. */
    int64_t began_before_ms;
};

struct topic {
    struct inbox *inbox;
    char *name;
    bool read, ready, busy;
    rd_kafka_topic_t *handle;
    struct partition *partitions; /* Those that are being read. */
    int count;
    /* Only the pool thread uses these while busy is set. */
    uv_work_t work;
    int found;
    bool impaired;
    int64_t searched_ms;
    rd_kafka_topic_partition_list_t *ends, *searches;
    struct error err;
    struct topic *prev, *next;
};

struct inbox {
    uv_loop_t *loop;
    const struct inbox_hooks *hooks;
    void *arg;
    bool embedded;
    rd_kafka_t *kafka;
    rd_kafka_queue_t *queue;
    struct kafka_watch *watch;
    struct topic *topics;
    size_t topic_count;
    unsigned holds; /* The owner's, and one for each look-up or callback under way. */
    atomic_bool closed;
};

static void topic_free(struct topic *topic) {
    for (int i = 0; i < topic->count; i++)
        rd_kafka_consume_stop(topic->handle, i);
    if (topic->handle)
        rd_kafka_topic_destroy(topic->handle);
    DL_DELETE(topic->inbox->topics, topic);
    topic->inbox->topic_count--;
    free(topic->partitions);
    free(topic->name);
    free(topic);
}

static void release(struct inbox *inbox) {
    assert(inbox->holds > 0);
    if (--inbox->holds)
        return;
    struct topic *topic, *later;
    DL_FOREACH_SAFE (inbox->topics, topic, later)
        topic_free(topic);
    rd_kafka_queue_destroy(inbox->queue);
    kafka_close(inbox->kafka);
    free(inbox);
}

static struct topic *find(const struct inbox *inbox, const char *name) {
    struct topic *topic = inbox->topics;
    while (topic && strcmp(topic->name, name) != 0)
        topic = topic->next;
    return topic;
}

/* Returns whether the record follows a gap. That means a loss only on the embedded broker, which drops old records
 * and has no transactions or compaction. */
static bool note_record(struct inbox *inbox, const rd_kafka_message_t *record) {
    struct topic *topic = inbox->embedded || !record->offset ? find(inbox, rd_kafka_topic_name(record->rkt)) : NULL;
    if (!topic || record->partition >= topic->count)
        return false;
    struct partition *partition = &topic->partitions[record->partition];
    if (!inbox->embedded) {
        int64_t time_ms = rd_kafka_message_timestamp(record, NULL);
        partition->began_before_ms = time_ms > 0 && time_ms < INT64_MAX ? time_ms + 1 : 0;
        return false;
    }
    bool gap = record->offset > partition->next_offset;
    partition->next_offset = record->offset + 1;
    return gap;
}

static bool means_log_changed(rd_kafka_resp_err_t code) {
#if RD_KAFKA_VERSION >= 0x02010000
    if (code == RD_KAFKA_RESP_ERR__LOG_TRUNCATION)
        return true;
#endif
    return code == RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET || code == RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION ||
           code == RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC || code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
}

static bool serve(void *arg) {
    struct inbox *inbox = arg;
    inbox->holds++;
    rd_kafka_poll(inbox->kafka, 0);
    int count = 0;
    for (rd_kafka_message_t *record;
         count < RECORDS_PER_TURN && !inbox->closed && (record = rd_kafka_consume_queue(inbox->queue, 0)); count++) {
        bool missed = record->err ? means_log_changed(record->err) : note_record(inbox, record);
        if (!record->err)
            inbox->hooks->record(inbox->arg, record);
        rd_kafka_message_destroy(record);
        if (missed && !inbox->closed)
            inbox->hooks->missed(inbox->arg);
    }
    release(inbox);
    return count == RECORDS_PER_TURN;
}

struct inbox *inbox_open(uv_loop_t *loop, const struct settings *settings, const struct inbox_hooks *hooks, void *arg,
                         struct error *err) {
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_CONSUMER, err);
    if (!conf)
        return NULL;
    /* Whatever -X says: a group would need rights of its own, and a silent reset of the offset would hide a loss. */
    (void)rd_kafka_conf_set(conf, "group.id", NULL, NULL, 0);
    (void)rd_kafka_conf_set(conf, "auto.offset.reset", settings->embedded ? "earliest" : "error", NULL, 0);
    if (settings->embedded) /* Fetching must not pause, and the jobs in flight bound what there is to fetch. */
        (void)rd_kafka_conf_set(conf, "queued.max.messages.kbytes", "262144", NULL, 0);
    rd_kafka_t *kafka = kafka_open(RD_KAFKA_CONSUMER, conf, err);
    if (!kafka)
        return NULL;
    struct inbox *inbox = memory_zeroed(sizeof *inbox);
    *inbox = (struct inbox){
        .loop = loop, .hooks = hooks, .arg = arg, .embedded = settings->embedded, .kafka = kafka, .holds = 1};
    inbox->queue = rd_kafka_queue_new(kafka);
    inbox->watch = kafka_watch_open(loop, inbox->queue, serve, inbox);
    return inbox;
}

/* Looks up each partition's end offset now. librdkafka would resolve "from the end" some time after the first job is
 * sent, and so could skip its reply. */
static int resolve_ends(struct topic *topic) {
    topic->ends = rd_kafka_topic_partition_list_new(topic->found);
    for (int i = 0; i < topic->found; i++)
        rd_kafka_topic_partition_list_add(topic->ends, topic->name, i)->offset = RD_KAFKA_OFFSET_END;
    rd_kafka_resp_err_t code = rd_kafka_offsets_for_times(topic->inbox->kafka, topic->ends, OFFSETS_TIMEOUT_MS);
    for (int i = 0; i < topic->ends->cnt && !code; i++) {
        const rd_kafka_topic_partition_t *end = &topic->ends->elems[i];
        code = end->err || end->offset >= 0 ? end->err : RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE;
    }
    if (code)
        return error_set(&topic->err, ERROR_TRANSIENT, "find the end of %s: %s", topic->name, rd_kafka_err2str(code));
    return 0;
}

static void add_search(struct topic *topic, int partition, int64_t time_ms) {
    if (!topic->searches)
        topic->searches = rd_kafka_topic_partition_list_new(1);
    rd_kafka_topic_partition_list_add(topic->searches, topic->name, partition)->offset = time_ms;
}

static void drop_list(rd_kafka_topic_partition_list_t **list) {
    if (*list)
        rd_kafka_topic_partition_list_destroy(*list);
    *list = NULL;
}

static bool lacks_replicas(const struct topic *topic) {
    const rd_kafka_metadata_t *metadata;
    if (rd_kafka_metadata(topic->inbox->kafka, 0, topic->handle, &metadata, METADATA_TIMEOUT_MS))
        return false;
    bool lacks = false;
    for (int i = 0; metadata->topic_cnt && i < metadata->topics[0].partition_cnt; i++)
        lacks |= metadata->topics[0].partitions[i].isr_cnt < metadata->topics[0].partitions[i].replica_cnt;
    rd_kafka_metadata_destroy(metadata);
    return lacks;
}

/* A dead broker first shows as a leader that does not answer, and once Kafka has noticed, as missing replicas. */
static void look_up(uv_work_t *work) {
    struct topic *topic = work->data;
    struct inbox *inbox = topic->inbox;
    topic->found = topics_count_partitions(inbox->kafka, topic->name, &inbox->closed, &topic->err);
    if (topic->found > 0 && topic->read && !topic->ready) {
        if (resolve_ends(topic) < 0)
            topic->found = -1;
        topic->searched_ms = clock_wall_ms();
        for (int i = 0; i < topic->found && !inbox->embedded; i++)
            if (topic->ends->elems[i].offset > 0)
                add_search(topic, topic->ends->elems[i].partition, topic->searched_ms);
    }
    bool whole = topic->found > 0 && topic->found >= topic->count;
    bool unanswered =
        whole && topic->searches && rd_kafka_offsets_for_times(inbox->kafka, topic->searches, OFFSETS_TIMEOUT_MS);
    if (!whole || unanswered)
        drop_list(&topic->searches);
    topic->impaired = whole && topic->ready && !inbox->closed && (unanswered || lacks_replicas(topic));
}

enum search_outcome { SEARCH_NOT_MADE, FIRST_RECORD_OLDER, FIRST_RECORD_NEWER };

static enum search_outcome search_outcome(const struct topic *topic, int partition) {
    const rd_kafka_topic_partition_t *search =
        topic->searches ? rd_kafka_topic_partition_list_find(topic->searches, topic->name, partition) : NULL;
    return !search || search->err ? SEARCH_NOT_MADE : search->offset == 0 ? FIRST_RECORD_NEWER : FIRST_RECORD_OLDER;
}

static bool was_replaced(const struct topic *topic) {
    if (topic->found < 0)
        return topic->err.kind == ERROR_GONE;
    for (int i = 0; i < topic->count; i++)
        if (i >= topic->found || search_outcome(topic, i) == FIRST_RECORD_NEWER)
            return true;
    return false;
}

static int start_reading(struct topic *topic) {
    if (!topic->handle)
        topic->handle = must(rd_kafka_topic_new(topic->inbox->kafka, topic->name, NULL));
    if (topic->found > topic->count)
        topic->partitions = must(realloc(topic->partitions, (size_t)topic->found * sizeof *topic->partitions));
    for (; topic->count < topic->found; topic->count++) {
        int i = topic->count;
        int64_t offset = topic->ends ? rd_kafka_topic_partition_list_find(topic->ends, topic->name, i)->offset : 0;
        /* The first record may be newer than our clock, if a worker's clock is ahead. */
        bool began_before = search_outcome(topic, i) == FIRST_RECORD_OLDER;
        topic->partitions[i] = (struct partition){offset, began_before ? topic->searched_ms : 0};
        if (rd_kafka_consume_start_queue(topic->handle, i, offset, topic->inbox->queue) < 0)
            return error_set(&topic->err, ERROR_INVALID, "read %s: %s", topic->name,
                             rd_kafka_err2str(rd_kafka_last_error()));
    }
    return 0;
}

static void on_looked_up(uv_work_t *work, int status) {
    struct topic *topic = work->data;
    struct inbox *inbox = topic->inbox;
    bool replaced = topic->ready && was_replaced(topic);
    bool failed = inbox->closed || topic->found < 0 || (topic->read && start_reading(topic) < 0);
    drop_list(&topic->ends);
    drop_list(&topic->searches);
    topic->busy = false;
    if (!inbox->closed && replaced) {
        inbox->hooks->missed(inbox->arg);
    } else if (!inbox->closed && topic->impaired) {
        inbox->hooks->impaired(inbox->arg);
    } else if (!inbox->closed && !topic->ready) {
        scoped_text char *name = text_copy(topic->name);
        struct error err = topic->err;
        topic->ready = !failed;
        if (failed)
            topic_free(topic);
        inbox->hooks->looked_up(inbox->arg, name, failed ? &err : NULL);
    }
    release(inbox);
}

static void start_look_up(struct topic *topic) {
    assert(!topic->busy);
    for (int i = 0; i < topic->count; i++)
        if (topic->partitions[i].began_before_ms)
            add_search(topic, i, topic->partitions[i].began_before_ms);
    topic->busy = true;
    topic->work.data = topic;
    topic->inbox->holds++;
    uv_queue_work(topic->inbox->loop, &topic->work, look_up, on_looked_up);
}

int inbox_prepare(struct inbox *inbox, const char *name, bool read, struct error *err) {
    struct topic *topic = find(inbox, name);
    if (topic)
        return topic->ready;
    if (inbox->topic_count == INBOX_MAX_TOPICS)
        return error_set(err, ERROR_INVALID, "one client uses at most %d topics", INBOX_MAX_TOPICS);
    topic = memory_zeroed(sizeof *topic);
    *topic = (struct topic){.inbox = inbox, .name = text_copy(name), .read = read};
    DL_APPEND(inbox->topics, topic);
    inbox->topic_count++;
    start_look_up(topic);
    return 0;
}

void inbox_refresh(struct inbox *inbox) {
    struct topic *topic;
    DL_FOREACH (inbox->topics, topic)
        if (topic->read && topic->ready && !topic->busy)
            start_look_up(topic);
}

void inbox_close(struct inbox *inbox) {
    inbox->closed = true;
    kafka_watch_close(inbox->watch);
    release(inbox);
}
