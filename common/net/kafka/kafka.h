/* What every Kafka client in the program shares: its configuration, the reading of a record, and a watch that serves a
 * librdkafka queue from the event loop. Watches are for the loop thread only. */
#pragma once

#include <librdkafka/rdkafka.h>
#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"
#include "common/net/kafka/producer.h"

/* Our defaults for that kind of client, then the -X options, which win. Errors and librdkafka's log go to ours, with
 * "dependency":"kafka" and without repeats. NULL and ERROR_INVALID for a bad option, whose value is never quoted. */
rd_kafka_conf_t *kafka_configure(const struct settings *settings, rd_kafka_type_t type, struct error *err);
/* Checks one name=value option as kafka_configure() would, but not whether it conflicts with other options. */
int kafka_check_option(const char *option, struct error *err);
/* One more default for conf, which -X also wins over. */
void kafka_prefer(rd_kafka_conf_t *conf, const struct settings *settings, const char *name, const char *value);
int64_t kafka_get_number(const rd_kafka_conf_t *conf, const char *name); /* Reads a numeric option that exists. */
/* rd_kafka_new(), but it takes conf even when it fails, with ERROR_INVALID. */
rd_kafka_t *kafka_open(rd_kafka_type_t type, rd_kafka_conf_t *conf, struct error *err);
/* rd_kafka_destroy(), but it waits a few seconds at most. librdkafka 2.0 never ends a client whose topic has been
 * created again with fewer partitions; such a one is left behind, idle. A group's consumer does not leave its group. */
void kafka_close(rd_kafka_t *kafka);
/* A client for the blocking questions of topics.h and offsets.h, which need not be polled. */
rd_kafka_t *kafka_open_asker(const struct settings *settings, struct error *err);

/* Points `message`, but for its topic, into the record. Returns its list of headers, for free(). */
struct header *kafka_read_message(const rd_kafka_message_t *record, struct message *message);

/* Calls serve whenever the queue may hold something. It returns true if it stopped before the queue was empty, and
 * is then called again once the loop has had its turn. Borrows the queue until closed; serve may close the watch. */
struct kafka_watch;
struct kafka_watch *kafka_watch_open(uv_loop_t *loop, rd_kafka_queue_t *queue, bool (*serve)(void *arg), void *arg);
void kafka_watch_wake(struct kafka_watch *watch); /* Has serve called on the loop's next turn. */
void kafka_watch_close(struct kafka_watch *watch);
