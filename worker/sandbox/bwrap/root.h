/* Builds the Bubblewrap arguments that make a sandbox's file system. By default that is the image or the host's /usr
 * read-only, a generated /etc, the guest, and the writable folders. A writable sandbox has an overlay instead. */
#pragma once

#include "worker/sandbox/local/launch.h"
#include "worker/sandbox/local/plan.h"

/* Adds the arguments that build its root. `image` is HOST_IMAGE or a directory's absolute path, and must outlive the
 * launch. ERROR_INVALID if it cannot be one. Blocks. */
int bwrap_root_add(struct launch *launch, const char *image, const struct quota *quota, struct error *err);
/* The same for a writable sandbox. ERROR_INVALID also says why there can be none. */
int bwrap_root_add_writable(struct launch *launch, const struct local_plan *plan, struct error *err);
