/* Makes a sandbox: starts its pod, tells the guest which image it has, and, unless the sandbox may have a network,
 * makes sure that it has none. No code can run before that, since no link has the pod's address yet. */

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/kubernetes/kubernetes.h"
#include "worker/sandbox/kubernetes/network_check.h"

#define POLICY_PATIENCE_MS 10000 /* Some clusters apply a policy only after the pod has started. */
#define RECHECK_MS 250

struct creation {
    struct kube_site *kube;
    const struct sandbox_spec *spec;
    bool must_be_closed;
    struct sandbox_ref ref;
    json_t *frame;
    int64_t give_up_at_ms;
    struct error err;
    created_fn *created;
    void *arg;
};

static void finish(struct creation *creation, const struct error *err) {
    creation->created(creation->arg, err ? NULL : &creation->ref, err);
    json_decref(creation->frame);
    free(creation);
}

static void on_deleted(void *arg, const struct error *undeleted) {
    struct creation *creation = arg;
    finish(creation, &creation->err);
}

static void discard(struct creation *creation, const struct error *err) {
    creation->err = *err;
    kube_delete_pod(creation->kube, creation->ref.id, on_deleted, creation);
}

static void refuse_open_network(struct creation *creation) {
    struct error err;
    error_set(&err, ERROR_INVALID,
              "sandbox.network: a pod that must have none reached the worker's listener on %s, so the namespace %s has "
              "no NetworkPolicy that closes it, or the cluster does not enforce policies. The operator must mend that, "
              "or accept it with --kubernetes-allow-open-network",
              network_check_target(creation->kube->network_check), creation->kube->access.config.namespace);
    log_error("network_open", "{ssss}", "sandbox", creation->ref.id, "error", err.message);
    discard(creation, &err);
}

static void ask_guest(void *arg, const struct error *closing);

static void on_prepared(void *arg, const json_t *answer, const struct error *err) {
    struct creation *creation = arg;
    if (err)
        discard(creation, err);
    else if (!creation->must_be_closed || json_is_false(value_get(answer, "reached")))
        finish(creation, NULL);
    else if (clock_steady_ms() < creation->give_up_at_ms)
        backend_after(creation->kube->site.context, RECHECK_MS, ask_guest, creation);
    else
        refuse_open_network(creation);
}

static void ask_guest(void *arg, const struct error *closing) {
    struct creation *creation = arg;
    if (closing)
        finish(creation, closing);
    else
        kube_prepare_guest(creation->kube, &creation->ref, creation->spec->secret, creation->frame, on_prepared,
                           creation);
}

static void on_started(void *arg, const json_t *pod, const struct error *err) {
    struct creation *creation = arg;
    if (err) {
        finish(creation, err);
        return;
    }
    creation->ref = kube_ref(creation->kube, pod);
    creation->frame = value_pack("{ssss*}", "type", "prepare", "image", pod_image_id(pod));
    creation->give_up_at_ms = clock_steady_ms() + POLICY_PATIENCE_MS;
    if (creation->must_be_closed)
        network_check_add_target(creation->kube->network_check, creation->frame);
    ask_guest(creation, NULL);
}

static void start_pod(void *arg, const struct error *err) {
    struct creation *creation = arg;
    const struct settings *settings = creation->kube->site.context->settings;
    if (err)
        finish(creation, err);
    else
        kube_start_pod(creation->kube, kube_sandbox_manifest(settings, creation->spec), on_started, creation);
}

void kube_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    const char *image = value_get_text(spec->options, "image");
    struct error err;
    if (backend_refuse_image_path(image, &err) < 0) {
        created(arg, NULL, &err);
        return;
    }
    struct creation *creation = memory_zeroed(sizeof *creation);
    *creation = (struct creation){.kube = (struct kube_site *)site,
                                  .spec = spec,
                                  .must_be_closed = !value_get_flag(spec->options, "network") &&
                                                    !site->context->settings->kubernetes.allow_open_network,
                                  .created = created,
                                  .arg = arg};
    if (creation->must_be_closed)
        network_check_await(creation->kube->network_check, start_pod, creation);
    else
        start_pod(creation, NULL);
}
