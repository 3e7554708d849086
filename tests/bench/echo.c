/* The benchmark's floor: copies each record of NS.jobs to NS.replies, with the project's Kafka settings.
 * Usage: bench_echo BROKERS NAMESPACE. It ends on SIGTERM, or with its parent. */
#include <signal.h>
#include <sys/prctl.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"

static rd_kafka_t *open_client(const struct settings *settings, rd_kafka_type_t type, const char *group) {
    struct error err;
    rd_kafka_conf_t *conf = must(kafka_configure(settings, type, &err));
    if (group) {
        rd_kafka_conf_set(conf, "group.id", group, NULL, 0);
        rd_kafka_conf_set(conf, "enable.auto.commit", "false", NULL, 0);
    }
    return must(kafka_open(type, conf, &err));
}

/* The job is a small MessagePack map. One more member makes the client take it for a result. */
static void answer(rd_kafka_t *producer, rd_kafka_topic_t *replies, rd_kafka_message_t *job) {
    static const char member[] = "\xa4type\xa6result";
    scoped_buffer struct buffer reply = {0};
    buffer_append(&reply, job->payload, job->len);
    buffer_append(&reply, member, sizeof member - 1);
    reply.data[0]++;
    rd_kafka_headers_t *headers = NULL;
    rd_kafka_message_detach_headers(job, &headers);
    if (rd_kafka_producev(producer, RD_KAFKA_V_RKT(replies), RD_KAFKA_V_MSGFLAGS(RD_KAFKA_MSG_F_COPY),
                          RD_KAFKA_V_KEY(job->key, job->key_len), RD_KAFKA_V_VALUE(reply.data, reply.len),
                          RD_KAFKA_V_HEADERS(headers), RD_KAFKA_V_END))
        abort();
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    struct settings settings = {.brokers = argv[1]};
    scoped_text char *jobs = text_format("%s.jobs", argv[2]), *replies = text_format("%s.replies", argv[2]);
    rd_kafka_t *consumer = open_client(&settings, RD_KAFKA_CONSUMER, jobs);
    rd_kafka_t *producer = open_client(&settings, RD_KAFKA_PRODUCER, NULL);
    rd_kafka_topic_t *topic = must(rd_kafka_topic_new(producer, replies, NULL));
    rd_kafka_topic_partition_list_t *topics = rd_kafka_topic_partition_list_new(1);
    rd_kafka_topic_partition_list_add(topics, jobs, RD_KAFKA_PARTITION_UA);
    rd_kafka_poll_set_consumer(consumer);
    rd_kafka_subscribe(consumer, topics);
    for (;;) {
        rd_kafka_message_t *job = rd_kafka_consumer_poll(consumer, 1000);
        if (job && !job->err && job->len)
            answer(producer, topic, job);
        if (job)
            rd_kafka_message_destroy(job);
    }
}
