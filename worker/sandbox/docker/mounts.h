/* The files that a worker on its engine's machine mounts read-only in each container, to avoid the engine's slowest
 * work. They all lie in one folder of the run directory, which code cannot list. Sandboxes work without them. */
#pragma once

#include "common/base/error.h"

/* Paths, from malloc(). */
struct docker_mounts {
    char *folder; /* Holds the sockets of receiver.h. */
    char *guest;  /* Saves uploading it. NULL if the run directory forbids execution. */
    char *hosts;  /* Saves having the engine set up a network that is empty. */
};

/* Makes the files that are missing. That writes a megabyte or two on the caller's thread, normally only once. */
int docker_mounts_renew(struct docker_mounts *mounts, const char *run_dir, struct error *err);
void docker_mounts_free(struct docker_mounts *mounts);
