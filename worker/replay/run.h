/* The run is the one form that every importer makes and that the player reads. It is plain JSON, with binary data as
 * base64.
 *
 * A run is a map of `name`, `file`, `line`, `format` and `steps`. It may also have:
 *
 *   note         For the reader.
 *   agent        The name of the program that wrote the log.
 *   sandbox      Options that its jobs must have.
 *   preferred    Options that its jobs should have if the fleet allows them: `image`, `writable` and `workdir`.
 *   sessionless  True if its one job had no session.
 *
 * A step has:
 *
 *   place       Where it is in the file, in words.
 *   job         What to send, without id or session. A step that cannot run has none, but may have `tool`, a name.
 *   code        What the model wrote, if the job wraps that in something else.
 *   edit        True if the job needs edit/editor.py appended to its `stdin`.
 *   skip        Why it is not compared. If it has a job it still runs, since later steps may need its effects.
 *   setup       True if it only prepares the session, as the steps before a fork do: it runs, and is not counted.
 *   tool_calls  As in a recording.
 *   result      The fields of a reply that were recorded. An absent one is unknown; a null one is known to be empty.
 *
 * Formats that know less than a reply put these in `result`:
 *
 *   output      Both streams, the value and the error, in one text.
 *   echoes      True if the tool is known to put a cell's value in `output`.
 *   parsed      What the result is if `output` is not the code's own text but the tool's JSON.
 *   failed      True if the status was not `ok`.
 *   figures     A list of `media_type` and `data`, drawn by a renderer that is not ours.
 *   terminal    True if the output may have passed through a terminal, which merges the streams.
 *   cleared     True if only the end of the output was kept.
 *   updated     True if the output's displays are left out, since they were changed later.
 *   hides_errors  True if an empty `output` may stand for an exception. */
#pragma once

#include "common/base/memory.h"
#include "common/base/value.h"

#define RECORDING_VERSION 1
#define REPLAY_MARK "sandfleet_replay"         /* In the `meta` of the jobs that a replay sends. */
#define PATH_ERRORS "FileNotFound InvalidPath" /* Rejections that tell of the workspace, and so are behaviour. */
#define RESULT_CUT_MARK "[truncated]"          /* A line of `output` where a known program left some out. */
#define JOB_FILES_MAX_BYTES (128 * MIB)        /* Of the input files of one job. */

static inline void step_skip(json_t *step, const char *reason) {
    json_object_set_new(step, "skip", json_string(reason));
}
