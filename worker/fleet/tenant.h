/* What every part of the fleet may read: the worker's settings and I/O modules, and the namespace that it works for.
 * It holds nothing of jobs, sandboxes or partitions, which belong to the modules that fleet.c puts together. */
#pragma once

#include "common/base/memory.h"
#include "common/base/settings.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/fleet/metrics/counters.h"
#include "worker/sandbox/sandboxes.h"

#define FLEET_TICK_MS 100
#define WORKER_ID_SIZE 80
#define MEMBER_ID_SIZE (WORKER_ID_SIZE + 12)
#define FLEET_ID_SIZE 33
#define FLEET_SECRET_DIGITS 64

/* The modules that do I/O. The simulation links models in their place. */
struct fleet_io {
    const struct settings *settings;
    struct redis *redis;
    struct producer *producer;
    struct producer *audit;      /* A producer that batches audit records, or NULL to send them with the replies. */
    struct sandboxes *sandboxes; /* Prepared. */
    struct runner *runner;
    struct checkpoints *checkpoints;
    struct store *store;
    const char *address; /* Where gateways reach this worker, or NULL. */
};

/* The same for all of a worker's namespaces. Only fleet.c changes it, apart from the times of the last outage logs. */
struct context {
    struct fleet_io io;
    const struct settings *settings;
    char worker_id[WORKER_ID_SIZE];
    json_t *default_options;    /* Of a sandbox whose job states none. */
    char *default_options_text; /* The same, as Redis stores them. */
    struct retries *retries;
    bool draining, leaving, stopped; /* The stages of stopping; see fleet.h. */
    int64_t drain_began_ms;
    int64_t kafka_logged_at_ms, redis_logged_at_ms, backend_logged_at_ms;
};

/* One namespace that the worker serves. */
struct tenant {
    struct context *context;
    const char *namespace;
    size_t index; /* In settings->namespaces. */
    struct counters counters;

    /* Only upkeep/lease.c changes these. */
    char member[MEMBER_ID_SIZE]; /* The worker's id, with "+N" once it has had to take a new name N times. */
    char fleet_id[FLEET_ID_SIZE];
    char secret[FLEET_SECRET_DIGITS + 1]; /* Signs the notes in the journals, and makes the keys of sandboxes. */
    bool joined;                          /* It holds a lease. */
};

struct site_capacity context_site(const struct context *context); /* Of the default backend. */

/* Counts each outage, and logs at most one every few seconds for each *logged_at_ms. */
void fleet_log_outage(int64_t *logged_at_ms, const char *dependency, const struct error *err);

/* The part of an order that every save and restore of a sandbox with these options shares. */
struct transfer_order tenant_transfer_order(const struct tenant *tenant, struct link *link, const json_t *options);
