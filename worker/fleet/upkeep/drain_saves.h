/* While the worker drains, writes a checkpoint of each idle session that no other worker could adopt, so that the
 * session outlives this machine. A save is not a job: Redis accepts it only if no job has started in the meantime. */
#pragma once

#include "worker/fleet/upkeep/reaper.h"

struct drain_saves;

/* Borrows all. has_tasks says whether any job is left, which could yet leave a session to save. */
struct drain_saves *drain_saves_open(struct tenant *tenant, struct reaper *reaper, bool (*has_tasks)(void *arg),
                                     void *arg);
void drain_saves_tick(struct drain_saves *saves);
bool drain_saves_are_done(const struct drain_saves *saves);
/* The drain is over. Reports the last saves, and asks how many idle sessions are left that no other worker could adopt.
 */
void drain_saves_finish(struct drain_saves *saves);
int64_t drain_saves_unsaved(const struct drain_saves *saves); /* That number, or -1 unless Redis has given it. */
void drain_saves_abandon(struct drain_saves *saves);
void drain_saves_close(struct drain_saves *saves);
