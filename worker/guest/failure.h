/* Why a job did not succeed: the status, and the error's name and message. Any step of a job may set one, and it
 * becomes part of the job's result. */
#pragma once

#include "common/base/value.h"

struct failure {
    char status[16], name[64]; /* Empty while there is none. */
    struct error error;
};

/* Each returns -1. */
PRINTF(4) int failure_set(struct failure *failure, const char *status, const char *name, const char *format, ...);
/* From errno, after an operation on a user's path. */
int failure_from_errno(struct failure *failure, const char *path);
/* From a worker's map of `status`, `name` and `message`. */
int failure_from_map(struct failure *failure, const json_t *map);

json_t *failure_to_map(const struct failure *failure);
