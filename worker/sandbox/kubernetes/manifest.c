#include "worker/sandbox/kubernetes/manifest.h"

#include <ctype.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/quota.h"
#include "worker/sandbox/writable.h"

#define PACKAGED_GUEST "/usr/lib/sandfleet/guest"
#define DEFAULTS_PATH SANDBOX_GUEST_FOLDER "/defaults"
#define ADDRESS_VARIABLE "SANDFLEET_POD_ADDRESS"
/* A subfolder of each volume. The volume's top belongs to root, and Git refuses a workspace that the user does not
 * own. */
#define OWN_FOLDER "own"
#define HELLO_MS "120000"
#define FIXED_STORAGE_BYTES ((int64_t)64 << 20) /* For the guest's copy and the containers' logs. */

/* A namespace may begin or end with a dash, and a label may not. No namespace has a capital. */
static char *namespace_label(const char *namespace) {
    bool fits = isalnum((unsigned char)*namespace) && isalnum((unsigned char)namespace[strlen(namespace) - 1]);
    return fits ? text_copy(namespace) : text_format("N%sN", namespace);
}

char *kube_fleet_selector(const char *fleet, const char *namespace) {
    scoped_text char *label = namespace_label(namespace);
    return text_format("sandfleet.fleet=%s,sandfleet.namespace=%s", fleet, label);
}

static json_t *text_or_null(const char *text) {
    return text ? value_text(text, strlen(text)) : NULL;
}

static json_t *pairs_map(const struct text_list *pairs) {
    json_t *map = must(json_object());
    for (size_t i = 0; i < pairs->count; i++) {
        const char *pair = pairs->items[i], *sign = strchr(pair, '=');
        json_object_setn_new(map, pair, (size_t)(sign - pair), text_or_null(sign + 1));
    }
    return map;
}

static json_t *toleration(const char *text) {
    size_t key_len = strcspn(text, "=:"), len = strcspn(text, ":");
    bool has_value = key_len < len;
    return value_pack("{so ss so* ss*}", "key", value_text(text, key_len), "operator", has_value ? "Equal" : "Exists",
                      "value", has_value ? value_text(text + key_len + 1, len - key_len - 1) : NULL, "effect",
                      text[len] ? text + len + 1 : NULL);
}

static json_t *bytes_quantity(int64_t bytes) {
    return json_sprintf("%lld", (long long)bytes);
}

static json_t *cpu_quantity(int64_t quota_us) {
    return json_sprintf("%lldm", (long long)MAX(1, quota_us * 1000 / CPU_PERIOD_US));
}

/* The guest holds a writable sandbox to twice its disk, and a save needs room for the variables. The kubelet's own
 * limit lies beyond that, since it ends the pod. */
static json_t *resources(const struct kubernetes_settings *settings, const json_t *options) {
    struct quota quota = quota_read(options);
    int64_t storage_bytes = FIXED_STORAGE_BYTES;
    if (value_get_flag(options, "writable"))
        storage_bytes += 3 * (value_get_int(options, "disk_mb", 0) << 20) + quota.memory_bytes;
    return value_pack("{s{sososo}s{sososs}}", "limits", "cpu", cpu_quantity(quota.cpu_quota_us), "memory",
                      bytes_quantity(quota.memory_bytes), "ephemeral-storage", bytes_quantity(storage_bytes),
                      "requests", "cpu", cpu_quantity(quota.cpu_quota_us * settings->cpu_request_percent / 100),
                      "memory", bytes_quantity(quota.memory_bytes * settings->memory_request_percent / 100),
                      "ephemeral-storage", "0");
}

/* Takes command. It meets the `restricted` standard. */
static json_t *new_container(const char *name, const char *image, json_t *command, json_t *limits) {
    json_t *security =
        value_pack("{sbsisisbsbs{s[s]}}", "runAsNonRoot", true, "runAsUser", SANDBOX_UID, "runAsGroup", SANDBOX_UID,
                   "readOnlyRootFilesystem", true, "allowPrivilegeEscalation", false, "capabilities", "drop", "ALL");
    return value_pack("{ss so ss so ss sO so ss s[]}", "name", name, "image", text_or_null(image), "imagePullPolicy",
                      "IfNotPresent", "command", command, "workingDir", "/", "resources", limits, "securityContext",
                      security, "terminationMessagePolicy", "FallbackToLogsOnError", "volumeMounts");
}

static void add_mount(json_t *container, const char *volume, const char *path, const char *folder, bool read_only) {
    json_array_append_new(
        value_get(container, "volumeMounts"),
        value_pack("{ssssss*sb}", "name", volume, "mountPath", path, "subPath", folder, "readOnly", read_only));
}

