/* Writes a set of files into the sandbox, all or none: a job's `files`, or the wheels of an install. Each is written
 * under a hidden name, pulled from the worker if it is not inline, and all are renamed together at the end. */
#pragma once

#include "worker/guest/process/sandbox.h"

struct delivery;

/* Borrows root and keeps a reference to files: maps of `path`, `mode`, and `text`, `data` or `uri`. Checks every
 * path. NULL on failure. */
struct delivery *delivery_open(const struct workspace *root, json_t *files, struct failure *failure);
/* The same for a job's `files`, which may be anywhere that places.h allows, and are written as its `run_as`. Those of
 * a concurrent job are not taken for artifacts of the job that is running. */
struct delivery *delivery_open_for_job(const struct sandbox *sandbox, const json_t *body, struct failure *failure);
/* Goes as far as it can: 1 once every file has its name, 0 if it waits for delivery_request()'s answer, or -1. */
int delivery_advance(struct delivery *delivery, struct failure *failure);
json_t *delivery_request(const struct delivery *delivery); /* An `input` frame, without its count. */
/* Forgets what has come of the file that it waits for. Another worker could read another version of it. */
void delivery_restart_file(struct delivery *delivery);
/* Takes an `input_data` frame: 1 if it was the answer, 0 if it answers an earlier request, or -1. */
int delivery_feed(struct delivery *delivery, const json_t *frame, struct failure *failure);
void delivery_close(struct delivery *delivery); /* Removes the files, unless they have their names. Takes NULL too. */
