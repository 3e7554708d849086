/* A worker's HTTP port, which serves /health, /ready and /metrics, and hands gateways' connections to forward/. It asks
 * the worker through hooks, and adds the fleet-wide figures of a census. Loop thread only. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"

struct monitor;

struct monitor_hooks {
    bool (*has_failed)(void *arg);           /* The worker cannot go on, and will exit. */
    const char *(*why_not_ready)(void *arg); /* Why the worker takes no jobs, or NULL. It names no address. */
    void (*write_metrics)(void *arg, struct buffer *out);
    struct forwards *(*forwards)(void *arg); /* NULL until there is a fleet. */
};

/* Borrows all. Listens on settings->listen, and logs the address. */
struct monitor *monitor_open(uv_loop_t *loop, const struct settings *settings, const struct monitor_hooks *hooks,
                             void *arg, struct error *err);
const char *monitor_address(const struct monitor *monitor); /* HOST:PORT, in numbers, as it is bound. */
void monitor_close(struct monitor *monitor);                /* Takes it. */
