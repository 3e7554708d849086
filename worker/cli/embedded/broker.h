/* The embedded stack's Kafka, on a random loopback port. librdkafka's in-process broker has the topics and the consumer
 * groups, and broker/ has the records and the port. It admits only its owner (admission.h), and lasts as long as the
 * stack's process. */
#pragma once

#include "common/base/settings.h"

/* With the topics of the settings' namespace. Returns its port on 127.0.0.1, or -1. Once a process. */
int embedded_broker_start(const struct settings *settings, struct error *err);
/* The worker has taken the records before that offset. Its fetches do not show this, because librdkafka drops what it
 * has fetched of a partition that is paused, and later fetches it again. */
void embedded_broker_keep_from(const char *topic, int32_t partition, int64_t offset);
