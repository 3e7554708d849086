/* Logs Kafka clients in by OAUTHBEARER, with tokens from an OIDC endpoint. It takes librdkafka's own options for that,
 * but gets the tokens itself: some builds of librdkafka cannot, and the others get one for each of a process's clients
 * and log what the endpoint answers. Ways other than the client credentials grant are left to librdkafka. Any thread.
 */
#pragma once

#include <librdkafka/rdkafka.h>

#include "common/base/settings.h"

/* Whether a name=value option is one that this module reads, and that librdkafka therefore need not know. */
bool kafka_oidc_reads(const char *option);
/* Whether it asks for a way of getting tokens that only librdkafka has. */
bool kafka_oidc_is_foreign(const char *option);
/* Call it once conf has all the other options. Checks that the login is whole, and never quotes a value. */
int kafka_oidc_configure(rd_kafka_conf_t *conf, const struct text_list *options, struct error *err);
void kafka_oidc_start(rd_kafka_t *kafka); /* For each new client, so that it gets tokens without being polled. */
/* Calls destroy, and meanwhile cuts short the client's wait for a token, for which destroy would have to wait. */
void kafka_oidc_end(rd_kafka_t *kafka, void (*destroy)(rd_kafka_t *kafka));
