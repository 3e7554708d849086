/* The `template` command. It starts the Python driver in the environment that a kernel would have, so that the
 * Bubblewrap backend can fork sandboxes from it (see kernels/python/template.py). */
#pragma once

#include "common/base/error.h"
#include "worker/guest/config.h"

int template_become(const struct config *config, struct error *err); /* Returns only on failure. */
