#include "worker/fleet/fleet.h"

#include <assert.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/wire/policy.h"
#include "worker/fleet/redis/mail.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/task/tasks.h"
#include "worker/fleet/upkeep/drain_saves.h"
#include "worker/fleet/upkeep/evictions.h"
#include "worker/fleet/upkeep/lease.h"

/* The modules that serve one namespace. */
struct part {
    struct fleet *fleet;
    struct tenant *tenant;
    struct lease *lease;
    struct reaper *reaper;
    struct survey *survey;
    struct pool *pool;
    struct observers *observers;
    struct placement *placement;
    struct backlog *backlog;
    struct drain_saves *saves;
    struct evictions *evictions;
    struct tasks tasks;
};

struct fleet {
    struct context context;
    struct retries retries;
    struct scheduler *scheduler;
    struct tenant *tenants;
    struct part *parts;
    size_t count;
    struct error fault;
};

#define FOR_PARTS(fleet, each)                                                                                         \
    for (struct part *each = (fleet)->parts; (each) < (fleet)->parts + (fleet)->count; (each)++)

static void run_scheduler(void *arg) {
    const struct part *part = arg;
    scheduler_run(part->fleet->scheduler);
}

/* Each job that had a link is offered again, and so learns whether it is still this worker's. */
static void on_lease_lost(void *arg, const struct error *why) {
    const struct part *part = arg;
    pool_disconnect_all(part->pool, why);
}

static void on_lease_refused(void *arg, const struct error *why) {
    const struct part *part = arg;
    part->fleet->fault = *why;
}

/* Redis now knows that this worker drains, so the next reader can adopt its jobs. A lone worker never gets this call:
 * it stays in the consumer group to commit the jobs that it finishes. */
static void on_replaceable(void *arg) {
    const struct part *part = arg;
    backlog_leave_group(part->backlog);
}

static json_t *claimed_sessions(void *arg) {
    const struct part *part = arg;
    return tasks_claimed_sessions(&part->tasks);
}

static void on_destroyed(void *arg, const char *sandbox_id) {
    const struct part *part = arg;
    pool_forget_destroyed(part->pool, sandbox_id);
    observers_forget_destroyed(part->observers, sandbox_id);
    scheduler_run(part->fleet->scheduler);
}

static void on_evicted(void *arg, const char *sandbox_id) {
    const struct part *part = arg;
    pool_discard_spare(part->pool, sandbox_id);
}

/* Redis has forgotten every spare. */
static void on_era_begun(void *arg) {
    const struct part *part = arg;
    while (pool_evict_spare(part->pool))
        continue;
}

static struct link *find_link(void *arg, const char *sandbox_id) {
    const struct part *part = arg;
    return pool_find_link(part->pool, sandbox_id);
}

static bool has_tasks(void *tasks) {
    return tasks_count(tasks) > 0;
}

static bool evict_spare(void *arg, const struct tenant *tenant) {
    const struct fleet *fleet = arg;
    FOR_PARTS (fleet, part)
        if (room_may_reclaim(scheduler_room(fleet->scheduler), tenant, part->tenant) && pool_evict_spare(part->pool))
            return true;
    return false;
}

/* Suspends the tenant's own sessions before those of other namespaces. */
static void suspend_idle(void *arg, const struct tenant *tenant, int64_t count) {
    const struct fleet *fleet = arg;
    for (size_t i = 0; i < fleet->count && count > 0; i++) {
        const struct part *part = &fleet->parts[(tenant->index + i) % fleet->count];
        if (room_may_reclaim(scheduler_room(fleet->scheduler), tenant, part->tenant))
            count -= pool_suspend_idle(part->pool, count);
    }
}

static void on_scheduled(void *arg) {
    const struct fleet *fleet = arg;
    FOR_PARTS (fleet, part)
        placement_update(part->placement);
}

static void part_open(struct part *part, struct fleet *fleet, struct tenant *tenant) {
    static const struct lease_hooks hooks = {.answered = run_scheduler,
                                             .lost = on_lease_lost,
                                             .refused = on_lease_refused,
                                             .replaceable = on_replaceable,
                                             .claimed_sessions = claimed_sessions};
    static const struct survey_hooks survey_hooks = {.begun = on_era_begun, .find_link = find_link};
    part->fleet = fleet;
    part->tenant = tenant;
    part->reaper = reaper_open(tenant, on_destroyed, part);
    part->survey = survey_open(tenant, part->reaper, &survey_hooks, part);
    part->lease = lease_open(tenant, part->survey, &hooks, part);
    part->pool = pool_open(tenant, fleet->scheduler, part->reaper);
    part->observers = observers_open(tenant, run_scheduler, part);
    part->placement = placement_open(tenant, fleet->scheduler);
    part->backlog = backlog_open(tenant, fleet->scheduler, &tasks_backlog_hooks, &part->tasks);
    part->saves = drain_saves_open(tenant, part->reaper, has_tasks, &part->tasks);
    part->evictions = evictions_open(tenant, part->reaper, on_evicted, part);
    part->tasks.services = (struct task_services){.tenant = tenant,
                                                  .scheduler = fleet->scheduler,
                                                  .placement = part->placement,
                                                  .pool = part->pool,
                                                  .observers = part->observers,
                                                  .reaper = part->reaper,
                                                  .lease = part->lease};
}

