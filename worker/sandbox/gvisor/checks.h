/* The gVisor backend's checks for `sandfleet doctor`. */
#pragma once

#include "worker/sandbox/backend.h"

bool gvisor_check(struct site *site, const char *image, const struct findings *findings); /* See backend.h. */
