/* Makes a worker's decisions, and does no I/O. It puts together each namespace's lease, backlog, tasks, pool and
 * reaper, drives their clocks, and stops them in order. It reaches the world only through the modules in fleet_io,
 * kafka/intake.h and the clock, so the simulation links it against models of those. Loop thread only. */
#pragma once

#include "common/net/redis/connection.h"
#include "worker/fleet/kafka/backlog.h"
#include "worker/fleet/tenant.h"

struct fleet;

/* One namespace's present state, for the metrics. */
struct fleet_gauges {
    int64_t running_jobs, waiting_jobs, longest_wait_ms, sandboxes, spares, partitions, backlog_bytes, deferred_jobs;
    int64_t free_slots, free_sandboxes, healthy;
};

/* Borrows what io points to. The id has no '+'. */
struct fleet *fleet_open(const struct fleet_io *io, const char *worker_id);
/* By the namespace's index in the settings. */
const struct tenant *fleet_tenant(const struct fleet *fleet, size_t index);
struct backlog *fleet_backlog(const struct fleet *fleet, size_t index);
struct observers *fleet_observers(const struct fleet *fleet, size_t index);
struct fleet_gauges fleet_gauges(const struct fleet *fleet, size_t index);

bool fleet_has_joined(const struct fleet *fleet);
const struct error *fleet_fault(const struct fleet *fleet); /* Why it cannot go on, or NULL. */

void fleet_tick(struct fleet *fleet); /* Every FLEET_TICK_MS, and when Redis is back. */
void fleet_mail(struct fleet *fleet, const char *channel, struct bytes message); /* From any of mail_channels(). */

/* Stopping, in order; any but the last two may be cut short. */
void fleet_drain(struct fleet *fleet); /* Starts no more jobs. Those that run end here, or are adopted. */
bool fleet_is_drained(const struct fleet *fleet);
void fleet_leave(struct fleet *fleet); /* Gives up the lease and the jobs that still run. */
bool fleet_has_left(const struct fleet *fleet);
/* Logs what the drain left undone. Fails if that includes idle sessions that would be lost with this machine. */
int fleet_report_drain(const struct fleet *fleet, struct error *err);
void fleet_stop(struct fleet *fleet);  /* Closes its links and runs, and starts no more I/O. */
void fleet_close(struct fleet *fleet); /* Takes fleet, once the modules in fleet_io have been closed. */