/* Adds an emptyDir volume, which is in memory unless `bytes` is 0. */
static void add_volume(json_t *pod, const char *name, int64_t bytes) {
    json_t *source =
        bytes ? value_pack("{ssso}", "medium", "Memory", "sizeLimit", bytes_quantity(bytes)) : json_object();
    json_array_append_new(value_get(value_get(pod, "spec"), "volumes"),
                          value_pack("{ssso}", "name", name, "emptyDir", source));
}

/* Takes arguments. */
static void add_arguments(json_t *container, json_t *arguments) {
    json_array_extend(value_get(container, "command"), arguments);
    json_decref(arguments);
}

/* Takes container. */
static void add_container(json_t *pod, const char *list, json_t *container) {
    json_array_append_new(value_get(value_get(pod, "spec"), list), container);
}

/* A kubelet tells every container where the API is, whatever enableServiceLinks says. So the guest unsets that. */
static json_t *serving_container(const char *name, const char *image, const char *guest, json_t *limits,
                                 const struct sandbox_spec *spec) {
    json_t *command = value_pack("[ss ss so ss ss s]", guest, "serve", "--tcp-address", "$(" ADDRESS_VARIABLE ")",
                                 "--tcp-port", json_sprintf("%d", KUBE_GUEST_PORT), "--hello-ms", HELLO_MS, "--unset",
                                 ADDRESS_VARIABLE ",KUBERNETES_SERVICE_,KUBERNETES_PORT", "--announce-stop");
    json_t *container = new_container(name, image, command, limits);
    scoped_text char *keys = proof_variable(spec);
    const char *sign = strchr(keys, '=');
    json_object_set_new(container, "env",
                        value_pack("[{ss%ss}{sss{s{ss}}}]", "name", keys, (size_t)(sign - keys), "value", sign + 1,
                                   "name", ADDRESS_VARIABLE, "valueFrom", "fieldRef", "fieldPath", "status.podIP"));
    return container;
}

static json_t *new_pod(const struct kubernetes_settings *settings, const char *id, const char *network) {
    json_t *tolerations = must(json_array()), *secrets = must(json_array());
    for (size_t i = 0; i < settings->tolerations.count; i++)
        json_array_append_new(tolerations, toleration(settings->tolerations.items[i]));
    for (size_t i = 0; i < settings->pull_secrets.count; i++)
        json_array_append_new(secrets, value_pack("{so}", "name", text_or_null(settings->pull_secrets.items[i])));
    json_t *spec =
        value_pack("{ss sb sb ss sI s{s{ss}} so* so so so s[] s[] s[]}", "restartPolicy", "Never",
                   "automountServiceAccountToken", false, "enableServiceLinks", false, "hostname", "sandbox",
                   "terminationGracePeriodSeconds", (json_int_t)(settings->eviction_grace_ms + 999) / 1000,
                   "securityContext", "seccompProfile", "type", "RuntimeDefault", "runtimeClassName",
                   text_or_null(settings->runtime_class), "nodeSelector", pairs_map(&settings->node_selector),
                   "tolerations", tolerations, "imagePullSecrets", secrets, "volumes", "initContainers", "containers");
    if (strcmp(network, "open") !=
        0) /* A look-up then fails at once, and does not wait for packets that are dropped. */
        json_object_update_new(spec,
                               value_pack("{sss{s[s]}}", "dnsPolicy", "None", "dnsConfig", "nameservers", "127.0.0.1"));
    return value_pack("{ssss s{ss s{ssss} so} so}", "apiVersion", "v1", "kind", "Pod", "metadata", "name", id, "labels",
                      KUBE_LABEL_MANAGER, "sandfleet", KUBE_LABEL_NETWORK, network, "annotations",
                      pairs_map(&settings->annotations), "spec", spec);
}

/* A kubelet mounts a file of the node's disk for the termination message, which all may write to without limit. Here it
 * lies in a folder that code cannot enter. */
static void make_read_only(json_t *pod, json_t *staging, json_t *sandbox, const struct quota *quota) {
    add_volume(pod, "workspace", quota->disk_bytes);
    add_volume(pod, "tmp", quota->disk_bytes);
    add_mount(staging, "workspace", "/workspace", NULL, false);
    add_mount(staging, "tmp", "/tmp", NULL, false);
    add_arguments(staging, value_pack("[ss]", "--folders", "/workspace/" OWN_FOLDER ",/tmp/" OWN_FOLDER));
    add_mount(sandbox, "workspace", "/workspace", OWN_FOLDER, false);
    add_mount(sandbox, "workspace", "/mnt/data", OWN_FOLDER, false);
    add_mount(sandbox, "tmp", "/tmp", OWN_FOLDER, false);
    json_object_set_new(sandbox, "terminationMessagePath", json_string(SANDBOX_GUEST_FOLDER "/closed/log"));
}

