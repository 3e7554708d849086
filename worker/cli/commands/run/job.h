/* Builds the job that `sandfleet run` sends. It finds the code among the flags, a file and stdin, and works out its
 * language. */
#pragma once

#include "worker/cli/session_flags.h"

struct run_flags {
    struct session_flags place;
    char *code, *language, *interpreter, *event, *handler, *stdin_file, *stdin_path;
    struct text_list collect;
    int64_t timeout_ms, cpu_timeout_ms, wait_ms;
    bool json, stream, exec;
};

/* The arguments are a file of code, or none, or with --exec a program. Reads the files. The job has a new id. */
json_t *run_job_make(const struct run_flags *flags, const struct text_list *arguments, struct error *err);
/* Whether the code is a cell given in place, and not a script from a file or stdin. */
bool run_job_is_inline(const struct run_flags *flags, const char *file);
