/* The limits of the worker's own machine, other than memory, that bound how many sandboxes it can hold. Other programs
 * count towards most of them too, so fewer may fit. Each call blocks; any thread. */
#pragma once

#include "common/base/settings.h"

struct machine_limit {
    const char *name; /* As an operator would set it. It is static. */
    int64_t sandboxes;
};

/* A worker keeps a connection to each sandbox, on every backend. This raises its limit on open files, and lowers
 * max_sandboxes, with a warning, if that is still too low. Running out would break its other connections too. */
void machine_limits_claim_files(struct settings *settings);
/* The one that allows the fewest Bubblewrap sandboxes. `proc` is PROC_FOLDER, and pids_cgroup may be NULL. */
struct machine_limit machine_limits_tightest(const char *proc, const char *pids_cgroup);
