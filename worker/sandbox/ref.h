/* How a sandbox is asked for, and how it is found again. Both sandboxes.h and backend.h use these types. */
#pragma once

#include "common/base/value.h"
#include "worker/sandbox/snapshot.h"

/* All that another worker needs to find a sandbox. Stored in Redis, so it holds no secret. */
struct sandbox_ref {
    char id[40];       /* Chosen by the fleet, [a-z0-9-]. Docker's name for the container. */
    char backend[16];  /* The backend's name. */
    char site[40];     /* [a-z0-9-]: one engine, run directory or account. Lasts as long as its sandboxes can. */
    char address[256]; /* Where a worker elsewhere could dial the site, or empty. */
    char handle[128];  /* The backend's own name for it, or empty. */
};

struct sandbox_spec {
    const char *id, *fleet, *namespace; /* The last two become labels. */
    const json_t *options;              /* From policy_options(). */
    const json_t *stated;               /* The job's own `sandbox` map, or NULL. What it names must be enforced. */
    const char *secret;                 /* The namespace's. It must never enter a sandbox. */
    /* Or NULL. The sandbox goes on from it, but with the keys of its own id, no owner, no journal and a job count of 0.
     * Its options must be those of the sandbox that it was taken of. */
    struct snapshot *snapshot;
    bool for_one_job; /* It will probably have no session. This only chooses what to make fast. */
};

typedef void created_fn(void *arg, const struct sandbox_ref *ref, const struct error *err);
typedef void site_listed_fn(void *arg, const struct sandbox_ref *refs, size_t count, const struct error *err);
