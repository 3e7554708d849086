/* The worker's interface to sandboxes, whatever their backend. It opens a site (one engine, run directory or
 * account) for each backend that the operator allows, and passes each call to the right site through backend.h.
 * link.h then connects to the guest in a sandbox.
 *
 * Loop thread only. Each call ends in bounded time, and its callback runs exactly once, never before the call
 * returns. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"
#include "common/base/value.h"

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
};

struct sandboxes;

/* Whether the Docker engine that the environment names answers within a second and has the image. It pulls nothing.
 * Blocks, so it is for choosing a backend before any loop runs. `why` says what is missing. */
bool sandboxes_docker_is_ready(const char *image, struct error *why);

/* Borrows both. Touches no service; ERROR_INVALID names a bad setting or variable. Logs a warning if --image is not
 * what will be run. */
struct sandboxes *sandboxes_open(uv_loop_t *loop, const struct settings *settings, struct error *err);
/* Succeeds once every backend answers, its site is known and its default image is there (pulling it may take
 * minutes). The error names the backend. ERROR_INVALID means that trying again is of no use. */
void sandboxes_prepare(struct sandboxes *all, done_fn *done, void *arg);
/* The names of the sites that this worker can reach, as an array, lent. A site stays in it through an outage. */
const json_t *sandboxes_sites(const struct sandboxes *all);
/* Dials ref's address in the background. If the engine there proves to be ref's site, it joins the list. Cheap to
 * repeat. */
void sandboxes_discover(struct sandboxes *all, const struct sandbox_ref *ref);

/* Copies spec. On success the guest is starting, and link_open() waits for it. ERROR_INVALID means that the options
 * cannot be enforced or the image cannot be used. After any failure a sandbox may remain, for the sweep. */
typedef void created_fn(void *arg, const struct sandbox_ref *ref, const struct error *err);
void sandboxes_create(struct sandboxes *all, const struct sandbox_spec *spec, created_fn *created, void *arg);
/* Copies ref. Succeeds once the sandbox and its processes are gone, or if they were already. */
void sandboxes_destroy(struct sandboxes *all, const struct sandbox_ref *ref, done_fn *done, void *arg);
/* Lists the sandboxes that have both labels, in any state, on each site that answers. */
typedef void listed_fn(void *arg, const struct sandbox_ref *refs, size_t count);
void sandboxes_list(struct sandboxes *all, const char *fleet, const char *namespace, listed_fn *listed, void *arg);

/* Takes all, whose links must be closed. Pending calls fail before this returns. Sandboxes live on. */
void sandboxes_close(struct sandboxes *all);
