/* The folders under --changes-dir, in which writable sandboxes keep their changes to the image. `ID.changes` has a file
 * `ID.changes.lock` beside it, which the sandbox's guest holds locked. So any worker can tell a folder whose sandbox
 * has ended, whatever became of the worker that made it and of the run directory. Each call blocks; any thread. */
#pragma once

#include "common/base/error.h"

int changes_dir_prepare(const char *changes_dir, struct error *err); /* Makes it. ERROR_INVALID if it cannot serve. */
/* Returns the new folder's path, to be freed, or NULL. Sets lock_fd, also on failure, to a descriptor that keeps the
 * folder while it is open. ERROR_INVALID if the directory cannot serve. */
char *changes_folder_make(const char *changes_dir, const char *id, int *lock_fd, struct error *err);
int changes_folder_remove(const char *changes_dir, const char *id, struct error *err); /* Succeeds if there is none. */
void changes_dir_sweep(const char *changes_dir); /* Removes the folders of all sandboxes that have ended. */
