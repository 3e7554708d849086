/* store.h and checkpoint.h. */
#include <stdio.h>

#include "tests/simulation/sim.h"

struct access {
    struct node *node;
    char uri[32];
    stored_fn *stored;
    loaded_fn *loaded;
    void *arg;
};

struct transfer {
    struct transfer_order order;
    char uri[32];
    bool saving, abandoned;
    transfer_fn *done;
    void *arg;
};

struct snapshot_fetch {
    struct node *node;
    json_t *checkpoint;
    snapshot_fn *done; /* NULL once it is abandoned. */
    void *arg;
};

static bool is_down(const struct node *node) {
    return node->dead || sim.now_ms < sim.store_down_until_ms;
}

static void end_access(void *arg) {
    struct access *access = arg;
    const struct error *err = is_down(access->node) ? sim_error(ERROR_TRANSIENT) : NULL;
    size_t len = 0;
    const char *bytes = err ? NULL : value_bytes(json_object_get(sim.objects, access->uri), &len);
    if (access->stored)
        access->stored(access->arg, err ? NULL : access->uri, err);
    else
        access->loaded(access->arg, bytes, len, err);
}

void store_put(struct store *store, const char *namespace, const void *bytes, size_t len, stored_fn *done, void *arg) {
    struct access *access = sim_allocate(sizeof *access);
    *access = (struct access){.node = (struct node *)store, .stored = done, .arg = arg};
    (void)snprintf(access->uri, sizeof access->uri, "object/%zu", json_object_size(sim.objects));
    json_object_set_new(sim.objects, access->uri, value_binary(bytes, len));
    sim_after(sim_between(2, 60), access->node, end_access, access);
}

void store_get(struct store *store, const char *namespace, const char *uri, size_t max_len, loaded_fn *done,
               void *arg) {
    struct access *access = sim_allocate(sizeof *access);
    *access = (struct access){.node = (struct node *)store, .loaded = done, .arg = arg};
    if (!json_object_get(sim.objects, uri))
        sim_violation("a result points to %s, which was never stored", uri);
    (void)snprintf(access->uri, sizeof access->uri, "%s", uri);
    sim_after(sim_between(2, 60), access->node, end_access, access);
}

static void end_transfer(void *arg) {
    struct transfer *transfer = arg;
    struct link *link = transfer->order.link;
    struct guest *guest = link->guest;
    if (transfer->abandoned || !link_is_live(link)) /* The link's own hook tells of that. */
        return;
    const struct error *err = NULL;
    bool snapshot = transfer->order.snapshot && has(SNAPSHOTS) && sim_chance(90);
    if (is_down(link->node) || guest->running || guest->count != transfer->order.count) {
        err = sim_error(ERROR_TRANSIENT);
    } else if (transfer->saving) {
        (void)snprintf(transfer->uri, sizeof transfer->uri, "checkpoint/%zu", json_object_size(sim.checkpoints));
        json_object_set_new(
            sim.checkpoints, transfer->uri,
            value_pack("{sOsbsb}", "state", guest->state, "shared", transfer->order.shared, "snapshot", snapshot));
    } else {
        json_t *state = value_get(json_object_get(sim.checkpoints, transfer->uri), "state");
        if (!state)
            sim_violation("%s was deleted, and then Redis named it", transfer->uri);
        guest->state = sim_keep(state ? json_incref(state) : json_array());
    }
    struct transfer_outcome outcome = {transfer->uri, sim_keep(value_pack("[s]", "socket")), snapshot};
    transfer->done(transfer->arg, err ? NULL : &outcome, err);
}

struct transfer *checkpoint_restore(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                    void *arg) {
    struct transfer *transfer = sim_allocate(sizeof *transfer);
    *transfer = (struct transfer){.order = *order, .done = done, .arg = arg};
    (void)snprintf(transfer->uri, sizeof transfer->uri, "%s", order->base ? order->base : "");
    sim_after(sim_between(5, 100), order->link->node, end_transfer, transfer);
    return transfer;
}

struct transfer *checkpoint_save(struct checkpoints *all, const struct transfer_order *order, transfer_fn *done,
                                 void *arg) {
    struct transfer *transfer = checkpoint_restore(all, order, done, arg);
    transfer->saving = true;
    return transfer;
}

void checkpoint_skip_snapshot(struct transfer *transfer) {
    transfer->order.snapshot = false;
}

void transfer_abandon(struct transfer *transfer) {
    transfer->abandoned = true;
}

/* The state itself stands for the snapshot's files. */
static void end_fetch(void *arg) {
    const struct snapshot_fetch *fetch = arg;
    json_t *state = value_get(fetch->checkpoint, "state");
    const struct error *err = is_down(fetch->node) ? sim_error(ERROR_TRANSIENT) : NULL;
    if (!err && (!state || sim_chance(10)))
        err = sim_error(ERROR_GONE);
    if (fetch->done)
        fetch->done(fetch->arg, err ? NULL : (struct snapshot *)sim_keep(json_incref(state)), err);
}

struct snapshot_fetch *checkpoint_fetch_snapshot(struct checkpoints *all, const char *namespace, const char *uri,
                                                 snapshot_fn *done, void *arg) {
    struct snapshot_fetch *fetch = sim_allocate(sizeof *fetch);
    *fetch = (struct snapshot_fetch){(struct node *)all, json_object_get(sim.checkpoints, uri), done, arg};
    if (!value_get_flag(fetch->checkpoint, "snapshot"))
        sim_violation("Redis says that %s has a snapshot, and it has none", uri);
    sim_after(sim_between(5, 100), fetch->node, end_fetch, fetch);
    return fetch;
}

void snapshot_fetch_abandon(struct snapshot_fetch *fetch) {
    fetch->done = NULL;
}

/* Nothing expires here. */
void checkpoint_keep(struct checkpoints *all, const char *namespace, const char *uri) {}

void checkpoint_retire(struct checkpoints *all, const char *namespace, const char *old, const char *successor) {
    json_t *checkpoint = json_object_get(sim.checkpoints, old);
    if (!value_get_flag(checkpoint, "shared"))
        json_object_del(checkpoint, "state");
}
