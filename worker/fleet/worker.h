/* One worker, from start to exit. It opens the real I/O modules, waits for its dependencies, and then drives the
 * decisions of fleet.h from the event loop. Loop thread only. */
#pragma once

#include <uv.h>

#include "common/base/error.h"
#include "common/base/settings.h"

struct worker;

struct worker_hooks {
    void (*ready)(void *arg); /* Once: every dependency has answered, and jobs are being read. May be NULL. */
    /* Once, and the worker is then freed; the loop runs dry soon after. err is set if it could not go on. */
    done_fn *stopped;
    /* It has taken the records of that partition before the offset. May be NULL. */
    void (*read_up_to)(const char *topic, int32_t partition, int64_t offset);
};

/* Borrows all. Waits for its dependencies, saying which it waits for. NULL for a bad setting. */
struct worker *worker_start(uv_loop_t *loop, const struct settings *settings, const struct worker_hooks *hooks,
                            void *arg, struct error *err);
/* Stops within the drain timeout; at once if called again. The embedded stack's worker destroys its sandboxes. */
void worker_drain(struct worker *worker);
