/* The Kubernetes backend: each sandbox is a pod. The API server makes, lists and deletes pods, and says what became of
 * one. A worker talks to a guest directly, at the pod's address, which is the ref's handle. This header is what the
 * folder's files that do I/O share. Loop thread only. */
#pragma once

#include "worker/sandbox/backend.h"
#include "worker/sandbox/kubernetes/access.h"
#include "worker/sandbox/kubernetes/manifest.h"
#include "worker/sandbox/kubernetes/status.h"

/* One namespace of one cluster. */
struct kube_site {
    struct site site;
    struct kube_access access;
    struct kube_start *starts; /* The pods that this worker waits for. */
    struct kube_watch *watch;  /* Once the site is prepared. */
    struct network_check *network_check;
};

/* api.c: one request, repeated for a while if the server is busy, failing or away. */

struct kube_request {
    const char *method; /* Default GET. */
    const char *path;   /* Below the namespace's own. */
    const json_t *body;
    bool single_try; /* With a short timeout. */
};

struct kube_answer {
    int status;          /* 0 if none came. */
    const json_t *json;  /* Lent. */
    const char *message; /* The server's reason for a refusal, or empty. */
};

/* err is NULL for a status of 2xx. It is ERROR_GONE only if the API itself has said that the object does not exist. */
typedef void kube_answered_fn(void *arg, const struct kube_answer *answer, const struct error *err);

/* Copies the request. `answered` runs once unless the call is cancelled, and never before this returns. */
struct kube_call *kube_send(struct kube_site *kube, const struct kube_request *request, kube_answered_fn *answered,
                            void *arg);
struct kube_call *kube_get_pod(struct kube_site *kube, const char *id, kube_answered_fn *answered, void *arg);
void kube_cancel(struct kube_call *call); /* Takes call, or NULL. */
/* A single exchange. Fills in the request's URL, headers and route. */
struct http_call *kube_http(struct kube_site *kube, const char *path, struct http_request request, http_done_fn *done,
                            void *arg);
/* Succeeds once the API has begun to delete the pod, or has no such pod. `done` may be NULL. */
void kube_delete_pod(struct kube_site *kube, const char *id, done_fn *done, void *arg);

/* list.c: reads every page of a selector's pods. If the list expires on the way, `pod` may see one twice. */
struct kube_list_hooks {
    void (*pod)(void *arg, const json_t *pod);
    void (*done)(void *arg, const char *version, const struct error *err); /* The list's resourceVersion. */
};
void kube_list(struct kube_site *kube, const char *selector, const struct kube_list_hooks *hooks, void *arg);

/* watch.c: follows all of the namespace's sandboxes until the context closes. It tells start.c of each change, notes
 * evictions, and deletes the check pods that dead workers have left. */
struct kube_watch *kube_watch_open(struct kube_site *kube);
void kube_watch_close(struct kube_watch *watch); /* Takes watch, or NULL. */

/* start.c: creates a pod and waits until it runs. After a failure it has deleted the pod, if the API let it. */
typedef void kube_started_fn(void *arg, const json_t *pod, const struct error *err);
void kube_start_pod(struct kube_site *kube, json_t *manifest, kube_started_fn *started,
                    void *arg);                                     /* Takes manifest. */
void kube_start_observe(struct kube_site *kube, const json_t *pod); /* Of any pod. */

/* preparation.c: sends a new pod's guest the `prepare` frame, and returns its answer. Copies all. */
typedef void kube_prepared_fn(void *arg, const json_t *answer, const struct error *err);
void kube_prepare_guest(struct kube_site *kube, const struct sandbox_ref *ref, const char *secret, const json_t *frame,
                        kube_prepared_fn *prepared, void *arg);

/* The backend's calls, in create.c, stream.c, dismissal.c and checks.c. */
void kube_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg);
struct stream *kube_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                            void *arg);
void kube_dismiss(struct site *site, const struct sandbox_ref *ref, const char *secret);
bool kube_check(struct site *site, const char *image, const struct findings *findings);

struct sandbox_ref kube_ref(const struct kube_site *kube, const json_t *pod); /* Its name must be a valid id. */
