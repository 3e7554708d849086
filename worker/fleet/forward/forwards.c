#include "worker/fleet/forward/forwards.h"

#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/metrics.h"
#include "common/base/text.h"
#include "common/net/tunnel.h"
#include "worker/fleet/capacity/observers.h"
#include "worker/fleet/forward/activity.h"
#include "worker/fleet/redis/call.h"
#include "worker/fleet/redis/stored.h"
#include "worker/sandbox/channel.h"

#define FORWARDS_MAX 1024
/* The pause before linking again. The worker may still be dialling a site that it has not used before. */
#define RELINK_MS 250
#define RELINK_FOR_MS 3000

struct forwards {
    const struct settings *settings;
    const struct fleet *fleet;
    struct shared_limit limit;
    struct forward *admitted; /* Those that count towards the limit. */
    json_t **reports;         /* By namespace. See activity.h. */
    uv_timer_t timer;
};

struct forward {
    struct forwards *all;
    size_t tenant;
    struct exchange *exchange; /* NULL once it has ended. */
    bool redeeming;
    json_t *ticket; /* forward.lua's answer. */
    struct sandbox_ref ref;
    struct tunnel *tunnel;
    struct observer observer;
    struct channel *channel;
    uv_timer_t relink;
    uint64_t relink_until_ms; /* 0 once the link has been ready. */
    int64_t traffic_at_ms;    /* The time of the latest traffic that is not yet in a report, or 0. */
    bool admitted;
    struct forward *prev, *next;
};

size_t forwards_capacity(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return MIN(FORWARDS_MAX, files.rlim_cur / 4);
}

static void note_use(struct forward *forward) {
    activity_add(&forward->all->reports[forward->tenant], value_get_text(forward->ticket, "session"), forward->ref.id,
                 forward->traffic_at_ms);
    forward->traffic_at_ms = 0;
}

static void on_report_due(uv_timer_t *timer) {
    struct forwards *all = timer->data;
    struct forward *forward;
    DL_FOREACH (all->admitted, forward)
        note_use(forward);
    for (size_t i = 0; i < all->settings->namespaces.count; i++)
        activity_send(&all->reports[i], fleet_tenant(all->fleet, i));
    if (!all->admitted)
        uv_timer_stop(timer);
}

static void leave_sandbox(struct forward *forward) {
    channel_close(forward->channel);
    forward->channel = NULL;
    observer_detach(&forward->observer);
    uv_timer_stop(&forward->relink);
    if (forward->admitted) {
        if (forward->traffic_at_ms)
            note_use(forward);
        DL_DELETE(forward->all->admitted, forward);
        forward->all->limit.used--;
    }
    forward->admitted = false;
}

/* The gateway closes the connection once it has read this, and all that came before it. */
static void fail(struct forward *forward, const char *name, const char *message) {
    tunnel_send(forward->tunnel, value_pack("{ssssss}", "type", "failed", "name", name, "message", message));
    leave_sandbox(forward);
}

static void hang_up(struct forward *forward) {
    leave_sandbox(forward);
    tunnel_close(forward->tunnel);
    forward->tunnel = NULL;
    exchange_end(forward->exchange, false);
}

static void on_opened(void *arg) {
    tunnel_send(((struct forward *)arg)->tunnel, value_pack("{ss}", "type", "opened"));
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct forward *forward = arg;
    forward->traffic_at_ms = clock_steady_ms();
    tunnel_send(forward->tunnel, value_pack("{ssso}", "type", "data", "data", value_binary(bytes, len)));
}

static void on_credit(void *arg, size_t len) {
    tunnel_send(((struct forward *)arg)->tunnel, value_pack("{sssI}", "type", "credit", "bytes", (json_int_t)len));
}

static void on_ended(void *arg) {
    tunnel_send(((struct forward *)arg)->tunnel, value_pack("{ss}", "type", "end"));
}

static void on_channel_failed(void *arg, const struct error *err) {
    fail(arg,
         err->kind == ERROR_GONE   ? "PortClosed"
         : err->kind == ERROR_FULL ? "TooManyRequests"
                                   : "ConnectionLost",
         err->message);
}

