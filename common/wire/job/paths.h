/* The paths in a job. In normal form a path has no empty, `.` or `..` part, and is absolute, or begins with `~` for the
 * home folder, or else is relative to the session's working directory, which is ".". A relative path whose first part
 * is `~` keeps "./" before it. A path is judged here by its text alone: the guest is what refuses symbolic links that
 * lead where they may not. */
#pragma once

#include "common/base/error.h"
#include "common/base/value.h"

#define WORKSPACE "/workspace" /* The working directory, unless the session has another. */
#define PATH_MAX_BYTES 4000

/* The text has at most PATH_MAX_BYTES. Returns NULL with err saying what the path "must" be. */
json_t *job_path_normalise(const char *text, struct error *err);

/* Each takes a body in normal form, and looks at its `path` and those of its `files`. */

/* A body in which the paths under WORKSPACE are relative, which is the only form that release 0.1.0 has. */
json_t *job_paths_made_relative(json_t *body);
bool job_paths_leave_workspace(const json_t *body);
/* Fails, naming the field, if one is outside every folder that a default sandbox lets file ops use. */
int job_paths_check_default_roots(const json_t *body, struct error *err);
