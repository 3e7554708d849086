/* Builds the job that `sandfleet run` sends. It finds the code among the flags, a file and stdin, and works out its
 * language. */
#pragma once

#include "common/base/settings.h"
#include "common/base/value.h"

struct run_flags {
    char *code, *language, *event, *handler, *session, *stdin_file;
    int64_t timeout_ms, wait_ms;
    bool json, stream;
};

/* `file` is the argument, or NULL. Reads the code and the other files. The job has a new id. */
json_t *run_job_make(const struct run_flags *flags, const char *file, struct error *err);
/* Whether the code is a cell given in place, and not a script from a file or stdin. */
bool run_job_is_inline(const struct run_flags *flags, const char *file);
