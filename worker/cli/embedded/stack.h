/* The child process that is the embedded stack. It makes the scratch directory, starts Redis, the broker and a
 * worker, reports their addresses to the command, and removes them all when the command goes away. */
#pragma once

#include "common/base/settings.h"

/* Sent to the command once the stack is ready, and once more, or instead, if it fails. */
struct stack_report {
    struct error failure; /* Its kind is 0 for none. */
    char brokers[64], redis[128];
};

/* Serves until the other end of `socket` closes, removes all that it made, and returns the exit status. */
int stack_serve(struct settings *settings, int socket);
