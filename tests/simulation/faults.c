/* The workers' lives, and all that goes wrong around them. */
#include <stdio.h>
#include <string.h>

#include "tests/simulation/sim.h"

static void node_end(struct node *node) {
    node->dead = true;
    fleet_stop(node->fleet);
}

static void tick(void *arg) {
    struct node *node = arg;
    if (node->dead)
        return;
    fleet_tick(node->fleet);
    check_room(node);
    if (node->generation < 0 && fleet_has_joined(node->fleet) && !node->left_group) {
        node->generation = 0;
        node->in_group = true;
        kafka_rebalance(NULL);
    }
    if (node->leaving && fleet_has_left(node->fleet)) {
        sim_trace("%s has drained", node->id);
        kafka_leave(node);
        node_end(node);
    } else if (node->draining && !node->leaving &&
               (fleet_is_drained(node->fleet) || sim.now_ms >= node->drain_deadline_ms)) {
        node->leaving = true;
        fleet_leave(node->fleet);
    }
    sim_after(FLEET_TICK_MS, node, tick, node);
}

void node_start(void *sites) {
    if (sim.over || sim.node_count == MAX_NODES ||
        sim.site_gone[site_number(json_string_value(json_array_get(sites, 0)))])
        return;
    struct node *node = &sim.nodes[sim.node_count];
    *node = (struct node){
        .sites = sites, .images = sim_keep(json_array()), .generation = -1, .lacked_room_at_ms = sim.now_ms};
    (void)snprintf(node->id, sizeof node->id, "w%d", (int)sim.node_count++);
    void *port = node;
    struct fleet_io io = {.settings = &sim.settings,
                          .redis = port,
                          .producer = port,
                          .sandboxes = port,
                          .checkpoints = port,
                          .store = port};
    node->fleet = fleet_open(&io, node->id);
    backlog_set_intake(fleet_backlog(node->fleet, 0), port);
    sim_trace("%s starts on %s", node->id, json_string_value(json_array_get(sites, 0)));
    sim_after(sim_between(0, 50), node, tick, node);
}

struct node *node_named(const char *member) {
    return &sim.nodes[strtol(member + 1, NULL, 10)];
}

void node_crash(void *arg) {
    struct node *node = arg;
    if (node->dead)
        return;
    sim_trace("%s crashes", node->id);
    node_end(node);
    sim_after(sim_between(100, 1500), NULL, kafka_rebalance, NULL);
    if (!node->draining)
        sim_after(sim_between(0, 1000), NULL, node_start, node->sites);
}

static void node_drain(struct node *node, int64_t timeout_ms) {
    sim_trace("%s drains", node->id);
    node->draining = true;
    sim.drains++;
    node->drain_deadline_ms = sim.now_ms + timeout_ms;
    fleet_drain(node->fleet);
}

void nodes_end(void) {
    sim.over = true;
    for (size_t i = 0; i < sim.node_count; i++)
        if (!sim.nodes[i].dead)
            node_end(&sim.nodes[i]);
    while (sim_step())
        continue;
    for (size_t i = 0; i < sim.node_count; i++)
        fleet_close(sim.nodes[i].fleet);
}

static void harm(struct guest *guest) {
    sim_trace("%s dies", guest->ref.id);
    for (size_t i = 0; i < sim.session_count; i++) /* A sandbox that is not yet used could be anyone's. */
        sim.sessions[i].harmed |= !guest->job || guest->job->session == &sim.sessions[i];
    rollback_note_death(guest);
    guest_kill(guest);
}

static void harm_worker(enum trait trait, struct node *node) {
    int64_t lasting_ms = sim_between(50, 2500);
    sim_trace("fault %d strikes %s for %lld ms", trait, node->id, (long long)lasting_ms);
    if (trait == DRAINS) {
        node_drain(node, lasting_ms);
        sim_after(sim_between(0, 1500), NULL, node_start, node->sites);
        return;
    }
    sim.other_deaths++;
    node->troubled = true;
    if (trait == CRASHES) {
        node_crash(node);
    } else if (trait == CUTS && sim_chance(60)) {
        node->redis_cut_until_ms = sim.now_ms + lasting_ms;
    } else {
        *(trait == FREEZES ? &node->frozen_until_ms : &node->kafka_cut_until_ms) = sim.now_ms + lasting_ms;
        sim_after(sim_between(50, 1500), NULL, kafka_rebalance, NULL);
    }
}

