/* Makes a recording for `sandfleet record`. It scans the topics, groups their records by job id, and hands out one
 * line for each job in the order in which the jobs ran. It blocks. */
#pragma once

#include "worker/replay/attachments.h"
#include "worker/replay/group_file.h"

struct record_options {
    struct text_list sessions;  /* Empty for every job but a replay's. */
    int64_t since_ms, until_ms; /* Of a job's timestamp. */
    int64_t wait_ms;
    PRINTF(1) void (*say)(const char *format, ...); /* Gets each gap as it is found. */
};

/* The caller sets the first two fields, and leaves the rest zero. */
struct recorder {
    struct attachments attachments;
    const struct record_options *options;
    int64_t jobs, unanswered, invalid;
    int64_t gaps; /* What the recording should have had, and lacks. */
    struct group_file lines;
};

int recorder_read(struct recorder *recorder, struct error *err);
json_t *recorder_next(struct recorder *recorder); /* The next line, with its files fetched, or NULL. */
int recorder_close(struct recorder *recorder, struct error *err);
