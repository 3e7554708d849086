/* The `struct stream` of backend.h for a guest on this machine, which listens on a Unix socket in its folder of the
 * run directory. When the connection ends, it dials again to learn whether the guest has exited. */
#pragma once

#include "worker/sandbox/backend.h"

struct stream *local_stream_open(struct backend_context *context, const char *folder, const struct stream_hooks *hooks,
                                 void *arg);
