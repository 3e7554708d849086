/* The ops that read, list, describe, make, move or delete files. Each takes the job's body, acts as its `run_as`, and
 * ends in one call. */
#pragma once

#include "worker/guest/process/sandbox.h"
#include "worker/guest/result/result.h"

/* For `write_files`, it describes the files that have been written. It sets *took_effect once it has changed anything.
 * If that is set already, the job is a repeat, and it only answers. */
int file_operation_run(const struct sandbox *sandbox, const json_t *body, bool *took_effect, struct result *result,
                       struct failure *failure);
