/* The doctor's checks of Kafka: that the brokers answer, and that each topic exists, has leaders and has settings
 * that suit a fleet. */
#include <limits.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/log.h"
#include "common/net/kafka/topics.h"
#include "worker/cli/doctor/doctor.h"

#define WAIT_MS 10000
#define MESSAGE_MIN_BYTES 1000000 /* A record of the largest size, with its key and headers. */
#define RETENTION_MIN_MS 3600000

/* Producers wait for all the replicas that are in sync, and this setting says how few those may be. */
static void judge_min_in_sync(struct doctor *doctor, const rd_kafka_metadata_topic_t *topic, long long least) {
    int replicas = INT_MAX, refusing = 0;
    for (int i = 0; i < topic->partition_cnt; i++) {
        const rd_kafka_metadata_partition_t *partition = &topic->partitions[i];
        replicas = MIN(replicas, partition->replica_cnt);
        refusing += partition->leader >= 0 && partition->isr_cnt < MIN(least, partition->replica_cnt);
    }
    const char *harm = refusing            ? "too few are in sync, so it refuses records"
                       : least > replicas  ? "older brokers refuse every record"
                       : replicas == 1     ? NULL
                       : least == replicas ? "it refuses records while any one of its brokers is down"
                       : least == 1        ? "a record may be on one broker only, and be lost with it"
                                           : NULL;
    if (!harm || !topic->partition_cnt)
        return;
    scoped_text char *remedy = text_format(
        "%skafka-configs.sh --bootstrap-server BROKER --alter --topic %s --add-config min.insync.replicas=%d",
        refusing        ? "start the brokers that are down, or "
        : replicas == 2 ? "add a third replica with kafka-reassign-partitions.sh, and then "
                        : "",
        topic->topic, replicas > 1 && !(refusing && least == 2) ? 2 : 1);
    doctor_report(doctor, "kafka.topics", refusing ? VERDICT_FAIL : VERDICT_WARN, remedy,
                  "%s has min.insync.replicas=%lld and %d replicas: %s", topic->topic, least, replicas, harm);
}

static void judge_setting(struct doctor *doctor, const rd_kafka_metadata_topic_t *described, const char *name,
                          const char *value) {
    const char *topic = described->topic;
    long long number = strtoll(value, NULL, 10);
    if (strcmp(name, "min.insync.replicas") == 0)
        judge_min_in_sync(doctor, described, number);
    const char *suffix = strrchr(topic, '.');
    /* The audit topic needs no large messages and may be compacted: its records are small, one for each id. */
    bool is_audit = strcmp(suffix, ".audit") == 0;
    enum verdict verdict = VERDICT_FAIL;
    const char *harm, *wanted;
    if (strcmp(name, "max.message.bytes") == 0 && number < MESSAGE_MIN_BYTES && !is_audit) {
        harm = "it refuses large jobs and results";
        wanted = "1048588";
    } else if (strcmp(name, "cleanup.policy") == 0 && strstr(value, "compact") && !is_audit) {
        harm = "it drops all but a session's last record, and refuses those without a key";
        wanted = "delete";
    } else if (strcmp(name, "retention.ms") == 0 && number >= 0 && number < RETENTION_MIN_MS) {
        harm = "an outage of less than an hour loses records";
        wanted = "604800000";
        verdict = VERDICT_WARN;
    } else {
        return;
    }
    scoped_text char *remedy = text_format(
        "kafka-configs.sh --bootstrap-server BROKER --alter --topic %s --add-config %s=%s", topic, name, wanted);
    doctor_report(doctor, "kafka.topics", verdict, remedy, "%s has %s=%s: %s", topic, name, value, harm);
}

