#include "worker/sandbox/kubernetes/kubernetes.h"

#include <stdio.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/evicted.h"
#include "worker/sandbox/kubernetes/network_check.h"

static void kube_close(struct site *site) {
    struct kube_site *kube = (struct kube_site *)site;
    kube_watch_close(kube->watch);
    network_check_close(kube->network_check);
    kube_access_close(&kube->access);
    free(kube);
}

static struct site *kube_open(struct backend_context *context, const char *address, struct error *err) {
    const struct kubernetes_settings *settings = &context->settings->kubernetes;
    if (!settings->guest_image) {
        error_set(err, ERROR_INVALID, "pods need --kubernetes-guest-image: the worker's own image, as nodes name it");
        return NULL;
    }
    struct kube_site *kube = memory_zeroed(sizeof *kube);
    kube->site = (struct site){.backend = &kubernetes_backend, .context = context};
    kube->network_check = network_check_open(kube);
    if (kube_access_open(&kube->access, settings, err) == 0)
        return &kube->site;
    kube_close(&kube->site);
    return NULL;
}

/* The namespace's uid names the site, so workers agree on it however each reaches the cluster. No refusal is final:
 * a chart creates the workers, their Role and the namespace all at once. */
static void on_namespace(void *arg, const struct kube_answer *answer, const struct error *failure) {
    struct backend_call *call = arg;
    struct kube_site *kube = (struct kube_site *)call->site;
    const char *uid = value_get_text(value_get(answer->json, "metadata"), "uid");
    if (failure || !uid) {
        struct error err;
        error_set(&err, ERROR_TRANSIENT, "read the namespace %s: %s", kube->access.config.namespace,
                  failure ? failure->message : "the answer is not one of Kubernetes");
        backend_call_end(call, &err);
        return;
    }
    backend_name_site(&kube->site, uid);
    if (!kube->watch)
        kube->watch = kube_watch_open(kube);
    if (kube->site.context->settings->kubernetes.allow_open_network)
        log_warn("network_unchecked", "{ss}", "pods_namespace", kube->access.config.namespace);
    backend_call_end(call, NULL);
}

static void kube_prepare(struct site *site, done_fn *done, void *arg) {
    kube_send((struct kube_site *)site, &(struct kube_request){.path = ""}, on_namespace,
              backend_call_open(site, done, arg));
}

/* A server that sheds load is still there. */
static void on_probed(void *arg, const struct kube_answer *answer, const struct error *err) {
    backend_call_end(arg, answer->status == 429 ? NULL : err);
}

static void kube_probe(struct site *site, done_fn *done, void *arg) {
    kube_send((struct kube_site *)site, &(struct kube_request){.path = "", .single_try = true}, on_probed,
              backend_call_open(site, done, arg));
}

static void kube_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    evicted_forget(site->context, ref->id);
    kube_delete_pod((struct kube_site *)site, ref->id, done, arg);
}

struct sandbox_ref kube_ref(const struct kube_site *kube, const json_t *pod) {
    struct sandbox_ref ref = backend_ref(&kube->site, pod_name(pod));
    (void)snprintf(ref.handle, sizeof ref.handle, "%s", pod_address(pod) ? pod_address(pod) : "");
    return ref;
}

struct listing {
    struct kube_site *kube;
    site_listed_fn *listed;
    void *arg;
    json_t *seen; /* The keys are the ids in `refs`. */
    struct buffer refs;
};

static void on_pod(void *arg, const json_t *pod) {
    struct listing *listing = arg;
    if (!backend_id_is_valid(pod_name(pod)) || pod_is_discarded(pod) || json_object_get(listing->seen, pod_name(pod)))
        return;
    struct sandbox_ref ref = kube_ref(listing->kube, pod);
    json_object_set_new(listing->seen, ref.id, json_true());
    buffer_append(&listing->refs, &ref, sizeof ref);
}

static void on_listed(void *arg, const char *version, const struct error *err) {
    struct listing *listing = arg;
    const struct sandbox_ref *refs = (const struct sandbox_ref *)listing->refs.data;
    listing->listed(listing->arg, refs, err ? 0 : listing->refs.len / sizeof *refs, err);
    json_decref(listing->seen);
    buffer_free(&listing->refs);
    free(listing);
}

static void kube_list_fleet(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed,
                            void *arg) {
    static const struct kube_list_hooks hooks = {.pod = on_pod, .done = on_listed};
    struct listing *listing = memory_zeroed(sizeof *listing);
    *listing =
        (struct listing){.kube = (struct kube_site *)site, .listed = listed, .arg = arg, .seen = must(json_object())};
    scoped_text char *selector = kube_fleet_selector(fleet, namespace);
    kube_list(listing->kube, selector, &hooks, listing);
}

const struct backend kubernetes_backend = {
    .name = "kubernetes",
    .open = kube_open,
    .prepare = kube_prepare,
    .create = kube_create,
    .connect = kube_connect,
    .dismiss = kube_dismiss,
    .destroy = kube_destroy,
    .list = kube_list_fleet,
    .close = kube_close,
    .probe = kube_probe,
    .probe_interval_ms = 2000,
    .check = kube_check,
    .remedy = "see `kubectl get events` in the sandboxes' namespace, and check the --kubernetes flags",
};
