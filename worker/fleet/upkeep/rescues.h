/* Writes checkpoints of idle sessions whose sandboxes are about to be lost, for a drain, an eviction or a deadline.
 * Such a save is not a job: a Redis script hands the session out, and accepts the checkpoint only if no job has started
 * since. */
#pragma once

#include "worker/fleet/tenant.h"

#define RESCUES_MAX 8 /* The most saves that the caller should run at once. */

/* err is NULL if the checkpoint is now in `saved`, and ERROR_GONE only if the sandbox has gone. */
typedef void rescue_ended_fn(void *arg, const char *sandbox_id, const struct error *err);

struct rescues {
    struct tenant *tenant;
    struct rescue *running;
    /* Each is {session, sandbox, count, began, checkpoint, snapshot}. The owner removes those that Redis has been told.
     */
    json_t *saved;
    rescue_ended_fn *ended;
    void *arg;
};

struct rescues rescues_open(struct tenant *tenant, rescue_ended_fn *ended, void *arg);
void rescues_start(struct rescues *rescues, json_t *session); /* From order_save() of sessions.lua. */
/* Whether a save may take a snapshot. False in the second half of a drain, which is kept for the far quicker
 * checkpoints that every session needs. */
bool rescues_may_snapshot(const struct rescues *rescues);
void rescues_skip_snapshots(struct rescues *rescues); /* For the saves that are under way. */
size_t rescues_count(const struct rescues *rescues);
json_t *rescues_sandboxes(const struct rescues *rescues); /* A new array of the ids of those that are being saved. */
json_t *rescues_sessions(const struct rescues *rescues);  /* Likewise of their names. */
void rescues_abandon(struct rescues *rescues);            /* `ended` does not run for them. */
void rescues_close(struct rescues *rescues);              /* With none running. */
