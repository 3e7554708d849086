/* Resolves the names that sandboxes ask for, with the system's resolver and on threads. Code may choose names that
 * take long, and a thread cannot be stopped. So one sandbox has only a few of the threads, and so has one domain, whose
 * lookups outlive the sandboxes that asked. Loop thread only. */
#pragma once

#include <uv.h>

#include "common/base/address.h"
#include "common/base/host.h"

#define LOOKUP_MAX_ADDRESSES 16

struct lookups;

/* The addresses have the host's port, and are lent. With none, `problem` says why. */
typedef void looked_up_fn(void *arg, const struct address *addresses, size_t count, const char *problem);

struct lookups *lookups_open(uv_loop_t *loop);
/* Copies host, which may be an address. `asker` is a number for the sandbox. done runs once, never before this returns,
 * unless the lookup is cancelled. */
struct lookup *lookup_start(struct lookups *all, uint64_t asker, const struct host *host, looked_up_fn *done,
                            void *arg);
void lookup_cancel(struct lookup *lookup); /* Takes lookup, or NULL. */
void lookups_close(struct lookups *all);   /* Takes it, once each lookup is done or cancelled. */
