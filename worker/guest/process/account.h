/* Adds the user that `sandbox.run_as` names to an image that lacks it, as useradd would. */
#pragma once

#include <sys/types.h>

#include "common/base/error.h"

/* Call it while acting as root. It does nothing if the image has the user, or if the text is not a plain name. The user
 * gets the first free id from 1000 that is not `reserved`, a group of its name, and the home /home/NAME, which is left
 * for the caller to make. */
int account_add(const char *name, uid_t reserved, struct error *err);
