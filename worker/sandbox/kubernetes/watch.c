/* One watch on all of the namespace's sandboxes. It keeps no copy of them. When the API can no longer continue from
 * where the watch was, it lists them again, which tells of every change that still matters. */
#include <string.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/evicted.h"
#include "worker/sandbox/kubernetes/kubernetes.h"

#define TERM_S 120 /* The server ends a watch after this long. One that is silent for longer is dead. */
#define STALL_MS ((TERM_S + 30) * 1000)
#define EVENT_MAX_BYTES (4 * MIB)
#define BACKOFF_MAX_MS 5000
#define SETTLED_MS 5000 /* A watch that has lasted this long has worked. */
#define LOGGED_AFTER_FAILURES 3

struct kube_watch {
    struct kube_site *kube;
    char *version; /* Where to go on from, or NULL to list first. */
    struct http_call *call;
    struct buffer unread;
    int64_t began_ms;
    unsigned failures;
};

static void observe(void *arg, const json_t *pod) {
    struct kube_site *kube = ((struct kube_watch *)arg)->kube;
    const char *id = pod_name(pod);
    int64_t left_ms, grace_ms;
    if (!backend_id_is_valid(id))
        return;
    bool ended = pod_has_ended(pod, &(struct error){0}), discarded = pod_is_discarded(pod);
    if (strcmp(pod_label(pod, KUBE_LABEL_NETWORK), KUBE_CHECK) == 0) {
        const struct kubernetes_settings *settings = &kube->site.context->settings->kubernetes;
        int64_t life_ms = settings->schedule_timeout_ms + settings->start_timeout_ms + KUBE_CHECK_SLACK_MS;
        if (!discarded && (ended || pod_was_created_before(pod, clock_wall_ms() - life_ms)))
            kube_delete_pod(kube, id, NULL, NULL);
    } else if (pod_is_evicted(pod, clock_wall_ms(), &left_ms, &grace_ms)) {
        evicted_note(kube->site.context, id, left_ms, grace_ms);
    } else if (ended || discarded) {
        evicted_forget(kube->site.context, id);
    }
    kube_start_observe(kube, pod);
}

static void begin(void *arg, const struct error *closing);

static void begin_again(struct kube_watch *watch, const char *problem) {
    struct backend_context *context = watch->kube->site.context;
    watch->call = NULL;
    buffer_free(&watch->unread);
    if (context->closing)
        return;
    if (clock_steady_ms() - watch->began_ms >= SETTLED_MS && !problem)
        watch->failures = 0;
    if (watch->failures == LOGGED_AFTER_FAILURES)
        log_warn("watch_failed", "{ss}", "error", problem ? problem : "the API server keeps ending the watch");
    backend_after(context, backoff_ms(watch->failures++, BACKOFF_MAX_MS), begin, watch);
}

/* False if the watch cannot go on, as when its version has expired. */
static bool take_event(struct kube_watch *watch, const char *line, size_t len) {
    scoped_json json_t *event = json_loadb(line, len, 0, NULL);
    const json_t *pod = value_get(event, "object");
    const char *version = value_get_text(value_get(pod, "metadata"), "resourceVersion");
    if (!version || value_has_text(event, "type", "ERROR"))
        return false;
    watch->failures = 0;
    text_replace(&watch->version, version);
    if (value_has_text(event, "type", "DELETED"))
        evicted_forget(watch->kube->site.context, pod_name(pod));
    else if (!value_has_text(event, "type", "BOOKMARK"))
        observe(watch, pod);
    return true;
}

static void on_data(void *arg, const struct http_response *response, const char *bytes, size_t len) {
    struct kube_watch *watch = arg;
    buffer_append(&watch->unread, bytes, len);
    const char *line = watch->unread.data, *last = line + watch->unread.len;
    bool usable = true;
    for (const char *end; usable && (end = memchr(line, '\n', (size_t)(last - line))); line = end + 1)
        usable = take_event(watch, line, (size_t)(end - line));
    buffer_consume(&watch->unread, (size_t)(line - watch->unread.data));
    if (usable && watch->unread.len <= EVENT_MAX_BYTES)
        return;
    http_cancel(watch->call);
    text_replace(&watch->version, NULL);
    begin_again(watch, NULL);
}

static void on_ended(void *arg, struct http_response *response, const struct error *err) {
    struct kube_watch *watch = arg;
    bool refused = !err && response->status / 100 != 2;
    scoped_text char *refusal = refused ? text_format("the API server answered %d to a watch", response->status) : NULL;
    if (refused && (response->status == 410 || response->status == 504)) /* The version is too old, or too new. */
        text_replace(&watch->version, NULL);
    begin_again(watch, err ? err->message : refusal);
}

static void on_listed(void *arg, const char *version, const struct error *err) {
    struct kube_watch *watch = arg;
    if (err) {
        begin_again(watch, err->message);
        return;
    }
    text_replace(&watch->version, version);
    begin(watch, NULL);
}

static void begin(void *arg, const struct error *closing) {
    static const struct kube_list_hooks hooks = {.pod = observe, .done = on_listed};
    struct kube_watch *watch = arg;
    if (watch->kube->site.context->closing)
        return;
    watch->began_ms = clock_steady_ms();
    if (!watch->version) {
        kube_list(watch->kube, KUBE_ALL_PODS, &hooks, watch);
        return;
    }
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "/pods?watch=true&allowWatchBookmarks=true&timeoutSeconds=%d&labelSelector=", TERM_S);
    http_escape(&path, KUBE_ALL_PODS, NULL);
    buffer_printf(&path, "&resourceVersion=");
    http_escape(&path, watch->version, NULL);
    struct http_request request = {
        .data = on_data, .timeout_ms = HTTP_UNLIMITED, .stall_ms = (int64_t)STALL_MS, .max_bytes = HTTP_UNLIMITED};
    watch->call = kube_http(watch->kube, path.data, request, on_ended, watch);
}

struct kube_watch *kube_watch_open(struct kube_site *kube) {
    struct kube_watch *watch = memory_zeroed(sizeof *watch);
    watch->kube = kube;
    begin(watch, NULL);
    return watch;
}

void kube_watch_close(struct kube_watch *watch) {
    if (watch)
        free(watch->version);
    free(watch);
}
