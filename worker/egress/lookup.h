/* Resolves the names that sandboxes ask for, with the system's resolver and on threads. Code may choose names that
 * take long, so each sandbox has a queue that uses only a few of the threads. Loop thread only. */
#pragma once

#include "common/base/address.h"
#include "common/base/host.h"
#include "worker/offload/threads.h"

#define LOOKUP_MAX_ADDRESSES 16

/* Set `threads`, and zero the rest. */
struct lookup_queue {
    struct threads *threads;
    struct lookup *lookups; /* Those that run come first. */
};

/* The addresses have the host's port, and are lent. With none, `problem` says why. */
typedef void looked_up_fn(void *arg, const struct address *addresses, size_t count, const char *problem);

/* Copies host, which may be an address. done runs once, never before this returns, unless the lookup is cancelled. */
struct lookup *lookup_start(struct lookup_queue *queue, const struct host *host, looked_up_fn *done, void *arg);
void lookup_cancel(struct lookup *lookup);           /* Takes lookup, or NULL. */
void lookup_queue_clear(struct lookup_queue *queue); /* Once each of its lookups is done or cancelled. */
