/* Opens the queue's client for a command that sends jobs. The client talks to the fleet, or to a new embedded stack
 * if no brokers were given, and says on stderr what it is waiting for. */
#pragma once

#include "common/client/client.h"

/* The row of --wait, for a command's own flags. */
#define CALLER_WAIT_FLAG(offset) CALLER_WAIT_FLAG_OF(offset, "60s")
#define CALLER_WAIT_FLAG_OF(offset, initial)                                                                           \
    { "wait", SETTING_DURATION, offset, initial, "How long to go on with no sign of a live worker", .least = 100 }

/* Starts the embedded stack if there are no brokers, so call it before any thread starts. */
struct client *caller_open(uv_loop_t *loop, struct settings *settings, struct client_options options,
                           struct error *err);
