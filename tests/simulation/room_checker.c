/* That no job is refused, and no sandbox is tried on an unhealthy worker, while another worker has room. */
#include "tests/simulation/sim.h"

#define NOTICE_MS 600 /* For a worker's room to become known to the others. */

/* An idle durable session can be suspended, and so takes no room. */
static bool has_room(const struct node *node) {
    struct fleet_gauges gauges = fleet_gauges(node->fleet, 0);
    int64_t taken = gauges.sandboxes - gauges.spares;
    for (const struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        taken -= guest->link && guest->link->node == node && link_is_live(guest->link) && guest->job &&
                 guest->job->session && guest->job->session->durable && !has(STORE_OUTAGE);
    return taken < sim.settings.max_sandboxes && gauges.healthy && !site_lacks_memory(node) && !node->draining &&
           fleet_has_joined(node->fleet) && redis_is_up((const struct redis *)node, 0);
}

void check_room(struct node *node) {
    if (!has_room(node))
        node->lacked_room_at_ms = sim.now_ms;
}

/* A fault that has silenced a worker leaves the others with old news of it, or it with old news of them. */
static const struct node *find_roomy(const struct node *asker, int64_t for_ms) {
    for (const struct node *node = sim.nodes; node < sim.nodes + sim.node_count && !asker->troubled; node++)
        if (!node->dead && !node->troubled && sim.now_ms - node->lacked_room_at_ms > for_ms + NOTICE_MS &&
            has_room(node))
            return node;
    return NULL;
}

void check_full(const struct node *refuser) {
    const struct node *roomy = find_roomy(refuser, sim.settings.slot_timeout_ms);
    if (roomy)
        sim_violation("%s refused a job for want of room, which %s had", refuser->id, roomy->id);
}

void check_creation(const struct node *creator) {
    bool unhealthy = sim.now_ms < creator->unhealthy_until_ms && sim.now_ms > creator->unhealthy_from_ms + NOTICE_MS;
    const struct node *roomy = unhealthy && !has(POOL) ? find_roomy(creator, 0) : NULL;
    if (roomy)
        sim_violation("%s tried its unhealthy backend, though %s had room", creator->id, roomy->id);
    if (site_lacks_memory(creator))
        sim_violation("%s created a sandbox on a site without free memory", creator->id);
}
