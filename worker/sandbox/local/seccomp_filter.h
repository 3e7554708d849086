/* The allowlist of system calls that a sandbox may make. The one list is compiled into Bubblewrap's filter, and
 * written out as the Docker profile for --nested-bwrap. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

/* Appends a BPF program. A call that is not listed fails with ENOSYS, so that libraries fall back on older ones. */
int seccomp_filter_compile(struct buffer *program, struct error *err);
/* A Docker profile that allows the same, and also what Bubblewrap needs to set up its namespaces. */
json_t *seccomp_filter_nesting_profile(void);
