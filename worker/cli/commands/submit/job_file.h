/* Reads the jobs of `sandfleet submit` from a file or a pipe, one at a time and without blocking the loop. A job
 * that cannot be read is reported with its line, and reading goes on. */
#pragma once

#include <uv.h>

#include "common/base/buffer.h"

enum job_file_step {
    JOB_FILE_JOB,
    JOB_FILE_ERROR, /* err says what is wrong at that line. Later jobs can still be read. */
    JOB_FILE_WAIT,  /* Until `readable` is called. */
    JOB_FILE_END,
};

struct job_file;

/* Takes fd. */
struct job_file *job_file_open(uv_loop_t *loop, int fd, void (*readable)(void *arg), void *arg);
/* Appends a job's JSON to `job`. It has been decoded, but not checked against the protocol. */
enum job_file_step job_file_next(struct job_file *file, struct buffer *job, int64_t *line, struct error *err);
void job_file_close(struct job_file *file);
