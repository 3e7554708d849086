#include "worker/sandbox/kubernetes/status.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/address.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/sandbox/kubernetes/manifest.h"
#include "worker/sandbox/out_of_memory.h"

#define GRACE_MAX_S 86400

static const char *text_or_empty(const json_t *map, const char *key) {
    return value_get_text(map, key) ? value_get_text(map, key) : "";
}

static bool mentions_any(const char *text, const char *const *phrases) {
    while (*phrases && !strcasestr(text, *phrases))
        phrases++;
    return *phrases;
}

const char *pod_name(const json_t *pod) {
    return text_or_empty(value_get(pod, "metadata"), "name");
}

const char *pod_label(const json_t *pod, const char *label) {
    return text_or_empty(value_get(value_get(pod, "metadata"), "labels"), label);
}

const char *pod_address(const json_t *pod) {
    const char *host = text_or_empty(value_get(pod, "status"), "podIP");
    return address_parse(&(struct address){0}, host, 0, &(struct error){0}) == 0 ? host : NULL;
}

/* An admission controller may have added others. The check's pod has only the guest's container. */
static const json_t *main_container(const json_t *pod) {
    const json_t *container;
    size_t index;
    json_array_foreach (value_get(value_get(pod, "status"), "containerStatuses"), index, container)
        if (value_has_text(container, "name", "sandbox") || value_has_text(container, "name", KUBE_GUEST_CONTAINER))
            return container;
    return NULL;
}

static const json_t *state_of(const json_t *container, const char *state) {
    return value_get(value_get(container, "state"), state);
}

/* A runtime gives "REPOSITORY@DIGEST", or the digest alone. */
const char *pod_image_id(const json_t *pod) {
    const char *id = text_or_empty(main_container(pod), "imageID");
    return !*id ? NULL : strchr(id, '@') ? strrchr(id, '@') + 1 : id;
}

static const json_t *find_condition(const json_t *pod, const char *type) {
    const json_t *condition;
    size_t index;
    json_array_foreach (value_get(value_get(pod, "status"), "conditions"), index, condition)
        if (value_has_text(condition, "type", type))
            return condition;
    return NULL;
}

/* `map` has `reason` and `message`, as most parts of a status do. */
static void explain(struct error *why, enum error_kind kind, const char *what, const json_t *map) {
    const char *reason = text_or_empty(map, "reason"), *message = text_or_empty(map, "message");
    int len = (int)strnlen(message, sizeof why->message);
    while (len && message[len - 1] == '\n')
        len--;
    error_set(why, kind, "%s%s%s%s%.*s", what, *reason ? ": " : "", reason, len ? ": " : "", len, message);
}

/* A kubelet passes on the runtime's words, and has no code for them. */
static bool is_lasting_pull_failure(const json_t *waiting) {
    static const char *const phrases[] = {
        "not found",    "manifest unknown", "name unknown",          "access denied",        "resource is denied",
        "unauthorized", "403 Forbidden",    "no match for platform", "authorization failed", NULL};
    return value_has_text(waiting, "reason", "InvalidImageName") ||
           value_has_text(waiting, "reason", "ErrImageNeverPull") ||
           mentions_any(text_or_empty(waiting, "message"), phrases);
}

/* False if it is only waiting its turn, is running, or has done its work. */
static bool has_failed(const json_t *container, struct error *why) {
    static const char *const pulls[] = {"ErrImage", "ImagePull", "InvalidImageName", "RegistryUnavailable", NULL};
    static const char *const bad_images[] = {"no users found",       "no groups found",   "unable to find user",
                                             "unable to find group", "exec format error", NULL};
    const json_t *waiting = state_of(container, "waiting"), *ended = state_of(container, "terminated");
    const char *reason = text_or_empty(waiting, "reason");
    bool is_guest_image = value_has_text(container, "name", KUBE_GUEST_CONTAINER);
    scoped_text char *what = NULL;
    enum error_kind kind = ERROR_SYSTEM;
    if (mentions_any(reason, pulls)) {
        what = text_format("pull the %s %.150s", is_guest_image ? "--kubernetes-guest-image" : "image",
                           text_or_empty(container, "image"));
        kind = !is_lasting_pull_failure(waiting) ? ERROR_TRANSIENT : is_guest_image ? ERROR_SYSTEM : ERROR_INVALID;
    } else if (strstr(reason, "Error") || value_get_int(ended, "exitCode", 0)) {
        what = text_format("the pod's container `%.63s` did not start", text_or_empty(container, "name"));
        if (!is_guest_image && mentions_any(text_or_empty(waiting ? waiting : ended, "message"), bad_images))
            kind = ERROR_INVALID;
    } else {
        return false;
    }
    explain(why, kind, what, waiting ? waiting : ended);
    return true;
}

