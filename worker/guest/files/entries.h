/* Describes a file for a result or a watch's event. docs/files.md lists an entry's fields. */
#pragma once

#include "worker/guest/files/workspace.h"

/* One file. */
struct entry {
    const char *shown; /* What the result calls it. */
    const char *plain; /* Below workspace_top(). */
    int parent_fd;
    const char *name;
    const struct stat *info; /* Of a link itself. */
};

json_t *entry_describe(const struct entry *entry);
/* `names` is a map in which it remembers users and groups, for the entries of one result. */
json_t *entry_describe_in_detail(const struct entry *entry, json_t *names);
/* The same for a path. NULL with errno. */
json_t *entry_look_up(const char *shown, const char *plain, json_t *names);
