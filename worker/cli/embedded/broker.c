#include "worker/cli/embedded/broker.h"

#include <arpa/inet.h>
#include <librdkafka/rdkafka.h>
#include <librdkafka/rdkafka_mock.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "common/net/kafka/topics.h"
#include "worker/cli/embedded/admission.h"

/* Never destroyed: they hold nothing outside the process, and destroying them can take a second. */
static rd_kafka_t *host;
static rd_kafka_mock_cluster_t *cluster;

/* The broker's thread answers a command first and empties its wake-up pipe afterwards. A command given in between is
 * not noticed for a second. Once it has accepted and closed a connection, it is past that point. */
static void wait_until_idle(const char *address) {
    struct sockaddr_in target = {.sin_family = AF_INET,
                                 .sin_port = htons((uint16_t)strtol(strrchr(address, ':') + 1, NULL, 10)),
                                 .sin_addr = {htonl(INADDR_LOOPBACK)}};
    scoped_fd int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&target, sizeof target) == 0 && shutdown(fd, SHUT_WR) == 0)
        (void)recv(fd, &(char){0}, 1, 0);
}

const char *embedded_broker_start(const struct settings *settings, struct error *err) {
    if (admission_restrict(settings, err) < 0)
        return NULL;
    rd_kafka_conf_t *conf = rd_kafka_conf_new();
    rd_kafka_conf_set_log_cb(conf, NULL);
    if (!(host = kafka_open(RD_KAFKA_PRODUCER, conf, err)))
        return NULL;
    if (!(cluster = rd_kafka_mock_cluster_new(host, 1))) {
        error_set(err, ERROR_SYSTEM, "its broker cannot listen on 127.0.0.1");
        return NULL;
    }
    const char *address = rd_kafka_mock_cluster_bootstraps(cluster);
    for (size_t i = 0; i < TOPIC_SUFFIXES; i++) {
        scoped_text char *topic = text_format("%s.%s", settings->namespaces.items[0], topic_suffixes[i]);
        wait_until_idle(address);
        /* Each partition keeps 5 MB, so the last two topics, which may have no reader, get only one. */
        rd_kafka_mock_topic_create(cluster, topic, i < 3 ? (int)settings->partitions : 1, 1);
    }
    return address;
}
