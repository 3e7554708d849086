/* The HTTP gateway of `sandfleet serve`. It checks each request's origin and key, and passes it to a route in rest/,
 * mcp/, ports/ or e2b/. It is a client of the queue and keeps nothing that another gateway would need, so any number
 * can run side by side. Loop thread only. */
#pragma once

#include <uv.h>

#include "worker/gateway/keys.h"

#define GATEWAY_DEFAULT_LISTEN "127.0.0.1:8000"

struct gateway;

/* Borrows all. settings->listen must be set. wait_ms is dispatcher_open()'s. */
struct gateway *gateway_open(uv_loop_t *loop, const struct settings *settings, const struct keys *keys, int64_t wait_ms,
                             struct error *err);
const char *gateway_url(const struct gateway *gateway);
/* Stops listening, lets requests finish for that long, fails the rest, and lets the loop run dry. A second call may
 * shorten the time. */
void gateway_drain(struct gateway *gateway, int64_t within_ms);
void gateway_free(struct gateway *gateway); /* After the loop has run dry. */
