/* Turns a request of SandboxFusion's /run_code into the jobs that carry it out. No I/O. */
#pragma once

#include "common/base/memory.h"
#include "common/base/value.h"

#define RUN_CODE_INLINE_BYTES (256 * KIB) /* Of a request's files together. The rest must pass through the store. */

/* The jobs run in this order. The first has every file, as binary `data`. */
struct run_plan {
    json_t *compile; /* NULL for a language that needs no compiler. */
    json_t *run;
    json_t *reads; /* A list, with a job for each of `fetch_files`. */
    bool has_session;
};

/* A plan of several jobs uses `session`. ERROR_INVALID names the field. Either way, clear the plan afterwards. */
int run_plan_make(struct run_plan *plan, const json_t *request, const char *session, struct error *err);
void run_plan_clear(struct run_plan *plan);