struct fleet *fleet_open(const struct fleet_io *io, const char *worker_id) {
    const struct settings *settings = io->settings;
    struct fleet *fleet = memory_zeroed(sizeof *fleet);
    json_t *options = policy_options(settings, NULL);
    fleet->context = (struct context){.io = *io,
                                      .settings = settings,
                                      .default_options = options,
                                      .default_options_text = stored_text(options),
                                      .retries = &fleet->retries};
    (void)snprintf(fleet->context.worker_id, sizeof fleet->context.worker_id, "%s", worker_id);
    fleet->count = settings->namespaces.count;
    fleet->tenants = memory_zeroed(fleet->count * sizeof *fleet->tenants);
    fleet->parts = memory_zeroed(fleet->count * sizeof *fleet->parts);
    for (size_t i = 0; i < fleet->count; i++)
        fleet->tenants[i] =
            (struct tenant){.context = &fleet->context, .namespace = settings->namespaces.items[i], .index = i};
    static const struct scheduler_hooks hooks = {evict_spare, suspend_idle, on_scheduled};
    fleet->scheduler = scheduler_open(fleet->tenants, &hooks, fleet);
    for (size_t i = 0; i < fleet->count; i++)
        part_open(&fleet->parts[i], fleet, &fleet->tenants[i]);
    return fleet;
}

const struct tenant *fleet_tenant(const struct fleet *fleet, size_t index) {
    return &fleet->tenants[index];
}

struct backlog *fleet_backlog(const struct fleet *fleet, size_t index) {
    return fleet->parts[index].backlog;
}

struct observers *fleet_observers(const struct fleet *fleet, size_t index) {
    return fleet->parts[index].observers;
}

struct fleet_gauges fleet_gauges(const struct fleet *fleet, size_t index) {
    const struct part *part = &fleet->parts[index];
    return (struct fleet_gauges){.running_jobs = scheduler_used(fleet->scheduler, part->tenant, USAGE_SLOTS),
                                 .waiting_jobs = (int64_t)tasks_count_waiting(&part->tasks),
                                 .longest_wait_ms = tasks_longest_wait_ms(&part->tasks),
                                 .sandboxes = scheduler_used(fleet->scheduler, part->tenant, USAGE_SANDBOXES),
                                 .free_slots = room_free_slots(scheduler_room(fleet->scheduler), part->tenant),
                                 .free_sandboxes = placement_free_sandboxes(part->placement),
                                 .healthy = context_site(&fleet->context).healthy,
                                 .spares = scheduler_used(fleet->scheduler, part->tenant, USAGE_SPARES),
                                 .partitions = (int64_t)backlog_assigned_count(part->backlog),
                                 .deferred_jobs = (int64_t)backlog_deferred(part->backlog).records,
                                 .backlog_bytes = (int64_t)backlog_held_bytes(part->backlog)};
}

bool fleet_has_joined(const struct fleet *fleet) {
    FOR_PARTS (fleet, part)
        if (!part->tenant->joined)
            return false;
    return true;
}

const struct error *fleet_fault(const struct fleet *fleet) {
    return fleet->fault.kind ? &fleet->fault : NULL;
}

void fleet_tick(struct fleet *fleet) {
    FOR_PARTS (fleet, part) {
        lease_tick(part->lease);
        backlog_tick(part->backlog);
        if (fleet->context.leaving)
            continue;
        scheduler_tick(fleet->scheduler, part->tenant);
        tasks_tick(&part->tasks);
        pool_tick(part->pool);
        observers_tick(part->observers);
        placement_tick(part->placement);
        reaper_tick(part->reaper);
        survey_tick(part->survey);
        drain_saves_tick(part->saves);
        evictions_tick(part->evictions);
    }
    retries_tick(&fleet->retries);
    scheduler_run(fleet->scheduler);
}

