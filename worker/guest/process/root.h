/* What keeps root's code from harming the guest in a writable sandbox, beside the seccomp filter of filter.h.
 *
 * The guest is PID 1 of the code's namespace, so it gets no signal from there. It is not dumpable and has a capability
 * that code lacks, so code cannot trace it or open its files in /proc. The backend makes its program read-only. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

enum root_capabilities { ROOT_OF_GUEST, ROOT_OF_CODE, ROOT_OF_CODE_BUT_KILL, ROOT_TO_LEAVE };

/* For a guest that starts on a whole machine. Returns in a child that is PID 1 of new PID and mount namespaces, while
 * this process waits for it and exits as it does. */
int root_become_init(struct error *err);
/* Keeps this process and its descendants from signalling any other, such as the relay. False before Linux 6.12, or
 * without Landlock. */
bool root_confine_signals(void);
/* Permanently drops every capability outside the chosen set. Fails with errno. */
int root_keep_capabilities(enum root_capabilities which);
/* Uses a read-only bind mount. Succeeds if there is no such path. Fails with errno. */
int root_make_read_only(const char *path);
/* A container engine starts the relay with the sandbox's own files. This undoes what would make that fail or hang: a
 * root folder that others cannot search, and an /etc/passwd or /etc/group that cannot be read. Call it as root. */
void root_keep_relay_startable(void);
