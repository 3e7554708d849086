/* A pod's failure to reach something proves a closed network only if an open one would reach it. So the worker has a
 * listener, and starts a pod that the NetworkPolicies let through to it. Creations wait until that pod has reached
 * the listener, and the proof is renewed each hour. Loop thread only. */
#pragma once

#include "worker/sandbox/kubernetes/kubernetes.h"

struct network_check *network_check_open(struct kube_site *kube);
/* Runs done once a pod has reached the listener, maybe before returning. */
void network_check_await(struct network_check *check, done_fn *done, void *arg);
/* After that: adds the fields that make a guest try the listener. */
void network_check_add_target(const struct network_check *check, json_t *frame);
const char *network_check_target(const struct network_check *check); /* The listener's address, for messages. */
void network_check_close(struct network_check *check);
