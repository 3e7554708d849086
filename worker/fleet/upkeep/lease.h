/* The worker's membership of one namespace. A heartbeat renews its lease in Redis, and declares dead the workers whose
 * lease has run out. A worker that finds itself declared dead has lost all that it owned, and joins again under a new
 * name. */
#pragma once

#include "worker/fleet/upkeep/survey.h"

struct lease;

/* All but `claimed_sessions` run only from a reply of Redis. */
struct lease_hooks {
    void (*answered)(void *arg);                         /* After each heartbeat, whatever its outcome. */
    void (*lost)(void *arg, const struct error *why);    /* Other workers may now own its sessions. */
    void (*refused)(void *arg, const struct error *why); /* This release cannot serve the namespace. */
    void (*replaceable)(void *arg);         /* Redis knows that it drains, and other workers are there to take over. */
    json_t *(*claimed_sessions)(void *arg); /* The names of those whose job it may hold, to give up as it leaves. */
};

/* Borrows all. */
struct lease *lease_open(struct tenant *tenant, struct survey *survey, const struct lease_hooks *hooks, void *arg);
void lease_tick(struct lease *lease);
void lease_renew_now(struct lease *lease);
bool lease_has_ended(const struct lease *lease); /* Redis knows that the worker has left. */
void lease_close(struct lease *lease);
