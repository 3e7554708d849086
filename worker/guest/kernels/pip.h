/* Makes `pip install` work in a sandbox that is not writable, by writing kernels/pip/pip.py where Python finds it
 * before the image's pip. A writable sandbox keeps its image's pip. */
#pragma once

#include "worker/guest/process/sandbox.h"

/* Call this whenever Python starts, to restore any files that a job has removed. A failure to write them is ignored. */
void pip_offer(const struct sandbox *sandbox);
