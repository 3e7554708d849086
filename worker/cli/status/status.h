/* `sandfleet status` shows a fleet and repairs it. status.c reads the flags and picks an action, and each action has
 * a file of its own. An action runs the loop until it is done, and returns the exit status or -1. */
#pragma once

#include "worker/cli/command.h"

struct status_flags {
    bool json, watch, force;
    int64_t interval_ms, limit, wait_ms;
    char *prefix, *job, *reply_to;
};

struct status_request {
    struct settings *settings;
    uv_loop_t *loop;
    const struct status_flags *flags;
    const char *operand; /* What follows the action, or NULL. */
};

typedef int status_fn(const struct status_request *request, struct error *err);

status_fn status_show, status_close, status_dead, status_resend;
