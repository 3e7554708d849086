#include "worker/cli/embedded/broker.h"

#include <librdkafka/rdkafka.h>
#include <librdkafka/rdkafka_mock.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/topics.h"
#include "worker/cli/embedded/admission.h"
#include "worker/cli/embedded/broker/requests.h"
#include "worker/cli/embedded/broker/server.h"

/* Never destroyed: they hold nothing outside the process, and destroying them can take a second. */
static rd_kafka_t *host;
static rd_kafka_mock_cluster_t *cluster;
static struct logs *logs;

/* The broker's thread answers a command first and empties its wake-up pipe afterwards. A command given in between is
 * not noticed for a second. Once it has accepted and closed a connection, it is past that point. */
static void wait_until_idle(int port) {
    scoped_fd int fd = broker_server_dial(port);
    if (fd >= 0 && shutdown(fd, SHUT_WR) == 0)
        (void)recv(fd, &(char){0}, 1, 0);
}

void embedded_broker_keep_from(const char *topic, int32_t partition, int64_t offset) {
    struct log *log = logs_find(logs, topic, strlen(topic), partition);
    if (log)
        logs_set_worker_position(logs, log, offset);
}

int embedded_broker_start(const struct settings *settings, struct error *err) {
    if (admission_restrict(settings, err) < 0)
        return -1;
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    rd_kafka_conf_set_log_cb(conf, NULL);
    if (!(host = kafka_open(RD_KAFKA_PRODUCER, conf, err)))
        return -1;
    if (!(cluster = rd_kafka_mock_cluster_new(host, 1)))
        return error_set(err, ERROR_SYSTEM, "its broker cannot listen on 127.0.0.1");
    int inner_port = (int)strtol(strrchr(rd_kafka_mock_cluster_bootstraps(cluster), ':') + 1, NULL, 10);
    for (size_t i = 0; i < COUNT_OF(request_kinds); i++) {
        const struct request_kind *kind = &request_kinds[i];
        wait_until_idle(inner_port);
        rd_kafka_mock_set_apiversion(cluster, kind->key, kind->least_version, kind->most_version);
    }
    logs = logs_open();
    for (size_t i = 0; i < TOPIC_SUFFIXES; i++) {
        scoped_text char *topic = text_format("%s.%s", settings->namespaces.items[0], topic_suffixes[i]);
        wait_until_idle(inner_port);
        rd_kafka_mock_topic_create(cluster, topic, i < 3 ? (int)settings->partitions : 1, 1);
        bool is_for_worker = strcmp(topic_suffixes[i], "jobs") == 0 || strcmp(topic_suffixes[i], "control") == 0;
        for (int32_t partition = 0; is_for_worker && partition < settings->partitions; partition++)
            embedded_broker_keep_from(topic, partition, 0);
    }
    return broker_server_start(logs, inner_port, err);
}
