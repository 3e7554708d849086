/* Creates a pod and waits until it runs. The pod's name is the sandbox's id, so sending it twice makes one pod. The
 * watch brings its changes at once, and a slow poll stands in while the watch is broken. */
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/sandbox/kubernetes/kubernetes.h"

#define TICK_MS 1000
#define POLL_TICKS 3

struct kube_start {
    struct kube_site *kube;
    json_t *manifest;
    bool exists; /* The API has shown the pod. */
    bool scheduled;
    int64_t deadline_ms;
    unsigned ticks;
    struct error why; /* What it waits for, or why it has failed. */
    struct kube_call *call;
    struct backend_wait *wait;
    kube_started_fn *started;
    void *arg;
    struct kube_start *prev, *next;
};

static const struct settings *settings_of(const struct kube_start *start) {
    return start->kube->site.context->settings;
}

static void stop_waiting(struct kube_start *start) {
    DL_DELETE(start->kube->starts, start);
    kube_cancel(start->call);
    backend_wait_cancel(start->wait);
}

static void finish(struct kube_start *start, const json_t *pod) {
    start->started(start->arg, pod, pod ? NULL : &start->why);
    json_decref(start->manifest);
    free(start);
}

/* A pod that could not be deleted, or that a late request yet creates, is left to the sweep. */
static void on_deleted(void *start, const struct error *err) {
    finish(start, NULL);
}

static void fail(struct kube_start *start) {
    stop_waiting(start);
    if (!start->kube->site.context->closing)
        kube_delete_pod(start->kube, pod_name(start->manifest), on_deleted, start);
    else
        finish(start, NULL);
}

static void observe(struct kube_start *start, const json_t *pod) {
    const struct kubernetes_settings *settings = &settings_of(start)->kubernetes;
    enum pod_stage stage = pod_read_start(pod, &start->why);
    if (!start->exists)
        start->deadline_ms = clock_steady_ms() + settings->schedule_timeout_ms;
    start->exists = true;
    if (stage == POD_STARTING && !start->scheduled) {
        start->scheduled = true;
        start->deadline_ms = clock_steady_ms() + settings->start_timeout_ms;
    } else if (stage == POD_FAILED) {
        fail(start);
    } else if (stage == POD_RUNNING) {
        stop_waiting(start);
        finish(start, pod);
    }
}

void kube_start_observe(struct kube_site *kube, const json_t *pod) {
    struct kube_start *start = kube->starts;
    while (start && strcmp(pod_name(start->manifest), pod_name(pod)) != 0)
        start = start->next;
    if (start)
        observe(start, pod);
}

static void on_polled(void *arg, const struct kube_answer *answer, const struct error *err) {
    struct kube_start *start = arg;
    start->call = NULL;
    if (!err) {
        observe(start, answer->json);
    } else if (err->kind == ERROR_GONE && start->exists) {
        error_set(&start->why, ERROR_TRANSIENT, "the pod was deleted as it started");
        fail(start);
    } else if (!start->exists && start->why.kind != ERROR_EXHAUSTED) {
        fail(start);
    }
}

/* A refusal does not prove that the pod is absent. After a lost answer, libcurl itself may repeat the request. The API
 * then refuses the repeat, because the name is taken or because the pod has filled the quota. */
static void on_posted(void *arg, const struct kube_answer *answer, const struct error *err) {
    struct kube_start *start = arg;
    start->call = NULL;
    if (!err)
        observe(start, answer->json);
    if (!err || start->exists)
        return;
    error_set(&start->why, answer->status ? pod_refusal_kind(answer->status, answer->message) : err->kind,
              "create a pod: %s", err->message);
    if (!start->kube->site.context->closing)
        start->call = kube_get_pod(start->kube, pod_name(start->manifest), on_polled, start);
    else
        fail(start);
}

static void post(struct kube_start *start) {
    struct kube_request request = {.method = "POST", .path = "/pods", .body = start->manifest};
    start->call = kube_send(start->kube, &request, on_posted, start);
}

static void on_tick(void *arg, const struct error *closing) {
    struct kube_start *start = arg;
    start->wait = NULL;
    if (closing)
        start->why = *closing;
    if (closing || (clock_steady_ms() >= start->deadline_ms && (start->exists || !start->call))) {
        fail(start);
        return;
    }
    start->wait = backend_after(start->kube->site.context, TICK_MS, on_tick, start);
    if (!start->call && !start->exists)
        post(start);
    else if (!start->call && ++start->ticks % POLL_TICKS == 0)
        start->call = kube_get_pod(start->kube, pod_name(start->manifest), on_polled, start);
}

void kube_start_pod(struct kube_site *kube, json_t *manifest, kube_started_fn *started, void *arg) {
    struct kube_start *start = memory_zeroed(sizeof *start);
    *start = (struct kube_start){.kube = kube, .manifest = manifest, .started = started, .arg = arg};
    start->deadline_ms = clock_steady_ms() + settings_of(start)->slot_timeout_ms; /* For room in the quota. */
    start->wait = backend_after(kube->site.context, TICK_MS, on_tick, start);
    DL_APPEND(kube->starts, start);
    post(start);
}
