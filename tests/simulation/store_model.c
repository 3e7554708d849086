/* store.h and checkpoint.h. */
#include <stdio.h>
#include <string.h>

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
    if (is_down(link->node) || guest->running || guest->count != transfer->order.count) {
        err = sim_error(ERROR_TRANSIENT);
    } else if (transfer->saving) {
        (void)snprintf(transfer->uri, sizeof transfer->uri, "checkpoint/%zu", json_object_size(sim.checkpoints));
        json_object_set_new(sim.checkpoints, transfer->uri,
                            value_pack("{sOsb}", "state", guest->state, "shared", transfer->order.shared));
    } else {
        json_t *state = value_get(json_object_get(sim.checkpoints, transfer->uri), "state");
        if (!state)
            sim_violation("%s was deleted, and then Redis named it", transfer->uri);
        guest->state = sim_keep(state ? json_incref(state) : json_array());
    }
    struct transfer_outcome outcome = {transfer->uri, sim_keep(value_pack("[s]", "socket"))};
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

void transfer_abandon(struct transfer *transfer) {
    transfer->abandoned = true;
}

/* Nothing expires here. */
void checkpoint_keep(struct checkpoints *all, const char *namespace, const char *uri) {}

void checkpoint_retire(struct checkpoints *all, const char *namespace, const char *old, const char *successor) {
    json_t *checkpoint = json_object_get(sim.checkpoints, old);
    if (!value_get_flag(checkpoint, "shared"))
        json_object_del(checkpoint, "state");
}