/* The guest must start as root, which hides the image's USER. So a container that starts as the image says records
 * that first. The pod meets `baseline`, which allows every capability of a writable sandbox but SYS_PTRACE. Root can
 * enter any folder, so the termination message lies where the guest counts it towards disk_mb. */
static void make_writable(json_t *pod, json_t *sandbox, json_t *limits) {
    json_t *describing =
        new_container("image", value_get_text(sandbox, "image"),
                      value_pack("[ssss]", SANDBOX_GUEST_PATH, "describe", "--to", DEFAULTS_PATH), limits);
    static const char *const left_to_image[] = {"runAsNonRoot", "runAsUser", "runAsGroup", "readOnlyRootFilesystem"};
    for (size_t i = 0; i < COUNT_OF(left_to_image); i++)
        json_object_del(value_get(describing, "securityContext"), left_to_image[i]);
    json_object_del(describing, "workingDir");
    add_mount(describing, "guest", SANDBOX_GUEST_FOLDER, NULL, false);
    add_container(pod, "initContainers", describing);

    json_t *capabilities = must(json_array()), *security = value_get(sandbox, "securityContext");
    for (const char *const *name = writable_capabilities; *name; name++)
        if (strcmp(*name, "CAP_SYS_PTRACE") != 0)
            json_array_append_new(capabilities, json_string(*name + strlen("CAP_")));
    json_object_set_new(value_get(security, "capabilities"), "add", capabilities);
    json_object_update_new(security, value_pack("{sbsisisb}", "runAsNonRoot", false, "runAsUser", 0, "runAsGroup", 0,
                                                "readOnlyRootFilesystem", false));
    add_arguments(sandbox, value_pack("[sss]", "--writable", "--defaults-from", DEFAULTS_PATH));
    json_object_set_new(sandbox, "terminationMessagePath", json_string("/.termination-log"));
}

json_t *kube_sandbox_manifest(const struct settings *settings, const struct sandbox_spec *spec) {
    const struct kubernetes_settings *own = &settings->kubernetes;
    struct quota quota = quota_read(spec->options);
    scoped_json json_t *limits = resources(own, spec->options);
    scoped_text char *namespace = namespace_label(spec->namespace);
    json_t *pod = new_pod(own, spec->id, quota.network ? "open" : "closed");
    json_object_update_new(value_get(value_get(pod, "metadata"), "labels"),
                           value_pack("{ssss}", "sandfleet.fleet", spec->fleet, "sandfleet.namespace", namespace));

    json_t *staging =
        new_container(KUBE_GUEST_CONTAINER, own->guest_image,
                      value_pack("[ssss]", PACKAGED_GUEST, "stage", "--to", SANDBOX_GUEST_FOLDER), limits);
    add_container(pod, "initContainers", staging);
    add_volume(pod, "guest", 0);
    add_mount(staging, "guest", SANDBOX_GUEST_FOLDER, NULL, false);

    json_t *sandbox =
        serving_container("sandbox", value_get_text(spec->options, "image"), SANDBOX_GUEST_PATH, limits, spec);
    add_container(pod, "containers", sandbox);
    add_arguments(sandbox, value_pack("[s]", "--own-tmp"));
    add_mount(sandbox, "guest", SANDBOX_GUEST_FOLDER, NULL, true);
    add_volume(pod, "shm", quota.disk_bytes);
    add_mount(sandbox, "shm", "/dev/shm", NULL, false);
    if (value_get_flag(spec->options, "writable"))
        make_writable(pod, sandbox, limits);
    else
        make_read_only(pod, staging, sandbox, &quota);
    return pod;
}

/* With its deadline, it ends even if its worker has died. The watch deletes one that no node ever takes. */
json_t *kube_check_manifest(const struct settings *settings, const struct sandbox_spec *spec) {
    const struct kubernetes_settings *own = &settings->kubernetes;
    scoped_json json_t *limits = resources(own, spec->options);
    json_t *pod = new_pod(own, spec->id, KUBE_CHECK);
    json_t *container = serving_container(KUBE_GUEST_CONTAINER, own->guest_image, PACKAGED_GUEST, limits, spec);
    add_arguments(container, value_pack("[ssss]", "--workspace", "/dev/shm", "--state", "/dev/shm"));
    add_container(pod, "containers", container);
    json_object_update_new(value_get(pod, "spec"),
                           value_pack("{sisI}", "terminationGracePeriodSeconds", 1, "activeDeadlineSeconds",
                                      (json_int_t)(own->start_timeout_ms + KUBE_CHECK_SLACK_MS) / 1000));
    return pod;
}
