/* Tells Redis which of a namespace's sessions have forwarded connections, so that they are not suspended for room, and
 * which have had traffic, so that they do not fall idle. One call covers all of them. Loop thread only. */
#pragma once

#include "worker/fleet/tenant.h"

#define ACTIVITY_PERIOD_MS 2000
#define ACTIVITY_HOLD_MS (3 * ACTIVITY_PERIOD_MS) /* How long a report counts. */

/* *report is NULL when there is nothing to tell. traffic_at_ms is on the steady clock, or 0 if there was no traffic. */
void activity_add(json_t **report, const char *session, const char *sandbox_id, int64_t traffic_at_ms);
void activity_send(json_t **report, const struct tenant *tenant); /* Leaves it NULL. */