static void on_linked(void *arg) {
    static const struct channel_hooks hooks = {on_opened, on_data, on_credit, on_ended, on_channel_failed};
    struct forward *forward = arg;
    int port = (int)value_get_int(forward->ticket, "port", 0);
    forward->relink_until_ms = 0;
    forward->channel = channel_open(observer_link(&forward->observer), port, &hooks, forward);
}

static void attach(uv_timer_t *relink) {
    struct forward *forward = relink->data;
    scoped_json json_t *options = stored_value(value_get_text(forward->ticket, "options"));
    if (observer_attach(fleet_observers(forward->all->fleet, forward->tenant), &forward->observer, &forward->ref,
                        options))
        on_linked(forward);
}

static void on_link_broken(void *arg, const struct error *err) {
    struct forward *forward = arg;
    if (err->kind == ERROR_GONE)
        fail(forward, "SessionLost", "the session's sandbox has exited or was removed");
    else if (err->kind == ERROR_STALE)
        fail(forward, "SandboxTooOld", "release 0.1.0 made this session's sandbox, and cannot forward its ports");
    else if (uv_now(forward->relink.loop) < forward->relink_until_ms)
        uv_timer_start(&forward->relink, attach, RELINK_MS, 0);
    else
        fail(forward, "SandboxUnreachable", "the sandbox does not answer");
}

static struct share share_of(const struct forward *forward) {
    struct share share = {.limit = &forward->all->limit};
    const struct forward *other;
    DL_FOREACH (forward->all->admitted, other)
        share.used += other->tenant == forward->tenant &&
                      json_equal(value_get(other->ticket, "user"), value_get(forward->ticket, "user"));
    return share;
}

static void on_secured(void *arg) {
    struct forward *forward = arg;
    struct forwards *all = forward->all;
    struct share share = share_of(forward);
    if (!share_has_room(&share, 1)) {
        scoped_text char *message =
            text_format("this user has %zu connections to ports on the worker, and the user's share is %zu", share.used,
                        share_most(&share));
        fail(forward, "TooManyRequests", message);
        return;
    }
    forward->admitted = true;
    all->limit.used++;
    DL_APPEND(all->admitted, forward);
    if (!uv_is_active((uv_handle_t *)&all->timer))
        uv_timer_start(&all->timer, on_report_due, ACTIVITY_PERIOD_MS, ACTIVITY_PERIOD_MS);
    forward->relink_until_ms = uv_now(forward->relink.loop) + RELINK_FOR_MS;
    attach(&forward->relink);
}

static void on_frame(void *arg, const json_t *frame) {
    struct forward *forward = arg;
    size_t len;
    const char *bytes = value_bytes(value_get(frame, "data"), &len);
    bool valid = true;
    if (!forward->channel) /* The channel has failed, and the gateway sent this before it heard. */
        return;
    if (value_has_text(frame, "type", "data")) {
        forward->traffic_at_ms = clock_steady_ms();
        valid = channel_write(forward->channel, bytes, len);
    } else if (value_has_text(frame, "type", "credit")) {
        valid = channel_grant(forward->channel, (size_t)value_get_int(frame, "bytes", -1));
    } else if (value_has_text(frame, "type", "end")) {
        channel_end(forward->channel);
    }
    if (!valid)
        hang_up(forward);
}

static void on_encrypted(void *arg, const char *bytes, size_t len) {
    exchange_write(((struct forward *)arg)->exchange, bytes, len);
}

static void on_tunnel_broken(void *arg, const struct error *err) {
    hang_up(arg);
}

static void on_bytes(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct forward *forward = exchange_data(exchange);
    exchange_read_more(exchange);
    if (last)
        hang_up(forward);
    else if (forward->tunnel)
        tunnel_receive(forward->tunnel, bytes, len);
}

static void free_forward(uv_handle_t *relink) {
    struct forward *forward = relink->data;
    json_decref(forward->ticket);
    free(forward);
}