static void lose_host(void *unused) {
    sim_trace("site1 goes");
    for (struct node *node = sim.nodes; node < sim.nodes + sim.node_count && !sim.over; node++) {
        if (node->dead || site_number(json_string_value(json_array_get(node->sites, 0))) != 1)
            continue;
        if (has(HOST_LOSS)) {
            sim.other_deaths++;
            node_crash(node);
            continue;
        }
        if (!node->draining)
            node_drain(node, 60000);
        sim_after(FLEET_TICK_MS, NULL, lose_host, NULL);
        return;
    }
    sim.site_gone[1] = true;
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++) {
        if (guest->site == 1 && guest->alive) {
            rollback_note_death(guest);
            guest_kill(guest);
        }
    }
}

static void mend_redis(void *unused) {
    redis_model_set_full(false);
}

static void harm_engine(int site, int64_t until_ms) {
    sim.engine_down_until_ms[site] = until_ms;
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        if (guest->site == site && guest->link)
            link_break(guest->link, ERROR_TRANSIENT);
}

static void strike(void *arg) {
    enum trait trait = *(enum trait *)arg;
    if (sim.over)
        return;
    int64_t until_ms = sim.now_ms + sim_between(50, 2500);
    struct node *node = &sim.nodes[sim_between(0, (int64_t)sim.node_count - 1)];
    struct guest *guest = &sim.guests[sim_between(0, (int64_t)sim.guest_count - 1)];
    for (int tries = 0; tries < 5 && (!guest->alive || !guest->creator); tries++)
        guest = &sim.guests[sim_between(0, (int64_t)sim.guest_count - 1)];
    sim_trace("fault %d until %lld", trait, (long long)(until_ms - sim.began_at_ms));
    if (trait <= DRAINS && !node->dead && !node->draining && node->frozen_until_ms <= sim.now_ms)
        harm_worker(trait, node);
    else if (trait == REBALANCES)
        kafka_rebalance(NULL);
    else if (trait == REDIS_OUTAGE && until_ms > sim.redis_down_until_ms)
        sim.redis_down_until_ms = until_ms;
    else if (trait == EXPIRY)
        redis_model_expire_results();
    else if (trait == ENGINE_OUTAGE)
        harm_engine((int)sim_between(0, SITES - 1), until_ms);
    else if (trait == SANDBOX_DEATHS && guest->alive && guest->creator)
        harm(guest);
    else if (trait == STORE_OUTAGE)
        sim.store_down_until_ms = until_ms;
    else if (trait == RECREATION)
        kafka_recreate();
    else if (trait == TRUNCATION)
        kafka_truncate();
}

static void fill_redis(void *unused) {
    sim_trace("Redis is full");
    redis_model_set_full(true);
    sim_after(sim_between(100, 1500), NULL, mend_redis, NULL);
}

static void cut_from_engine(void *arg) {
    struct node *node = arg;
    node->unhealthy_from_ms = sim.now_ms;
    node->unhealthy_until_ms = sim.now_ms + sim_between(1000, 6000);
    sim_trace("%s loses its engine until %lld", node->id, (long long)(node->unhealthy_until_ms - sim.began_at_ms));
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        if (guest->link && guest->link->node == node)
            link_break(guest->link, ERROR_TRANSIENT);
}

void faults_plan(void) {
    json_t *on[SITES] = {sim_keep(value_pack("[s]", "site0")), sim_keep(value_pack("[s]", "site1"))};
    bool one_engine = !has(HOST_LOSS) && !has(HOST_DRAIN) && sim_chance(35);
    for (int i = 0; i < 3; i++)
        node_start(on[one_engine ? 0 : i % SITES]);
    guest_create(0, "sandfleet-foreign", "00000000000000000000000000000000");
    for (enum trait trait = 0; trait <= TRUNCATION; trait++) {
        enum trait *which = sim_allocate(sizeof *which);
        *which = trait;
        for (int64_t i = has(trait) ? sim_between(1, trait == EXPIRY ? 12 : 3) : 0; i > 0; i--)
            sim_after(sim_between(100, BUSY_MS), NULL, strike, which);
    }
    if (has(UNHEALTHY))
        sim_after(sim_between(0, BUSY_MS / 2), NULL, cut_from_engine, &sim.nodes[sim_between(0, 2)]);
    if (has(REDIS_FULL))
        sim_after(sim_between(100, BUSY_MS), NULL, fill_redis, NULL);
    if (has(HOST_LOSS) || has(HOST_DRAIN))
        sim_after(sim_between(300, BUSY_MS), NULL, lose_host, NULL);
}
