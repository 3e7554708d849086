/* Destroys sandboxes, but only those that a Redis script has ordered destroyed. It also asks the scripts to end idle
 * and overdue sessions, saves those that a deadline suspends, and periodically lists the backend's sandboxes so that
 * Redis can name the orphans among them. */
#pragma once

#include "worker/fleet/redis/call.h"
#include "worker/sandbox/sandboxes.h"

struct reaper;

typedef void destroyed_fn(void *arg, const char *sandbox_id);

struct reaper *reaper_open(struct tenant *tenant, destroyed_fn *destroyed, void *arg); /* Borrows all. */
void reaper_tick(struct reaper *reaper);

/* Deletes the checkpoints and destroys the sandboxes that a script's reply names. Returns whether it names a sandbox.
 * If so, `done`, which may be NULL, runs once the first is gone or could not be destroyed. */
bool reaper_carry_out(struct reaper *reaper, const struct script_reply *reply, done_fn *done, void *arg);
/* Asks Redis for an order to destroy a spare. A ref with only an id was not created, as far as is known. */
void reaper_discard(struct reaper *reaper, const struct sandbox_ref *ref);
/* Destroys without an order. Only for the embedded stack, where no other worker can want the sandbox. */
void reaper_destroy_now(struct reaper *reaper, const struct sandbox_ref *ref);
/* The embedded stack's Redis keeps only the newest results, so that its memory does not follow the rate of jobs. This
 * notes one, with the time when its job was sent. In a fleet it does nothing. */
void reaper_note_result(struct reaper *reaper, const char *id, int64_t sent_at_ms);

bool reaper_is_destroying(const struct reaper *reaper);
bool reaper_is_idle(const struct reaper *reaper); /* It destroys nothing, and has told Redis of all that it did. */
void reaper_stop(struct reaper *reaper);          /* Abandons its saves. */
void reaper_close(struct reaper *reaper);
