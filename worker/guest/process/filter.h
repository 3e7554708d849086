/* Builds the seccomp filter that spawn.c puts on each kernel and command, on top of the backend's. It keeps code
 * from acting on the guest, and enforces `subprocesses: false`. */
#pragma once

#include <linux/filter.h>
#include <stdbool.h>
#include <sys/types.h>

struct filter {
    struct sock_filter code[160];
    unsigned short len;
};

/* With nested, it takes back the calls that the outer sandbox allows only for bwrap's sake. Root cannot become
 * barred_uid, unless that is 0. */
void filter_build(struct filter *filter, bool subprocesses, bool nested, uid_t barred_uid);
