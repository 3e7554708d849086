/* Dials for the proxy: a checked address or an upstream, directly or through the operator's own proxy. */
#pragma once

#include "common/base/address.h"
#include "common/base/settings.h"
#include "common/net/http/duplex.h"
#include "worker/egress/heads.h"

/* --egress-proxy, or else the usual variables, or NULL. It may hold a password. */
const char *outbound_proxy(const struct settings *settings);
int outbound_check(const struct settings *settings, struct error *err); /* ERROR_INVALID names a bad setting. */

/* What the worker must resolve before outbound_dial(), or NULL if that is left to the proxy. */
const struct host *outbound_host_to_resolve(const struct settings *settings, const struct destination *destination);
/* If it is given addresses, it resolves nothing and dials no other. */
struct duplex *outbound_dial(uv_loop_t *loop, const struct settings *settings, const struct destination *destination,
                             const struct address *addresses, size_t count, const struct duplex_hooks *hooks,
                             void *arg);
