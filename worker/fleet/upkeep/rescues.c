#include "worker/fleet/upkeep/rescues.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/redis/stored.h"

struct rescue {
    struct rescues *rescues;
    json_t *session; /* As the script described it. */
    struct sandbox_ref ref;
    struct link *link;
    struct transfer *transfer;
    struct rescue *prev, *next;
};

struct rescues rescues_open(struct tenant *tenant, rescue_ended_fn *ended, void *arg) {
    return (struct rescues){.tenant = tenant, .saved = must(json_array()), .ended = ended, .arg = arg};
}

bool rescues_may_snapshot(const struct rescues *rescues) {
    const struct context *context = rescues->tenant->context;
    return !context->draining || clock_steady_ms() - context->drain_began_ms < context->settings->drain_timeout_ms / 2;
}

static void rescue_close(struct rescues *rescues, struct rescue *rescue) {
    if (rescue->transfer)
        transfer_abandon(rescue->transfer);
    link_close(rescue->link);
    DL_DELETE(rescues->running, rescue);
    json_decref(rescue->session);
    free(rescue);
}

static void rescue_end(struct rescue *rescue, const struct transfer_outcome *outcome, const struct error *err) {
    struct rescues *rescues = rescue->rescues;
    struct sandbox_ref ref = rescue->ref;
    const char *namespace = rescues->tenant->namespace;
    const char *name = value_get_text(rescue->session, "session"), *shown = strchr(name, ':') + 1;
    if (err) {
        log_warn("rescue_failed", "{ssssss}", "namespace", namespace, "session", shown, "error", err->message);
    } else {
        log_info("rescued", "{ssss}", "namespace", namespace, "session", shown);
        json_array_append_new(rescues->saved, value_pack("{sssssOsO*sssb}", "session", name, "sandbox", ref.id, "count",
                                                         value_get(rescue->session, "count"), "began",
                                                         value_get(rescue->session, "began"), "checkpoint",
                                                         outcome->uri, "snapshot", outcome->snapshot));
    }
    rescue_close(rescues, rescue);
    rescues->ended(rescues->arg, ref.id, err);
}

static void on_saved(void *arg, const struct transfer_outcome *outcome, const struct error *failure) {
    struct rescue *rescue = arg;
    struct error err = failure ? *failure : (struct error){0};
    if (err.kind != ERROR_INVALID) /* ERROR_GONE from the store must not read as "the sandbox has gone". */
        err.kind = ERROR_SYSTEM;
    rescue->transfer = NULL;
    rescue_end(rescue, outcome, failure ? &err : NULL);
}

static void on_ready(void *arg) {
    struct rescue *rescue = arg;
    const struct tenant *tenant = rescue->rescues->tenant;
    scoped_json json_t *options = stored_value(value_get_text(rescue->session, "options"));
    struct transfer_order order = tenant_transfer_order(tenant, rescue->link, options);
    order.count = value_get_int(rescue->session, "count", 0);
    order.snapshot = rescues_may_snapshot(rescue->rescues);
    rescue->transfer = checkpoint_save(tenant->context->io.checkpoints, &order, on_saved, rescue);
}

static void on_broken(void *rescue, const struct error *err) {
    rescue_end(rescue, NULL, err);
}

void rescues_start(struct rescues *rescues, json_t *session) {
    static const struct link_hooks hooks = {.ready = on_ready, .broken = on_broken};
    struct rescue *rescue = memory_zeroed(sizeof *rescue);
    *rescue = (struct rescue){
        .rescues = rescues, .session = json_incref(session), .ref = stored_ref(value_get_text(session, "ref"))};
    DL_APPEND(rescues->running, rescue);
    scoped_json json_t *options = stored_value(value_get_text(session, "options"));
    struct link_hello hello = {
        .epoch = value_get_int(session, "epoch", 0), .options = options, .secret = rescues->tenant->secret};
    rescue->link = link_open(rescues->tenant->context->io.sandboxes, &rescue->ref, &hello, &hooks, rescue);
}

void rescues_skip_snapshots(struct rescues *rescues) {
    for (const struct rescue *rescue = rescues->running; rescue; rescue = rescue->next)
        if (rescue->transfer)
            checkpoint_skip_snapshot(rescue->transfer);
}

size_t rescues_count(const struct rescues *rescues) {
    size_t count;
    const struct rescue *rescue;
    DL_COUNT(rescues->running, rescue, count);
    return count;
}

json_t *rescues_sandboxes(const struct rescues *rescues) {
    json_t *ids = must(json_array());
    for (const struct rescue *rescue = rescues->running; rescue; rescue = rescue->next)
        json_array_append_new(ids, json_string(rescue->ref.id));
    return ids;
}

json_t *rescues_sessions(const struct rescues *rescues) {
    json_t *names = must(json_array());
    for (const struct rescue *rescue = rescues->running; rescue; rescue = rescue->next)
        json_array_append(names, value_get(rescue->session, "session"));
    return names;
}

void rescues_abandon(struct rescues *rescues) {
    while (rescues->running)
        rescue_close(rescues, rescues->running);
}

void rescues_close(struct rescues *rescues) {
    assert(!rescues->running);
    json_decref(rescues->saved);
}
