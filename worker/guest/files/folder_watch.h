/* A `watch` job's view of a folder: it turns inotify's events into lines of JSON, which programs.c keeps as it does a
 * program's output. docs/using/files.md describes the events. */
#pragma once

#include "common/base/buffer.h"
#include "worker/guest/process/sandbox.h"

#define FOLDER_WATCH_MAX_FOLDERS 10000

struct folder_watch;

/* Takes the job's `path`, `recursive`, `details`, `run_as` and `owner`. Borrows sandbox. NULL on failure. */
struct folder_watch *folder_watch_open(const struct sandbox *sandbox, const json_t *body, struct failure *failure);
int folder_watch_fd(const struct folder_watch *watch);                  /* Readable when there are events. */
json_t *folder_watch_path(const struct folder_watch *watch);            /* Absolute. A new reference. */
bool folder_watch_read(struct folder_watch *watch, struct buffer *out); /* Appends. False once the folder has gone. */
void folder_watch_close(struct folder_watch *watch);                    /* Takes it, or NULL. */
