/* What `sandfleet doctor` checks for Bubblewrap: that it can make namespaces here, which limits cgroups can enforce,
 * and that the image is a usable root. It is the backend's `check` of backend.h. */
#pragma once

#include "worker/sandbox/backend.h"

bool bwrap_check(struct site *site, const char *image, const struct findings *findings);