static bool is_being_deleted(const json_t *pod) {
    return value_get(value_get(pod, "metadata"), "deletionTimestamp");
}

static bool has_failed_container(const json_t *pod, struct error *why) {
    static const char *const lists[] = {"initContainerStatuses", "containerStatuses"};
    const json_t *container;
    size_t index;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        json_array_foreach (value_get(value_get(pod, "status"), lists[i]), index, container)
            if (has_failed(container, why))
                return true;
    return false;
}

enum pod_stage pod_read_start(const json_t *pod, struct error *why) {
    const json_t *scheduled = find_condition(pod, "PodScheduled"),
                 *network = find_condition(pod, "PodReadyToStartContainers");
    if (is_being_deleted(pod)) {
        explain(why, ERROR_TRANSIENT, "the pod was deleted as it started", find_condition(pod, "DisruptionTarget"));
        return POD_FAILED;
    }
    if (!value_get(value_get(pod, "status"), "reason") && has_failed_container(pod, why))
        return POD_FAILED;
    if (pod_has_ended(pod, why)) {
        why->kind = ERROR_TRANSIENT;
        return POD_FAILED;
    }
    if (state_of(main_container(pod), "running") && pod_address(pod))
        return POD_RUNNING;
    if (!value_get(value_get(pod, "spec"), "nodeName")) {
        explain(why, ERROR_EXHAUSTED, "no node has taken the pod", scheduled);
        return POD_UNSCHEDULED;
    }
    error_set(why, ERROR_TRANSIENT, "the pod is not running on %.100s: %s",
              text_or_empty(value_get(pod, "spec"), "nodeName"),
              value_has_text(network, "status", "False") ? "its volumes, runtime or network are not ready"
                                                         : "an image may still be on its way");
    return POD_STARTING;
}

/* On cgroup v1, a runtime also says OOMKilled if Linux has at any time killed another process of the container. So an
 * end that has another explanation is not blamed on memory. gVisor's exit code is not always 137. */
bool pod_has_ended(const json_t *pod, struct error *why) {
    const json_t *status = value_get(pod, "status"), *ended = state_of(main_container(pod), "terminated");
    if (!ended && !value_has_text(status, "phase", "Failed") && !value_has_text(status, "phase", "Succeeded"))
        return false;
    int64_t exit_code = value_get_int(ended, "exitCode", 0);
    if (value_get(status, "reason"))
        explain(why, ERROR_GONE, "the node ended the pod", status);
    else if (is_being_deleted(pod) || find_condition(pod, "DisruptionTarget"))
        explain(why, ERROR_GONE, "the pod was deleted", find_condition(pod, "DisruptionTarget"));
    else if (value_has_text(ended, "reason", "OOMKilled") && exit_code >= 128)
        sandbox_set_out_of_memory(why);
    else /* Leave out the termination message, which code that runs as root can write. */
        error_set(why, ERROR_GONE, "the pod's guest exited with code %lld", (long long)exit_code);
    return true;
}

bool pod_was_created_before(const json_t *pod, int64_t wall_ms) {
    int64_t created_ms;
    return clock_parse(text_or_empty(value_get(pod, "metadata"), "creationTimestamp"), &created_ms) &&
           created_ms < wall_ms;
}

static int64_t grace_s(const json_t *pod) {
    return value_get_int(value_get(pod, "metadata"), "deletionGracePeriodSeconds", 0);
}

bool pod_is_discarded(const json_t *pod) {
    return is_being_deleted(pod) && grace_s(pod) <= KUBE_DELETE_GRACE_S;
}

bool pod_is_evicted(const json_t *pod, int64_t now_wall_ms, int64_t *left_ms, int64_t *grace_ms) {
    int64_t ends_ms;
    if (!clock_parse(text_or_empty(value_get(pod, "metadata"), "deletionTimestamp"), &ends_ms) ||
        pod_is_discarded(pod) || pod_has_ended(pod, &(struct error){0}))
        return false;
    *grace_ms = MIN(grace_s(pod), GRACE_MAX_S) * 1000;
    *left_ms = MIN(ends_ms - now_wall_ms, *grace_ms);
    return true;
}

enum error_kind pod_refusal_kind(int status, const char *message) {
    static const char *const policies[] = {"violates PodSecurity", "usage per", "denied the request", "denied request",
                                           NULL};
    if (status == 403 && strcasestr(message, "exceeded quota"))
        return ERROR_EXHAUSTED;
    if (status == 400 || status == 422 || (status == 403 && mentions_any(message, policies)))
        return ERROR_INVALID;
    /* A new namespace gets its service account, and a new quota its status, a moment later. */
    if (status == 403 && (strstr(message, "error looking up service account") || strstr(message, "status unknown")))
        return ERROR_TRANSIENT;
    return status == 401 || status == 403 || status == 404 ? ERROR_SYSTEM : ERROR_TRANSIENT;
}
