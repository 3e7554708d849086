/* A template is a Python process that has imported --preload and runs no job. Forking a sandbox from one is much
 * faster than starting Bubblewrap and Python. This module keeps a few of them, one for each namespace, image,
 * network setting and CPU count. Each call blocks; any thread. */
#pragma once

#include "worker/sandbox/bwrap/start.h"
#include "worker/sandbox/local/launch.h"

struct templates *templates_open(const struct text_list *preload); /* Borrows preload. */
void templates_close(struct templates *all);                       /* Their sandboxes live on. Takes NULL too. */

/* Runs guest's arguments, with its descriptors and in its cgroup, as the first process of a new sandbox, and returns
 * that pid. Or returns -1, and the caller must start Bubblewrap instead. Sets *child if there is a new process to
 * reap. */
pid_t templates_fork(struct templates *all, const struct local_machine *machine, const struct local_plan *plan,
                     const struct launch *guest, pid_t *child);
