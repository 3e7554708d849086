/* The one form of ERROR_GONE which says that Linux killed the guest at the sandbox's own memory limit. A backend sets
 * it, and the fleet then blames the code. Callers that do not check for it see an ordinary ERROR_GONE. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "common/base/error.h"

#define SANDBOX_OUT_OF_MEMORY "the sandbox was killed at its memory limit"

static inline void sandbox_set_out_of_memory(struct error *err) {
    error_set(err, ERROR_GONE, SANDBOX_OUT_OF_MEMORY);
}

/* err must not have been wrapped. */
static inline bool sandbox_is_out_of_memory(const struct error *err) {
    return err->kind == ERROR_GONE && strcmp(err->message, SANDBOX_OUT_OF_MEMORY) == 0;
}
