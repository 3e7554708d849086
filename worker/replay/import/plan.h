/* A plan is all the runs that a replay will play. This module reads the files, folders and gzip streams that were
 * named through import.h, and keeps their runs in a temporary file before any is played. */
#pragma once

#include "common/base/settings.h"
#include "worker/replay/value_file.h"

#define PLAN_MAX_PROBLEMS 1000 /* More are said and counted, but not kept for the reports. */

struct plan_options {
    const struct text_list *paths;                  /* "-" is standard input. */
    const struct text_list *tools;                  /* As for import.h. */
    const struct text_list *only;                   /* The names of the runs wanted. Empty for all. */
    PRINTF(1) void (*say)(const char *format, ...); /* Gets each problem as it is found. */
};

struct plan {
    struct value_file runs;
    int64_t run_count, step_count, problem_count;
    json_t *problems; /* Each has `file`, `message` and maybe `line`. */
    char digest[65];  /* Of the runs. */
};

/* Bad input is a problem, not a failure. Call plan_close() whatever it returns. */
int plan_read(struct plan *plan, const struct plan_options *options, struct error *err);
void plan_close(struct plan *plan);
