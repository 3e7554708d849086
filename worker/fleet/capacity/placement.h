/* Puts new sandboxes where there is room, whichever worker read their jobs. It tells Redis what this worker has free
 * for one namespace, and asks it for other workers' vacancies on behalf of the jobs that should not wait here.
 *
 * All of it is advice. Redis gives a token with each vacancy, and counts that as taken until the worker reports the
 * token, but a worker that gets a job still waits for its own scheduler, and may give the job back. */
#pragma once

#include "worker/fleet/capacity/scheduler.h"

struct placement;

/* Borrows all. */
struct placement *placement_open(const struct tenant *tenant, struct scheduler *scheduler);
void placement_tick(struct placement *placement);
void placement_update(struct placement *placement); /* After each run of the scheduler. Calls Redis if there is need. */
bool placement_read_mail(struct placement *placement, const json_t *message); /* False if it is about a job. */
void placement_spend_token(struct placement *placement, const char *token);   /* Its job has a ticket, or has ended. */
/* Whether the worker has the room, and is idle enough, to take a session that another one holds. */
bool placement_may_adopt(const struct placement *placement);
int64_t placement_free_sandboxes(const struct placement *placement); /* With the default options. Spares count. */
void placement_close(struct placement *placement);
