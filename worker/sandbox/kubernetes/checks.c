/* The checks of `sandfleet doctor`: the API and the worker's rights there, and whether the namespace admits each kind
 * of pod. The trial sandbox that follows also checks the network. */

#include "common/base/memory.h"
#include "common/wire/policy.h"
#include "worker/sandbox/kubernetes/kubernetes.h"

#define TRIAL_ID "sandfleet-doctor-p"
#define ROLE "give the worker a Role with create, get, list, watch and delete on pods, and get on their namespace"

struct awaited {
    bool came;
    int status;
    enum error_kind refusal;
    struct error err; /* Its kind is 0 on success. */
};

static void on_answer(void *arg, const struct kube_answer *answer, const struct error *err) {
    *(struct awaited *)arg = (struct awaited){true, answer->status, pod_refusal_kind(answer->status, answer->message),
                                              err ? *err : (struct error){0}};
}

static void on_watch_ended(void *arg, struct http_response *response, const struct error *err) {
    *(struct awaited *)arg = (struct awaited){.came = true, .status = response->status};
}

static void await(const struct kube_site *kube, const struct awaited *awaited) {
    while (!awaited->came)
        uv_run(kube->site.context->loop, UV_RUN_ONCE);
}

static struct awaited ask(struct kube_site *kube, const char *method, const char *path, const json_t *body) {
    struct awaited awaited = {0};
    kube_send(kube, &(struct kube_request){.method = method, .path = path, .body = body}, on_answer, &awaited);
    await(kube, &awaited);
    return awaited;
}

static bool check_api(struct kube_site *kube, const struct findings *findings) {
    const struct kubeconfig *config = &kube->access.config;
    struct awaited answer = ask(kube, "GET", "", NULL);
    const char *remedy = answer.status == 403 ? ROLE
                         : answer.status == 404
                             ? "create the namespace, or set --kubernetes-namespace"
                             : "check --kubeconfig, and that the API server can be reached from here";
    if (answer.err.kind)
        findings_add(findings, "kubernetes.api", VERDICT_FAIL, remedy, "%s", answer.err.message);
    else
        findings_add(findings, "kubernetes.api", VERDICT_OK, NULL, "reached the namespace %s with %s",
                     config->namespace, kube->access.source);
    return !answer.err.kind;
}

static bool check_rights(struct kube_site *kube, const struct findings *findings) {
    static const char *const requests[][3] = {{"get", "GET", "/pods/" TRIAL_ID},
                                              {"list", "GET", "/pods?limit=1"},
                                              {"delete", "DELETE", "/pods/" TRIAL_ID "?dryRun=All"}};
    scoped_buffer struct buffer lacking = {0};
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        if (ask(kube, requests[i][1], requests[i][2], NULL).status == 403)
            buffer_printf(&lacking, "%s%s", lacking.len ? ", " : "", requests[i][0]);
    struct awaited watch = {0};
    kube_http(kube, "/pods?watch=true&timeoutSeconds=1&fieldSelector=metadata.name%3D" TRIAL_ID,
              (struct http_request){0}, on_watch_ended, &watch);
    await(kube, &watch);
    if (watch.status == 403)
        buffer_printf(&lacking, "%swatch", lacking.len ? ", " : "");
    if (lacking.len)
        findings_add(findings, "kubernetes.rights", VERDICT_FAIL, ROLE, "the worker may not %s pods", lacking.data);
    else
        findings_add(findings, "kubernetes.rights", VERDICT_OK, NULL,
                     "the worker may get, list, watch and delete pods");
    return !lacking.len;
}

/* A dry run passes through every admission controller, and creates nothing. */
static bool check_admission(struct kube_site *kube, bool writable, const struct findings *findings) {
    const struct settings *settings = kube->site.context->settings;
    const char *check = writable ? "kubernetes.writable" : "kubernetes.admission";
    scoped_json json_t *stated = value_pack("{sssb}", "backend", kubernetes_backend.name, "writable", writable);
    scoped_json json_t *options = policy_options(settings, stated);
    struct sandbox_spec spec = {
        .id = TRIAL_ID, .fleet = "doctor", .namespace = "doctor", .options = options, .secret = "unused"};
    scoped_json json_t *pod = kube_sandbox_manifest(settings, &spec);
    struct awaited answer = ask(kube, "POST", "/pods?dryRun=All", pod);
    const char *remedy = answer.refusal == ERROR_EXHAUSTED ? "raise the namespace's ResourceQuota"
                         : answer.refusal != ERROR_INVALID ? ROLE ", and check the --kubernetes flags"
                         : writable ? "let the namespace enforce the `baseline` standard, or drop --allow-writable"
                                    : "change the namespace's policies, or the --kubernetes flags and limits";
    if (answer.err.kind)
        findings_add(findings, check, VERDICT_FAIL, remedy, "%s", answer.err.message);
    else
        findings_add(findings, check, VERDICT_OK, NULL, "the namespace admits a %s sandbox's pod",
                     writable ? "writable" : "default");
    return !answer.err.kind;
}

bool kube_check(struct site *site, const char *image, const struct findings *findings) {
    struct kube_site *kube = (struct kube_site *)site;
    const struct settings *settings = site->context->settings;
    if (!check_api(kube, findings) || !check_rights(kube, findings))
        return false;
    bool admitted = settings->defaults.writable || check_admission(kube, false, findings);
    if ((settings->caps.writable || settings->defaults.writable) && !check_admission(kube, true, findings))
        admitted &= !settings->defaults.writable;
    if (settings->kubernetes.allow_open_network)
        findings_add(findings, "kubernetes.network", VERDICT_WARN,
                     "use a network plugin that enforces NetworkPolicies, and drop --kubernetes-allow-open-network",
                     "nothing checks that code cannot reach the cluster's network");
    return admitted;
}
