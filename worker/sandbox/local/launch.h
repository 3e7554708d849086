/* Starts a program, such as Bubblewrap, that inherits nothing of the worker but the arguments and descriptors that
 * it is given. The child joins its cgroup and as a rule gives up root before it runs the program. Each call blocks; any
 * thread. */
#pragma once

#include <sys/types.h>

#include "common/base/settings.h"
#include "worker/sandbox/local/cgroup.h"

#define LAUNCH_MAX_FDS 24
#define LAUNCH_STAGE "/mnt"
#define LAUNCH_OVERLAY "root"
#define LAUNCH_UID 65533 /* The user that a root worker's programs run as. No distribution assigns it. */

/* All zeroes is an empty one. */
struct launch {
    struct text_list arguments; /* The first is the program's path. */
    int fds[LAUNCH_MAX_FDS];    /* Each becomes the descriptor of its index. */
    int fd_count, failure;      /* The errno of the first that could not be had. */
    const struct cgroup *cgroup;
    /* A folder that LAUNCH_UID could not reach by its own path, to be shown to the program alone at LAUNCH_STAGE. */
    const char *staged;
    /* Descriptors of namespaces, which the launch owns, or 0. With them, the program runs as their root. */
    int user_namespace, mount_namespace;
    /* With `folder`, the program starts there and stays root. With `layers` too, it has a mount namespace in which the
     * folder LAUNCH_OVERLAY there is a read-only overlay with those options. */
    const char *folder, *layers;
    const char *variable; /* NAME=VALUE, the program's whole environment; or NULL. */
};

__attribute__((sentinel)) void launch_add(struct launch *launch, ...); /* Copies each argument up to a NULL. */
PRINTF(2) void launch_addf(struct launch *launch, const char *format, ...);
/* Takes fd, or the -1 of a call that has just failed. Returns the program's number for it. */
int launch_pass(struct launch *launch, int fd);
/* Closes our descriptors, and returns the child's pid, which the caller reaps; or -1. The child has a session of its
 * own. If it cannot run the program, it says why on its stderr and exits. */
pid_t launch_start(struct launch *launch, struct error *err);
void launch_free(struct launch *launch);
