/* Writes librdkafka's log lines and errors to our log, with secrets masked and repeats dropped. It also keeps the
 * latest error, so that a client can say why it cannot connect. Any thread. */
#pragma once

#include <librdkafka/rdkafka.h>

void kafka_log_attach(rd_kafka_conf_t *conf);
/* If the option is a secret one, its value is blanked from now on wherever librdkafka quotes it. */
void kafka_log_hide(const char *name, const char *value);
void kafka_log_error(const char *message); /* As if librdkafka had reported it. */
char *kafka_log_latest(void);              /* The process's latest Kafka error, for the caller to free, or NULL. */
void kafka_log_scrub(char *text);          /* Blanks the values that kafka_log_hide() has recorded. */