static void on_redeemed(void *arg, const struct script_reply *reply, const struct error *err) {
    static const struct tunnel_hooks hooks = {on_encrypted, on_secured, on_frame, on_tunnel_broken};
    struct forward *forward = arg;
    const char *key = script_says(reply, "admitted") ? value_get_text(reply->answer, "key") : NULL;
    forward->redeeming = false;
    if (!forward->exchange) {
        uv_close((uv_handle_t *)&forward->relink, free_forward);
    } else if (err) {
        exchange_fail(forward->exchange, 503, "RedisUnavailable", "the worker cannot read the ticket");
    } else if (!key || strlen(key) != TICKET_KEY_DIGITS) {
        exchange_fail(forward->exchange, 403, "Forbidden", "the ticket is unknown, used or out of date");
    } else {
        forward->ticket = json_incref(reply->answer);
        forward->ref = stored_ref(value_get_text(reply->answer, "ref"));
        exchange_upgrade(forward->exchange, TUNNEL_PROTOCOL, on_bytes, NULL);
        forward->tunnel = tunnel_open(forward->relink.loop, true, key, &hooks, forward);
    }
}

/* The ticket's id in /forward/NAMESPACE/TICKET, or NULL. */
static const char *read_path(const struct forwards *all, const char *path, size_t *tenant) {
    for (*tenant = 0; *tenant < all->settings->namespaces.count; ++*tenant) {
        const char *rest = text_after(path + strlen(TUNNEL_PATH), all->settings->namespaces.items[*tenant]);
        if (rest && *rest++ == '/' && strspn(rest, "0123456789abcdef") == TICKET_ID_DIGITS && !rest[TICKET_ID_DIGITS])
            return rest;
    }
    return NULL;
}

void forwards_take_request(struct forwards *all, struct exchange *exchange) {
    static const struct observer_hooks hooks = {.ready = on_linked, .broken = on_link_broken};
    size_t index;
    const char *ticket = read_path(all, exchange_path(exchange), &index),
               *protocol = exchange_header(exchange, "Upgrade");
    if (!ticket || !protocol || strcmp(protocol, TUNNEL_PROTOCOL) != 0 || exchange_body_size(exchange)) {
        exchange_fail(exchange, 400, "BadRequest", "only a gateway's ticket and " TUNNEL_PROTOCOL " are taken here");
        return;
    }
    const struct tenant *tenant = fleet_tenant(all->fleet, index);
    if (!tenant->joined || !script_can_call(tenant)) {
        exchange_fail(exchange, 503, "NotReady", "the worker has no lease, or cannot reach Redis");
        return;
    }
    struct forward *forward = memory_zeroed(sizeof *forward);
    *forward = (struct forward){.all = all,
                                .tenant = index,
                                .exchange = exchange,
                                .redeeming = true,
                                .observer = {.hooks = &hooks, .owner = forward}};
    uv_timer_init(all->timer.loop, &forward->relink);
    forward->relink.data = forward;
    exchange_set_data(exchange, forward);
    script_call(tenant, SCRIPT_FORWARD, value_pack("{sssi}", "ticket", ticket, "hold_ms", ACTIVITY_HOLD_MS), NULL, 0,
                on_redeemed, forward);
}

void forwards_end_request(struct exchange *exchange) {
    struct forward *forward = exchange_data(exchange);
    if (!forward)
        return;
    leave_sandbox(forward);
    tunnel_close(forward->tunnel);
    forward->exchange = NULL;
    if (!forward->redeeming)
        uv_close((uv_handle_t *)&forward->relink, free_forward);
}

void forwards_write_metrics(const struct forwards *all, struct buffer *out) {
    metrics_single(out, "sandfleet_forwarded_connections", "gauge", "Open connections to sandboxes' ports",
                   (double)all->limit.used);
}

struct forwards *forwards_open(uv_loop_t *loop, const struct settings *settings, const struct fleet *fleet) {
    struct forwards *all = memory_zeroed(sizeof *all);
    *all = (struct forwards){.settings = settings,
                             .fleet = fleet,
                             .limit = {.capacity = forwards_capacity(), .divided = true},
                             .reports = (json_t **)memory_zeroed(settings->namespaces.count * sizeof(json_t *))};
    uv_timer_init(loop, &all->timer);
    all->timer.data = all;
    return all;
}

static void free_forwards(uv_handle_t *timer) {
    free(timer->data);
}

void forwards_close(struct forwards *all) {
    assert(!all->admitted);
    for (size_t i = 0; i < all->settings->namespaces.count; i++)
        json_decref(all->reports[i]);
    free((void *)all->reports);
    uv_close((uv_handle_t *)&all->timer, free_forwards);
}
