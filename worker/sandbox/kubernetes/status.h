/* Reads what the API says of a pod, and of a request that it refused. It does no I/O, and takes any JSON. */
#pragma once

#include "common/base/value.h"

#define KUBE_DELETE_GRACE_S 1 /* With 0, the API would forget a pod whose processes still run. */

enum pod_stage { POD_UNSCHEDULED, POD_STARTING, POD_RUNNING, POD_FAILED };

const char *pod_name(const json_t *pod); /* Never NULL. */
const char *pod_label(const json_t *pod, const char *label);
const char *pod_address(const json_t *pod);  /* NULL unless it is an IP address. */
const char *pod_image_id(const json_t *pod); /* The digest of what the sandbox runs, or NULL. */

/* Unless it is running, `why` says what it waits for or why it failed. ERROR_INVALID blames the sandbox's image. */
enum pod_stage pod_read_start(const json_t *pod, struct error *why);
/* Whether its guest has ended. If so, `why` is ERROR_GONE with the cause, or that of out_of_memory.h. */
bool pod_has_ended(const json_t *pod, struct error *why);
bool pod_was_created_before(const json_t *pod, int64_t wall_ms);
/* Whether it is being deleted with no time to save anything, as workers delete. */
bool pod_is_discarded(const json_t *pod);
/* Whether it still runs, but is being deleted with such time. If so, sets what is left of that and how much it was. */
bool pod_is_evicted(const json_t *pod, int64_t now_wall_ms, int64_t *left_ms, int64_t *grace_ms);

/* The kind of a refusal to create a pod. ERROR_EXHAUSTED is a quota, and ERROR_INVALID blames the job's options. */
enum error_kind pod_refusal_kind(int status, const char *message);
