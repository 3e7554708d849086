/* The run is the one form that every importer makes and that the player reads. It is plain JSON, with binary data as
 * base64.
 *
 * A run is a map of `name`, `file`, `line`, `format`, `steps`, and maybe a `note` for the reader. A step has:
 *
 *   place       Where it is in the file, in words.
 *   job         What to send, without id or session. A step that cannot run has none, but may have `tool`, a name.
 *   skip        Why it is not compared. If it has a job it still runs, since later steps may need its effects.
 *   setup       True if it belongs to the session that this one was forked from: it runs, and is not counted.
 *   tool_calls  As in a recording.
 *   result      The fields of a reply that were recorded. An absent one is unknown; a null one is known to be empty.
 *
 * Formats that know less than a reply put these in `result`:
 *
 *   output      Both streams, the value and the error, in one text.
 *   echoes      True if the tool is known to put a cell's value in `output`.
 *   parsed      What the result is if `output` is not the code's own text but the tool's JSON.
 *   failed      True if the status was not `ok`.
 *   figures     A list of `media_type` and `data`, drawn by a renderer that is not ours. */
#pragma once

#include "common/base/memory.h"
#include "common/base/value.h"

#define RECORDING_VERSION 1
#define REPLAY_MARK "sandfleet_replay"         /* In the `meta` of the jobs that a replay sends. */
#define PATH_ERRORS "FileNotFound InvalidPath" /* Rejections that tell of the workspace, and so are behaviour. */
#define JOB_FILES_MAX_BYTES (128 * MIB)        /* Of the input files of one job. */
