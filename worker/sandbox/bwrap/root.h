/* Builds the Bubblewrap arguments that make a sandbox's file system: the image or the host's /usr read-only, a
 * generated /etc, the guest, and the writable folders. */
#pragma once

#include "worker/sandbox/local/launch.h"

/* Adds the arguments that build its root. `image` is HOST_IMAGE or a directory's absolute path, and must outlive the
 * launch. ERROR_INVALID if it cannot be one. Blocks. */
int bwrap_root_add(struct launch *launch, const char *image, const struct quota *quota, struct error *err);
