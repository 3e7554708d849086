/* Writes what runsc needs in a sandbox's folder: `config.json`, and the layers of its root. runsc would make its mount
 * points in the image itself, so the root is a read-only overlay of the image and a small layer that has those, the
 * guest and the files of /etc. Nothing that the sandbox sees depends on its id or folder. Blocks; any thread. */
#pragma once

#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

#define BUNDLE_LAYERS "lowerdir=layer:image" /* The overlay's options, from inside the folder. */

/* With `trial`, the guest exits as soon as it has started. ERROR_INVALID if the image cannot serve. */
int bundle_write(const struct local_machine *machine, const struct local_plan *plan, bool trial, struct error *err);
