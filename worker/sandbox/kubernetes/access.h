/* Where the API server is and who the worker is there: from a kubeconfig, or from the service account of the pod that
 * the worker runs in. */
#pragma once

#include "common/base/settings.h"
#include "common/net/http/http.h"
#include "worker/sandbox/kubernetes/kubeconfig.h"

struct kube_access {
    struct kubeconfig config; /* Its namespace is the sandboxes'. */
    char *source;             /* For messages. */
    struct http_route route;
    int memory_files[3]; /* Hold what the kubeconfig has inline, since libcurl is given paths. */
    size_t memory_file_count;
};

/* Fails with ERROR_INVALID. Call kube_access_close() either way. */
int kube_access_open(struct kube_access *access, const struct kubernetes_settings *settings, struct error *err);
/* "Authorization: ...", to be freed, or NULL if there is no token. A token's file is read for each request, because a
 * kubelet replaces it before the token expires. While it cannot be read, the last token serves. */
char *kube_access_header(struct kube_access *access);
void kube_access_close(struct kube_access *access);
