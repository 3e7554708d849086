/* Links to sessions' guests that leave their owners alone, for concurrent jobs and forwarded ports. Any worker that
 * reaches a sandbox may have one. All who observe a sandbox share one link, which is closed once it has long been
 * unused, unless the sandbox has `hosts`. It is apart from the owner's link, so that what travels on it delays no job.
 */
#pragma once

#include "worker/fleet/tenant.h"
#include "worker/sandbox/link.h"

struct observers;

/* They never run inside a call for the same observer. */
struct observer_hooks {
    void (*ready)(void *owner);
    /* The observer is detached already. The link is closed when this returns, so close what uses it. The kinds of error
     * are those of link_hooks.broken. */
    void (*broken)(void *owner, const struct error *err);
};

/* A member of its owner's struct, which must detach it before it is freed. */
struct observer {
    const struct observer_hooks *hooks;
    void *owner;
    struct shared_link *shared; /* From here on, only observers.c sets them. */
    bool awaits_link;
    struct observer *prev, *next;
};

/* Borrows tenant. `called` follows each round of hooks that a link has caused. */
struct observers *observers_open(const struct tenant *tenant, void (*called)(void *arg), void *arg);
void observers_tick(struct observers *all);
void observers_forget_destroyed(struct observers *all, const char *sandbox_id);
void observers_disconnect_all(struct observers *all, const struct error *why);
void observers_close(struct observers *all); /* After observers_disconnect_all(). */

/* The observer must be detached. True if the link is ready; otherwise a hook follows. options are the session's. */
bool observer_attach(struct observers *all, struct observer *observer, const struct sandbox_ref *ref,
                     const json_t *options);
struct link *observer_link(const struct observer *observer); /* Once it is ready. */
void observer_detach(struct observer *observer);             /* Idempotent. */
