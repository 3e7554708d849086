/* Builds the pods that the API is sent, which is where a sandbox's isolation and limits are set. It does no I/O. */
#pragma once

#include "common/base/settings.h"
#include "worker/sandbox/ref.h"

#define KUBE_GUEST_PORT 17477
#define KUBE_LABEL_MANAGER "app.kubernetes.io/managed-by"
#define KUBE_ALL_PODS KUBE_LABEL_MANAGER "=sandfleet" /* A selector. */
#define KUBE_LABEL_NETWORK "sandfleet.network"        /* `closed`, `open` or KUBE_CHECK, for NetworkPolicies. */
#define KUBE_CHECK_SLACK_MS 120000 /* How long a check's pod may last beyond the time that it has to start. */
#define KUBE_CHECK "check"
#define KUBE_GUEST_CONTAINER "guest" /* The one of --kubernetes-guest-image. */

json_t *kube_sandbox_manifest(const struct settings *settings, const struct sandbox_spec *spec);
/* The pod that shows that the worker's listener can be reached. It has only the guest, and belongs to no fleet. */
json_t *kube_check_manifest(const struct settings *settings, const struct sandbox_spec *spec);
char *kube_fleet_selector(const char *fleet, const char *namespace); /* To be freed. */