static void check_settings(struct doctor *doctor, rd_kafka_t *kafka, const rd_kafka_metadata_topic_t *described) {
    const char *topic = described->topic;
    rd_kafka_ConfigResource_t *asked = rd_kafka_ConfigResource_new(RD_KAFKA_RESOURCE_TOPIC, topic);
    rd_kafka_AdminOptions_t *options = rd_kafka_AdminOptions_new(kafka, RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
    rd_kafka_AdminOptions_set_request_timeout(options, WAIT_MS, NULL, 0);
    rd_kafka_queue_t *queue = rd_kafka_queue_new(kafka);
    rd_kafka_DescribeConfigs(kafka, &asked, 1, options, queue);
    rd_kafka_event_t *event = rd_kafka_queue_poll(queue, 2 * WAIT_MS);
    rd_kafka_resp_err_t code = event ? rd_kafka_event_error(event) : RD_KAFKA_RESP_ERR__TIMED_OUT;
    size_t count = 0;
    const rd_kafka_ConfigResource_t **found =
        code ? NULL : rd_kafka_DescribeConfigs_result_resources(rd_kafka_event_DescribeConfigs_result(event), &count);
    if (!count || (code = rd_kafka_ConfigResource_error(found[0]))) {
        doctor_report(doctor, "kafka.topics", VERDICT_WARN,
                      "allow DescribeConfigs on it, or check them as another user",
                      "the settings of %s could not be read: %s", topic, rd_kafka_err2str(code));
    } else {
        const rd_kafka_ConfigEntry_t **entries = rd_kafka_ConfigResource_configs(found[0], &count);
        for (size_t i = 0; i < count; i++)
            if (rd_kafka_ConfigEntry_value(entries[i]))
                judge_setting(doctor, described, rd_kafka_ConfigEntry_name(entries[i]),
                              rd_kafka_ConfigEntry_value(entries[i]));
    }
    rd_kafka_event_destroy(event);
    rd_kafka_queue_destroy(queue);
    rd_kafka_AdminOptions_destroy(options);
    rd_kafka_ConfigResource_destroy(asked);
}

static void judge_partitions(struct doctor *doctor, const rd_kafka_metadata_topic_t *topic, int brokers) {
    int leaderless = 0, lone = 0;
    for (int i = 0; i < topic->partition_cnt; i++) {
        leaderless += topic->partitions[i].leader < 0;
        lone += topic->partitions[i].isr_cnt < 2;
    }
    if (leaderless)
        doctor_report(doctor, "kafka.topics", VERDICT_FAIL, "start the brokers that hold them",
                      "%d partitions of %s have no leader", leaderless, topic->topic);
    else if (lone && brokers > 1)
        doctor_report(doctor, "kafka.topics", VERDICT_WARN,
                      "add replicas with kafka-reassign-partitions.sh, and give the workers --replication 3",
                      "%d partitions of %s have one copy, and are lost with their broker", lone, topic->topic);
}

/* Returns how many partitions it has. A missing one is only added to the list. */
static int check_topic(struct doctor *doctor, rd_kafka_t *kafka, const char *name, struct buffer *missing) {
    rd_kafka_topic_t *handle = rd_kafka_topic_new(kafka, name, NULL);
    const rd_kafka_metadata_t *metadata = NULL;
    rd_kafka_resp_err_t code = handle ? rd_kafka_metadata(kafka, 0, handle, &metadata, WAIT_MS) : rd_kafka_last_error();
    if (!code)
        code = metadata->topic_cnt ? metadata->topics[0].err : RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    int partitions = code ? 0 : metadata->topics[0].partition_cnt;
    if (code == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART) {
        buffer_printf(missing, "%s%s", missing->len ? ", " : "", name);
    } else if (code) {
        doctor_report(doctor, "kafka.topics", VERDICT_FAIL, "let this Kafka user describe, read and write it", "%s: %s",
                      name, rd_kafka_err2str(code));
    } else {
        judge_partitions(doctor, &metadata->topics[0], metadata->broker_cnt);
        check_settings(doctor, kafka, &metadata->topics[0]);
    }
    if (metadata)
        rd_kafka_metadata_destroy(metadata);
    if (handle)
        rd_kafka_topic_destroy(handle);
    return partitions;
}

static void check_topics(struct doctor *doctor, rd_kafka_t *kafka, const char *namespace) {
    size_t troubles = doctor->counts[VERDICT_WARN] + doctor->counts[VERDICT_FAIL];
    scoped_buffer struct buffer missing = {0};
    int partitions[TOPIC_SUFFIXES];
    for (size_t i = 0; i < TOPIC_SUFFIXES; i++) {
        scoped_text char *topic = text_format("%s.%s", namespace, topic_suffixes[i]);
        partitions[i] = check_topic(doctor, kafka, topic, &missing);
    }
    if (missing.len)
        doctor_report(doctor, "kafka.topics", VERDICT_WARN,
                      "start a worker, which creates them; if its Kafka user may not, create them first", "missing: %s",
                      missing.data);
    else if (troubles == doctor->counts[VERDICT_WARN] + doctor->counts[VERDICT_FAIL])
        doctor_report(doctor, "kafka.topics", VERDICT_OK, NULL, "%s has them all, with %d partitions for its jobs",
                      namespace, partitions[0]);
}

void doctor_check_kafka(struct doctor *doctor) {
    struct error err;
    rd_kafka_t *kafka = kafka_open_asker(doctor->settings, &err);
    if (!kafka) {
        doctor_report(doctor, "kafka", VERDICT_FAIL, "correct -X or --kafka-options-file", "%s", err.message);
        return;
    }
    const rd_kafka_metadata_t *metadata = NULL;
    rd_kafka_resp_err_t code = rd_kafka_metadata(kafka, 0, NULL, &metadata, WAIT_MS);
    if (code) {
        scoped_text char *cause = kafka_log_latest();
        if (cause && strstr(cause, "OAUTHBEARER token"))
            doctor_report(doctor, "kafka", VERDICT_FAIL,
                          "check the token endpoint, and the client's id, secret and scope in sasl.oauthbearer.*",
                          "cannot log in: %s", cause);
        else
            doctor_report(
                doctor, "kafka", VERDICT_FAIL,
                "check --brokers and the brokers' advertised.listeners, and -X security.protocol for TLS or SASL",
                "no broker answers: %s", cause ? cause : rd_kafka_err2str(code));
    } else {
        doctor_report(doctor, "kafka", VERDICT_OK, NULL, "brokers in the cluster: %d; librdkafka %s",
                      metadata->broker_cnt, rd_kafka_version_str());
        rd_kafka_metadata_destroy(metadata);
        for (size_t i = 0; i < doctor->settings->namespaces.count; i++)
            check_topics(doctor, kafka, doctor->settings->namespaces.items[i]);
    }
    kafka_close(kafka);
}
