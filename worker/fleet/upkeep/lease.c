#include "worker/fleet/upkeep/lease.h"

#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "worker/fleet/redis/call.h"

#define HEARTBEATS_PER_LEASE 5

struct lease {
    struct tenant *tenant;
    struct survey *survey;
    const struct lease_hooks *hooks;
    void *arg;
    unsigned renames;
    int64_t renew_at_ms;
    bool renewing, said_draining, ended;
};

struct lease *lease_open(struct tenant *tenant, struct survey *survey, const struct lease_hooks *hooks, void *arg) {
    struct lease *lease = memory_zeroed(sizeof *lease);
    *lease = (struct lease){.tenant = tenant, .survey = survey, .hooks = hooks, .arg = arg};
    (void)snprintf(tenant->member, sizeof tenant->member, "%s", tenant->context->worker_id);
    random_hex(tenant->fleet_id, 16); /* Redis takes this id and secret only if the namespace has none yet. */
    random_hex(tenant->secret, FLEET_SECRET_DIGITS);
    return lease;
}

static void take_new_name(struct lease *lease) {
    struct tenant *tenant = lease->tenant;
    (void)snprintf(tenant->member, sizeof tenant->member, "%s+%u", tenant->context->worker_id, ++lease->renames);
}

static void rejoin(struct lease *lease) {
    struct tenant *tenant = lease->tenant;
    log_warn("fenced", "{ssss}", "namespace", tenant->namespace, "member", tenant->member);
    tenant->counters.fenced++;
    take_new_name(lease);
    tenant->joined = false;
    struct error why;
    error_set(&why, ERROR_STALE, "the worker's lease ran out");
    lease->hooks->lost(lease->arg, &why);
    lease_renew_now(lease);
}

static void on_alive(struct lease *lease, const json_t *answer) {
    struct tenant *tenant = lease->tenant;
    const char *fleet_id = value_get_text(answer, "fleet"), *secret = value_get_text(answer, "secret");
    (void)snprintf(tenant->secret, sizeof tenant->secret, "%s", secret ? secret : "");
    (void)snprintf(tenant->fleet_id, sizeof tenant->fleet_id, "%s", fleet_id ? fleet_id : "");
    tenant->joined = true;
    survey_read_heartbeat(lease->survey, answer);
    size_t index;
    json_t *dead;
    json_array_foreach (value_get(answer, "dead"), index, dead)
        log_warn("worker_dead", "{sssO}", "namespace", tenant->namespace, "member", dead);
    tenant->counters.dead_workers += index;
    if (lease->said_draining && value_get_int(answer, "workers", 0) > 1)
        lease->hooks->replaceable(lease->arg);
}

static void on_heartbeat(void *arg, const struct script_reply *reply, const struct error *err) {
    struct lease *lease = arg;
    struct tenant *tenant = lease->tenant;
    lease->renewing = false;
    if (err) {
        lease->renew_at_ms = 0;
        /* The failed join may still reach Redis. Retry under a new name, so that the late request cannot revive a name
         * that has been used. */
        if (!tenant->joined)
            take_new_name(lease);
    } else if (script_says(reply, "alive")) {
        on_alive(lease, reply->answer);
    } else if (script_says(reply, "too_new")) {
        struct error why;
        error_set(&why, ERROR_INVALID, "Redis holds namespace %s in format %d, which needs a later release",
                  tenant->namespace, (int)value_get_int(reply->answer, "format", 0));
        lease->hooks->refused(lease->arg, &why);
    } else if (tenant->context->leaving) {
        lease->ended = true;
    } else {
        rejoin(lease);
    }
    if (!err)
        lease_tick(lease);
    lease->hooks->answered(lease->arg);
}

void lease_tick(struct lease *lease) {
    const struct tenant *tenant = lease->tenant;
    const struct context *context = tenant->context;
    int64_t now_ms = clock_steady_ms();
    if (lease->renewing || lease->ended || now_ms < lease->renew_at_ms || !script_can_call(tenant))
        return;
    lease->renewing = true;
    lease->renew_at_ms = now_ms + context->settings->lease_ms / HEARTBEATS_PER_LEASE - FLEET_TICK_MS / 2;
    lease->said_draining = context->draining;
    json_t *args = value_pack("{ssssss*sbsbsbso*}", "fleet", tenant->fleet_id, "secret", tenant->secret, "address",
                              context->io.address, "joining", !tenant->joined, "draining", context->draining,
                              "unhealthy", !context_site(context).healthy, "leaving",
                              context->leaving ? lease->hooks->claimed_sessions(lease->arg) : NULL);
    survey_add_to_heartbeat(lease->survey, args);
    script_call(tenant, SCRIPT_HEARTBEAT, args, NULL, 0, on_heartbeat, lease);
}

void lease_renew_now(struct lease *lease) {
    lease->renew_at_ms = 0;
    lease_tick(lease);
}

bool lease_has_ended(const struct lease *lease) {
    return lease->ended;
}

void lease_close(struct lease *lease) {
    free(lease);
}
