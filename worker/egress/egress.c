#include "worker/egress/egress.h"

#include <sys/param.h>
#include <sys/resource.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/metrics.h"
#include "worker/egress/connection.h"
#include "worker/egress/outbound.h"

#define SOCKETS_MAX 1024
#define FILES_PER_SOCKET 8    /* libcurl holds three descriptors for each, and most of the limit is for other work. */
#define LOGGED_MAX_COUNT 1000 /* For each link and outcome. */
#define SPENT_MAX_BYTES (INT64_MAX / 2)

static const char *const outcomes[] = {"reached", "refused", "failed"};

struct egress {
    struct link_service service;
    uv_loop_t *loop;
    const struct settings *settings;
    struct upstreams upstreams;
    struct lookups *lookups;
    uint64_t links;
    struct shared_limit sockets;
    uint64_t counts[COUNT_OF(outcomes)], total_bytes;
};

/* The proxy of one link. */
struct proxy {
    struct connections connections;
    struct egress *egress;
    char *sandbox_id;
    struct text_list hosts;
    json_t *logged; /* For each outcome, a map whose keys are hosts. */
};

/* Each outcome of each host is logged once. Past the limit, only hosts that are reached are, so none goes unrecorded.
 */
static void on_outcome(struct connections *all, const char *outcome, const char *host, const char *reason) {
    struct proxy *proxy = (struct proxy *)all;
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        proxy->egress->counts[i] += strcmp(outcome, outcomes[i]) == 0;
    json_t *logged = value_get(proxy->logged, outcome);
    bool is_full = json_object_size(logged) == LOGGED_MAX_COUNT;
    if (value_get(logged, host) || (is_full && reason))
        return;
    if (!is_full)
        json_object_set_new(logged, host, json_true());
    log_info("egress", "{ssssssso*}", "sandbox", proxy->sandbox_id, "host", host, "outcome", outcome, "reason",
             reason ? value_text(reason, strlen(reason)) : NULL);
}

static void *open_proxy(struct link_service *service, struct link *link, const char *sandbox_id, json_t *hello) {
    struct egress *egress = (struct egress *)service;
    const json_t *hosts = value_get(value_get(hello, "options"), "hosts"), *item;
    if (!hosts)
        return NULL;
    struct proxy *proxy = memory_zeroed(sizeof *proxy);
    *proxy = (struct proxy){.egress = egress, .sandbox_id = text_copy(sandbox_id), .logged = must(json_object())};
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        json_object_set_new(proxy->logged, outcomes[i], json_object());
    proxy->connections =
        (struct connections){.loop = egress->loop,
                             .settings = egress->settings,
                             .link = link,
                             .rules = {&proxy->hosts, &egress->settings->allowed_hosts, &egress->upstreams},
                             .lookups = egress->lookups,
                             .number = ++egress->links,
                             .sockets = {.limit = &egress->sockets},
                             .total_bytes = &egress->total_bytes,
                             .report = on_outcome};
    size_t index;
    json_array_foreach (hosts, index, item)
        if (value_is_text(item))
            text_list_add(&proxy->hosts, json_string_value(item), json_string_length(item));
    json_t *upstreams = must(json_array());
    for (size_t i = 0; i < egress->upstreams.count; i++)
        if (hosts_name(&proxy->hosts, &egress->upstreams.items[i].host))
            json_array_append_new(upstreams, json_string(egress->upstreams.items[i].host.name));
    json_object_set_new(hello, "egress", value_pack("{so}", "upstreams", upstreams));
    return proxy;
}

/* The guest remembers what the sandbox spent through earlier links. It can only raise the count. */
static void accept_channel(void *arg, int64_t route, const json_t *frame) {
    struct connections *all = &((struct proxy *)arg)->connections;
    int64_t stated = value_get_int(frame, "spent", 0);
    all->spent_bytes = MAX(all->spent_bytes, MIN(stated, SPENT_MAX_BYTES));
    connections_accept(all, route);
}

static void close_proxy(void *arg) {
    struct proxy *proxy = arg;
    connections_close(&proxy->connections);
    text_list_free(&proxy->hosts);
    json_decref(proxy->logged);
    free(proxy->sandbox_id);
    free(proxy);
}

struct egress *egress_open(uv_loop_t *loop, const struct settings *settings, struct sandboxes *sandboxes,
                           struct error *err) {
    struct upstreams upstreams;
    if (upstreams_read(&upstreams, settings->egress.upstreams_file, err) < 0 || outbound_check(settings, err) < 0) {
        upstreams_clear(&upstreams);
        return NULL;
    }
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    struct egress *egress = memory_zeroed(sizeof *egress);
    *egress =
        (struct egress){.service = {open_proxy, accept_channel, close_proxy},
                        .loop = loop,
                        .settings = settings,
                        .upstreams = upstreams,
                        .lookups = lookups_open(loop),
                        .sockets = {.capacity = MIN(SOCKETS_MAX, files.rlim_cur / FILES_PER_SOCKET), .divided = true}};
    links_serve(sandboxes, &egress->service);
    return egress;
}

void egress_write_metrics(const struct egress *egress, struct buffer *out) {
    metrics_single(out, "sandfleet_egress_connections", "gauge", "Open connections from sandboxes to their hosts",
                   (double)egress->sockets.used);
    metrics_single(out, "sandfleet_egress_bytes_total", "counter", "Bytes on those connections, in both directions",
                   (double)egress->total_bytes);
    metrics_describe(out, "sandfleet_egress_requests_total", "counter", "Connections that sandboxes asked for");
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        metrics_sample(out, "sandfleet_egress_requests_total", LABELS("outcome", outcomes[i]),
                       (double)egress->counts[i]);
}

void egress_close(struct egress *egress) {
    assert(!egress->sockets.used);
    upstreams_clear(&egress->upstreams);
    lookups_close(egress->lookups);
    free(egress);
}
