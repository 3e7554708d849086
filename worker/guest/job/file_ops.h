/* The ops that read, list or delete files in the workspace. Each takes the job's body and finishes in one call. */
#pragma once

#include "worker/guest/result/result.h"

typedef int file_op_fn(const struct workspace *workspace, const json_t *body, struct result *result,
                       struct failure *failure);

file_op_fn file_op_read, file_op_list, file_op_delete;
