/* sandboxes.h and link.h. */
#include <stdio.h>
#include <string.h>

#include "tests/simulation/sim.h"
#include "worker/sandbox/proof.h"

struct call {
    struct node *node;
    struct sandbox_ref ref;
    char fleet[40];
    struct guest *guest;
    json_t *snapshot; /* The state that a new sandbox goes on from, or NULL. */
    bool failed, unusable;
    created_fn *created;
    done_fn *done;
    listed_fn *listed;
    site_listed_fn *listing;
    struct sandbox_ref *refs;
    size_t count;
    void *arg;
};

struct breakage {
    struct link *link;
    enum error_kind kind;
};

int site_number(const char *name) {
    return name[strlen("site")] - '0';
}

bool site_answers(int site) {
    return !sim.site_gone[site] && sim.now_ms >= sim.engine_down_until_ms[site];
}

static bool site_answers_to(const struct node *node, int site) {
    return site_answers(site) && sim.now_ms >= node->unhealthy_until_ms;
}

static int site_of(const struct node *node) {
    return site_number(json_string_value(json_array_get(node->sites, 0)));
}

bool site_lacks_memory(const struct node *node) {
    return has(LOW_MEMORY) && site_of(node) == 1;
}

static bool reaches(const struct node *node, int site) {
    size_t index;
    const json_t *name;
    json_array_foreach (node->sites, index, name)
        if (site_number(json_string_value(name)) == site)
            return true;
    return false;
}

const json_t *sandboxes_sites(const struct sandboxes *all) {
    return ((const struct node *)all)->sites;
}

struct site_capacity sandboxes_capacity(const struct sandboxes *all, const char *backend) {
    const struct node *node = (const struct node *)all;
    return (struct site_capacity){.healthy = site_answers_to(node, site_of(node)),
                                  .free_mb = site_lacks_memory(node) ? sim.settings.memory_headroom_mb : 8192,
                                  .measured_at_ms = sim.now_ms};
}

const json_t *sandboxes_images(const struct sandboxes *all) {
    return ((const struct node *)all)->images;
}

void sandboxes_discover(struct sandboxes *all, const struct sandbox_ref *ref) {}

struct guest *guest_create(int site, const char *id, const char *fleet) {
    if (sim.guest_count == MAX_GUESTS) {
        sim_violation("sandboxes are made without end");
        sim.guest_count--;
    }
    struct guest *guest = &sim.guests[sim.guest_count++];
    *guest = (struct guest){.site = site,
                            .alive = true,
                            .state = sim_keep(json_array()),
                            .journal = sim_keep(json_array()),
                            .unchecked = sim.on_old_primary};
    (void)snprintf(guest->ref.backend, sizeof guest->ref.backend, "%s", has(SNAPSHOTS) ? "gvisor" : "docker");
    (void)snprintf(guest->ref.id, sizeof guest->ref.id, "%s", id);
    (void)snprintf(guest->ref.site, sizeof guest->ref.site, "site%d", site);
    (void)snprintf(guest->fleet, sizeof guest->fleet, "%s", fleet);
    return guest;
}

void guest_kill(struct guest *guest) {
    guest->alive = false;
    if (guest->link)
        link_break(guest->link, site_answers(guest->site) ? ERROR_GONE : ERROR_TRANSIENT);
}

struct guest *guest_named(const char *id) {
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        if (strcmp(guest->ref.id, id) == 0)
            return guest;
    abort();
}

static struct guest *guest_at(const struct node *node, const struct sandbox_ref *ref) {
    struct guest *guest = guest_named(ref->id);
    if (!reaches(node, guest->site))
        sim_violation("%s tried a sandbox that it cannot reach", node->id);
    return guest;
}

static struct call *call_open(struct sandboxes *all, void *arg) {
    struct call *call = sim_allocate(sizeof *call);
    *call = (struct call){.node = (struct node *)all, .arg = arg};
    return call;
}

static void end_call(void *arg) {
    struct call *call = arg;
    const struct error *err = call->failed || call->node->dead ? sim_error(ERROR_TRANSIENT) : NULL;
    if (!err && call->unusable)
        err = sim_error(ERROR_SYSTEM);
    if (call->created && call->guest)
        call->guest->handed_out = true;
    if (call->created)
        call->created(call->arg, err ? NULL : &call->guest->ref, err);
    else if (call->listing)
        call->listing(call->arg, call->refs, call->count, err);
    else if (call->listed)
        call->listed(call->arg, call->refs, err ? 0 : call->count);
    else
        call->done(call->arg, err);
}

static void create(void *arg) {
    struct call *call = arg;
    int site = site_of(call->node);
    call->failed = !site_answers_to(call->node, site);
    if (!call->failed && !call->unusable) {
        call->guest = guest_create(site, call->ref.id, call->fleet);
        call->guest->creator = call->node;
        call->guest->from_snapshot = call->snapshot;
        call->guest->state = call->snapshot ? call->snapshot : call->guest->state;
    }
    sim_after(sim_between(5, 150), call->node, end_call, call);
}

void sandboxes_create(struct sandboxes *all, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    struct call *call = call_open(all, arg);
    check_creation(call->node);
    call->created = created;
    call->snapshot = (json_t *)spec->snapshot;
    call->unusable = spec->snapshot && sim_chance(10);
    (void)snprintf(call->ref.id, sizeof call->ref.id, "%s", spec->id);
    (void)snprintf(call->fleet, sizeof call->fleet, "%s", spec->fleet);
    sim_after(sim_between(5, 50), NULL, create, call);
}