void fleet_mail(struct fleet *fleet, const char *channel, struct bytes message) {
    if (fleet->context.leaving || fleet->context.stopped)
        return;
    scoped_json json_t *decoded = codec_decode(ENCODING_MSGPACK, message.data, message.len, &(struct error){0});
    FOR_PARTS (fleet, part)
        if (mail_is_for(part->tenant, channel) && !placement_read_mail(part->placement, decoded))
            tasks_read_mail(&part->tasks, decoded);
    scheduler_run(fleet->scheduler);
}

void fleet_drain(struct fleet *fleet) {
    fleet->context.draining = true;
    fleet->context.drain_began_ms = clock_steady_ms();
    FOR_PARTS (fleet, part) {
        if (fleet->context.settings->embedded) { /* Its jobs have no caller left, and its sandboxes no other worker. */
            tasks_end_all(&part->tasks);
            pool_destroy_all(part->pool);
        } else {
            tasks_drop_unstarted(&part->tasks);
        }
        lease_renew_now(part->lease);
    }
    fleet_tick(fleet);
}

static bool holds_sessions(const struct part *part) {
    return scheduler_used(part->fleet->scheduler, part->tenant, USAGE_SANDBOXES) > 0; /* A drain discards the spares. */
}

bool fleet_is_drained(const struct fleet *fleet) {
    FOR_PARTS (fleet, part) {
        bool reported =
            reaper_is_idle(part->reaper) && evictions_are_idle(part->evictions) && backlog_is_noted(part->backlog);
        /* The worker cannot save its sessions without Redis, so it waits for Redis until the drain times out. */
        if (!script_can_call(part->tenant) && holds_sessions(part) && !fleet->context.settings->embedded)
            return false;
        if (tasks_count(&part->tasks) || pool_is_creating(part->pool) || reaper_is_destroying(part->reaper) ||
            !drain_saves_are_done(part->saves) || (!reported && script_can_call(part->tenant)))
            return false;
    }
    return true;
}

void fleet_leave(struct fleet *fleet) {
    fleet->context.draining = fleet->context.leaving = true;
    FOR_PARTS (fleet, part) {
        backlog_tick(part->backlog);
        drain_saves_finish(part->saves); /* While it still has its lease. */
        lease_renew_now(part->lease);
    }
}

bool fleet_has_left(const struct fleet *fleet) {
    FOR_PARTS (fleet, part)
        if (!lease_has_ended(part->lease) && script_can_call(part->tenant))
            return false;
    return true;
}

int fleet_report_drain(const struct fleet *fleet, struct error *err) {
    int outcome = 0;
    FOR_PARTS (fleet, part) {
        const char *namespace = part->tenant->namespace;
        int64_t jobs = (int64_t)tasks_count(&part->tasks), unsaved = drain_saves_unsaved(part->saves);
        bool unknown = unsaved < 0 && holds_sessions(part);
        if (jobs || unsaved > 0 || unknown)
            log_warn("drain_incomplete", "{sssIso?}", "namespace", namespace, "unfinished_jobs", (json_int_t)jobs,
                     "unsaved_sessions", unsaved < 0 ? NULL : json_integer(unsaved));
        if (unknown)
            outcome =
                error_set(err, ERROR_TRANSIENT,
                          "the drain may have left sessions of %s unsaved, because Redis did not answer", namespace);
        else if (unsaved > 0)
            outcome = error_set(err, ERROR_TRANSIENT,
                                "the drain left %lld of the sessions of %s unsaved, and they last only as long as "
                                "their sandboxes: see --drain-timeout and the log",
                                (long long)unsaved, namespace);
    }
    return outcome;
}

void fleet_stop(struct fleet *fleet) {
    fleet->context.stopped = true;
    struct error why;
    error_set(&why, ERROR_TRANSIENT, "the worker is stopping");
    FOR_PARTS (fleet, part) {
        tasks_end_all(&part->tasks);
        pool_disconnect_all(part->pool, &why);
        observers_disconnect_all(part->observers, &why);
        drain_saves_abandon(part->saves);
        evictions_abandon(part->evictions);
        reaper_stop(part->reaper);
        survey_stop(part->survey);
    }
}

void fleet_close(struct fleet *fleet) {
    assert(fleet->context.stopped && !fleet->retries.scheduled);
    FOR_PARTS (fleet, part) {
        drain_saves_close(part->saves);
        evictions_close(part->evictions);
        backlog_close(part->backlog);
        placement_close(part->placement);
        pool_close(part->pool);
        observers_close(part->observers);
        reaper_close(part->reaper);
        lease_close(part->lease);
        survey_close(part->survey);
    }
    scheduler_close(fleet->scheduler);
    free(fleet->parts);
    free(fleet->tenants);
    free(fleet->context.default_options_text);
    json_decref(fleet->context.default_options);
    free(fleet);
}
