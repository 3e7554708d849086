/* The proxy through which a sandbox with `hosts` reaches those hosts. The sandbox has no network: its guest listens on
 * loopback, and passes each connection up the link as a channel. Every link to such a sandbox is served here, without
 * its owner's help. docs/using/network.md has the rules. Loop thread only. */
#pragma once

#include "worker/sandbox/sandboxes.h"

struct egress;

/* Borrows all. It serves the links that are opened from then on. ERROR_INVALID names a bad setting. */
struct egress *egress_open(uv_loop_t *loop, const struct settings *settings, struct sandboxes *sandboxes,
                           struct error *err);
void egress_write_metrics(const struct egress *egress, struct buffer *out);
void egress_close(struct egress *egress); /* Takes egress, once those links have been closed. */
