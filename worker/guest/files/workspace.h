/* Resolves, opens, walks and removes paths without leaving the workspace. Every file op goes through it.
 *
 * A user's path is first resolved to a plain one: relative, with no link, `.` or `..` in it, and empty for the
 * workspace itself. Only plain paths are opened, and never through a link, so a process that swaps a folder for a
 * link in between gains nothing. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <sys/stat.h>

#include "worker/guest/failure.h"

#define WORKSPACE_MAX_DEPTH 128

struct workspace {
    const char *path;
    int fd;
};

/* The path need not exist. Without follow_last, a link at its end is itself what is meant. */
int workspace_resolve(const struct workspace *workspace, const json_t *path, bool follow_last, char plain[PATH_MAX],
                      struct failure *failure);

/* These take plain paths, and fail with errno. */
int workspace_open(const struct workspace *workspace, const char *plain, int flags);
/* The folder that holds it, as O_PATH. *name points into plain. */
int workspace_open_parent(const struct workspace *workspace, const char *plain, const char **name);

/* Calls visit for each entry below a folder, and enters the folders for which it returns true. Returns how
 * many of those it could not search in full: one may be locked, below WORKSPACE_MAX_DEPTH, or hold too long a path. */
typedef bool visit_fn(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info);
int workspace_walk(const struct workspace *workspace, const char *plain, visit_fn *visit, void *arg);

/* Each removes folders too, of any depth and mode, but enters no link and no other file system. */
int tree_remove(int parent_fd, const char *name);
int tree_empty(int folder_fd);
