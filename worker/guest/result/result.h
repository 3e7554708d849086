/* Builds a job's `result` frame from its output, its changed files and what its kernel sent. Each field is bounded
 * here, so that the frame always fits; what is too large for it becomes a blob. */
#pragma once

#include "worker/guest/files/changes.h"
#include "worker/guest/result/capture.h"

struct result {
    json_t *frame;
    struct capture output[2];
    struct blobs blobs;
    json_t *files, *displays;
    int64_t omitted;
    size_t path_bytes;
    bool value_too_large, warned_of_rounding;

    int file_fd;  /* Of read_file's one artifact. */
    int spool_fd; /* Holds the parts, one after another. */
    int64_t spooled, allowance;
    int64_t spool_bytes; /* The file's size, which stays when a part is dropped. */
    json_t *part;        /* The header of the part that is arriving. */
    int64_t part_at;
};

void result_init(struct result *result, const struct workspace *workspace, int64_t allowance);
void result_free(struct result *result);

/* A kernel's `part`: its header, its bytes in pieces, then its end. */
void result_begin_part(struct result *result, json_t *header);
void result_continue_part(struct result *result, const char *bytes, size_t len);
void result_end_part(struct result *result);

/* Whether a map's `status` is one after which the fleet frees the job's id and takes no checkpoint. */
bool result_says_nothing_ran(const json_t *map);
size_t result_decoded_bytes(const char *json, size_t len); /* About how much memory it takes once decoded. */
bool result_is_deeper(json_t *value, int levels);
PRINTF(2) void result_warn(struct result *result, const char *format, ...); /* Appends to the job's stderr. */
/* Says on stderr, once, if the data holds an integer that no double equals. */
void result_warn_of_rounding(struct result *result, json_t *data);
void result_set_value(struct result *result, json_t *value);
/* Adds as artifacts the files that have changed since changes_begin(). The other arguments are changes_collect()'s. */
void result_add_changes(struct result *result, struct changes *changes, pid_t mapper, const json_t *patterns);
/* Adds the range as an artifact, and takes ownership of its descriptor. Call it at most once for a result. */
void result_take_file(struct result *result, const char *path, mode_t mode, struct blob range);
/* Takes the value, the texts and the error of a kernel's `done`, but never a status. */
void result_take_done(struct result *result, const json_t *done);
/* Sets the status and the error from a map of `status`, `name` and `message`. A traceback stays. */
void result_set_error(struct result *result, const json_t *map);
void result_drop_value(struct result *result); /* Drops the value's repr too. */
void result_seal(struct result *result);       /* Adds the output and the artifacts to the frame. */
