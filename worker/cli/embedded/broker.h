/* The embedded stack's Kafka, which is librdkafka's in-process broker on a random loopback port. It admits only its
 * owner (admission.h), and lasts as long as the stack's process. */
#pragma once

#include "common/base/settings.h"

/* With the topics of the settings' namespace. Returns its address, lent, or NULL. Once a process. */
const char *embedded_broker_start(const struct settings *settings, struct error *err);
