/* Implements worker/sandbox/listing.h on the backend's own call. */
#include "worker/sandbox/listing.h"

#include <stdio.h>

#include "worker/sandbox/sites.h"

void listing_start(struct sandboxes *all, const char *site, const char *fleet, const char *namespace, listing_fn *done,
                   void *arg) {
    struct sandbox_ref anywhere = {.id = "any"};
    (void)snprintf(anywhere.site, sizeof anywhere.site, "%s", site);
    struct error err;
    struct site *found = sandboxes_find(all, &anywhere, &err);
    if (found)
        found->backend->list(found, fleet, namespace, done, arg);
    else
        done(arg, NULL, 0, &err);
}
