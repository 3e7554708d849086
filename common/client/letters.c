#include "common/client/letters.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/offsets.h"

#define SILENCE_MS 10000

struct dead_reader {
    rd_kafka_t *kafka;
    char *topic;
    struct offset_span *spans; /* What is left to read. */
    int count;
};

static int reader_open(struct dead_reader *reader, const struct settings *settings, struct error *err) {
    static const atomic_bool never;
    if (!settings->brokers)
        return error_set(err, ERROR_INVALID, "this needs the fleet's --brokers");
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_CONSUMER, err);
    if (!conf)
        return -1;
    /* The end of a partition, rather than a count, since compaction and transactions leave gaps. */
    (void)rd_kafka_conf_set(conf, "enable.partition.eof", "true", NULL, 0);
    (void)rd_kafka_conf_set(conf, "enable.auto.commit", "false", NULL, 0);
    (void)rd_kafka_conf_set(conf, "group.id", NULL, NULL, 0);
    reader->topic = text_format("%s.dead", settings->namespaces.items[0]);
    if ((reader->kafka = kafka_open(RD_KAFKA_CONSUMER, conf, err)))
        reader->spans = offsets_spans(reader->kafka, reader->topic, &reader->count, &never, err);
    return reader->spans ? 0 : -1;
}

static void reader_close(struct dead_reader *reader) {
    if (reader->kafka)
        kafka_close(reader->kafka);
    free(reader->spans);
    free(reader->topic);
}

static char *text_of(const struct header *headers, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (headers[i].value && strcmp(headers[i].name, name) == 0)
            return memory_copy(headers[i].value, headers[i].len);
    return text_copy("");
}

static void visit_record(const rd_kafka_message_t *record, letter_fn *visit, void *arg) {
    struct letter letter = {
        .partition = record->partition, .offset = record->offset, .time_ms = rd_kafka_message_timestamp(record, NULL)};
    struct header *headers = kafka_read_message(record, &letter.message);
    /* The worker's headers come last, and begin with the reason. The job's own may imitate them. */
    size_t all = letter.message.header_count;
    for (size_t i = 0; i < all; i++)
        if (strcmp(headers[i].name, "sandfleet-reason") == 0)
            letter.message.header_count = i;
    const struct {
        const char *name;
        char **text;
    } added[] = {{"sandfleet-reason", &letter.reason},
                 {"sandfleet-topic", &letter.topic},
                 {"sandfleet-partition", &letter.from_partition},
                 {"sandfleet-offset", &letter.from_offset},
                 {"sandfleet-reply-to", &letter.reply_to},
                 {"sandfleet-cut-from", &letter.cut_from}};
    for (size_t i = 0; i < COUNT_OF(added); i++)
        *added[i].text =
            text_of(headers + letter.message.header_count, all - letter.message.header_count, added[i].name);
    visit(arg, &letter);
    for (size_t i = 0; i < COUNT_OF(added); i++)
        free(*added[i].text);
    free(headers);
}

/* Returns how many it visited. */
static int64_t reader_read(struct dead_reader *reader, letter_fn *visit, void *arg, struct error *err) {
    rd_kafka_topic_t *topic = must(rd_kafka_topic_new(reader->kafka, reader->topic, NULL));
    rd_kafka_queue_t *queue = rd_kafka_queue_new(reader->kafka);
    int64_t visited = 0;
    int unfinished = 0;
    for (int i = 0; i < reader->count; i++)
        if (reader->spans[i].first < reader->spans[i].end)
            unfinished += rd_kafka_consume_start_queue(topic, i, reader->spans[i].first, queue) == 0;
    while (unfinished && visited >= 0) {
        rd_kafka_message_t *record = rd_kafka_consume_queue(queue, SILENCE_MS);
        if (!record || (record->err && record->err != RD_KAFKA_RESP_ERR__PARTITION_EOF)) {
            visited = error_set(err, ERROR_TRANSIENT, "read %s: %s", reader->topic,
                                record ? rd_kafka_err2str(record->err) : "the brokers did not answer");
        } else if (reader->spans[record->partition].first < reader->spans[record->partition].end) {
            struct offset_span *span = &reader->spans[record->partition];
            if (!record->err && record->offset < span->end) {
                visit_record(record, visit, arg);
                visited++;
            }
            span->first = record->err ? span->end : record->offset + 1;
            unfinished -= span->first >= span->end;
        }
        if (record)
            rd_kafka_message_destroy(record);
    }
    for (int i = 0; i < reader->count; i++)
        rd_kafka_consume_stop(topic, i);
    rd_kafka_queue_destroy(queue);
    rd_kafka_topic_destroy(topic);
    return visited;
}

int64_t letters_read_last(const struct settings *settings, int64_t count, letter_fn *visit, void *arg,
                          struct error *err) {
    __attribute__((cleanup(reader_close))) struct dead_reader reader = {0};
    if (reader_open(&reader, settings, err) < 0)
        return -1;
    int64_t total = 0;
    for (struct offset_span *span = reader.spans; span < reader.spans + reader.count; span++) {
        total += span->end - span->first;
        span->first = span->end - span->first > count ? span->end - count : span->first;
    }
    return reader_read(&reader, visit, arg, err) < 0 ? -1 : total;
}

int letters_read_at(const struct settings *settings, const char *place, letter_fn *visit, void *arg,
                    struct error *err) {
    size_t first = strspn(place, "0123456789"),
           second = place[first] == ':' ? strspn(place + first + 1, "0123456789") : 0;
    if (!first || first > 9 || !second || second > 18 || place[first + 1 + second])
        return error_set(err, ERROR_INVALID, "a dead letter is named PARTITION:OFFSET, as in the list");
    int64_t partition = strtoll(place, NULL, 10), offset = strtoll(place + first + 1, NULL, 10);
    __attribute__((cleanup(reader_close))) struct dead_reader reader = {0};
    if (reader_open(&reader, settings, err) < 0)
        return -1;
    for (int i = 0; i < reader.count; i++) {
        bool here = i == partition && offset >= reader.spans[i].first && offset < reader.spans[i].end;
        reader.spans[i] = (struct offset_span){offset, offset + here};
    }
    int64_t visited = reader_read(&reader, visit, arg, err);
    if (!visited)
        return error_set(err, ERROR_GONE, "%s has no letter at %s", reader.topic, place);
    return visited < 0 ? -1 : 0;
}
