/* Describes a file for a result or a watch's event. docs/using/files.md lists an entry's fields. */
#pragma once

#include "worker/guest/process/sandbox.h"

/* One file. */
struct entry {
    const char *shown; /* What the result calls it. */
    const char *plain; /* Below workspace_top(). */
    int parent_fd;
    const char *name;
    const struct stat *info; /* Of a link itself. */
};

/* For the entries of one result. It borrows both. */
struct describer {
    const struct sandbox *sandbox;
    json_t *names; /* A map, at first empty, in which it remembers users and groups. */
};

json_t *entry_describe(const struct entry *entry);
json_t *entry_describe_in_detail(const struct describer *describer, const struct entry *entry);
/* The same for a path. NULL with errno. */
json_t *entry_look_up(const struct describer *describer, const char *shown, const char *plain);