static bool is_wanted_spare(const struct guest *guest) {
    bool held = !guest->handed_out || (guest->link && !guest->link->closed);
    return guest->alive && !guest->epoch && held && !guest->creator->dead && !guest->creator->troubled;
}

static void destroy(void *arg) {
    struct call *call = arg;
    struct guest *guest = call->guest;
    call->failed = !site_answers_to(call->node, guest->site) || call->node->dead;
    if (!call->failed) {
        sim_trace("%s destroys %s", call->node->id, guest->ref.id);
        if (!guest->creator)
            sim_violation("another fleet's sandbox was destroyed");
        else if (is_wanted_spare(guest) && !sim.rollbacks && !has(ENGINE_OUTAGE) && !has(UNHEALTHY) && !has(HOST_LOSS))
            sim_violation("a live worker's spare sandbox was destroyed");
        guest_kill(guest);
    }
    sim_after(sim_latency_ms(), call->node, end_call, call);
}

void sandboxes_destroy(struct sandboxes *all, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    struct call *call = call_open(all, arg);
    call->done = done;
    call->guest = guest_at(call->node, ref);
    sim_after(sim_between(5, 150), call->node, destroy, call);
}

void sandboxes_list(struct sandboxes *all, const char *fleet, const char *namespace, listed_fn *listed, void *arg) {
    struct call *call = call_open(all, arg);
    call->listed = listed;
    call->refs = sim_allocate(sim.guest_count * sizeof *call->refs);
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count && !has(NO_SWEEP); guest++)
        if (guest->alive && reaches(call->node, guest->site) && site_answers(guest->site) &&
            strcmp(guest->fleet, fleet) == 0)
            call->refs[call->count++] = guest->ref;
    sim_after(sim_between(5, 150), call->node, end_call, call);
}

void sandboxes_list_site(struct sandboxes *all, const char *site, const char *fleet, const char *namespace,
                         site_listed_fn *listed, void *arg) {
    struct call *call = call_open(all, arg);
    call->listing = listed;
    call->failed = !site_answers_to(call->node, site_number(site));
    call->refs = sim_allocate(sim.guest_count * sizeof *call->refs);
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        if (guest->alive && guest->site == site_number(site) && strcmp(guest->fleet, fleet) == 0)
            call->refs[call->count++] = guest->ref;
    sim_after(sim_between(5, has(SLOW_LISTING) ? 3 * LEASE_MS : 150), call->node, end_call, call);
}

bool link_is_live(const struct link *link) {
    return !link->closed && !link->broken && link->guest->alive && link->guest->link == link;
}

static void tell_broken(void *arg) {
    const struct breakage *breakage = arg;
    if (!breakage->link->closed)
        breakage->link->hooks->broken(breakage->link->arg, sim_error(breakage->kind));
}

void link_break(struct link *link, enum error_kind kind) {
    if (link->broken)
        return;
    link->broken = true;
    struct breakage *breakage = sim_allocate(sizeof *breakage);
    *breakage = (struct breakage){link, kind};
    sim_after(sim_latency_ms(), link->node, tell_broken, breakage);
}

static void tell_ready(void *arg) {
    struct link *link = arg;
    if (!link->closed && !link->broken)
        link->hooks->ready(link->arg);
}

static void greet(void *arg) {
    struct link *link = arg;
    struct guest *guest = link->guest;
    if (link->closed)
        return;
    if (!site_answers_to(link->node, guest->site)) {
        link_break(link, ERROR_TRANSIENT);
    } else if (guest->alive && link->observer) {
        sim_after(sim_latency_ms(), link->node, tell_ready, link);
    } else if (!guest->alive || link->epoch < guest->epoch) {
        link_break(link, guest->alive ? ERROR_STALE : ERROR_GONE);
    } else {
        if (guest->link)
            link_break(guest->link, ERROR_STALE);
        guest->link = link;
        guest->epoch = link->epoch;
        sim_after(sim_latency_ms(), link->node, tell_ready, link);
    }
}

struct link *link_open(struct sandboxes *all, const struct sandbox_ref *ref, const struct link_hello *hello,
                       const struct link_hooks *hooks, void *arg) {
    struct link *link = sim_allocate(sizeof *link);
    struct node *node = (struct node *)all;
    *link = (struct link){.node = node,
                          .guest = guest_at(node, ref),
                          .hooks = hooks,
                          .arg = arg,
                          .epoch = hello->epoch,
                          .observer = hello->observer};
    sim_after(sim_between(2, 80), node, greet, link);
    return link;
}

void link_close(struct link *link) {
    link->closed = true;
    link_end_recall(link, NULL);
}

bool sandboxes_is_pulling(const struct sandboxes *all, const char *backend, const char *image) {
    return false;
}

void sandboxes_dismiss(struct sandboxes *all, const struct sandbox_ref *ref, const char *secret) {}

json_t *sandboxes_evicted(struct sandboxes *all) {
    return NULL;
}

bool sandboxes_is_out_of_time(const struct sandboxes *all, const char *id) {
    return false;
}

void proof_mark_id(char *id, size_t size, const struct settings *settings, const json_t *options) {}
