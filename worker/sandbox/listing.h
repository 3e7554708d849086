/* Lists the sandboxes of one site. Unlike sandboxes_list(), it tells a site that does not answer from an empty one.
 * Loop thread only. */
#pragma once

#include "worker/sandbox/sandboxes.h"

typedef void listing_fn(void *arg, const struct sandbox_ref *refs, size_t count, const struct error *err);
/* `site` is one of sandboxes_sites(). done runs exactly once, in bounded time, and may run before this returns. */
void listing_start(struct sandboxes *all, const char *site, const char *fleet, const char *namespace, listing_fn *done,
                   void *arg);
