/* The embedded stack's temporary directory, which only its owner can enter. It holds Redis's socket and is the
 * worker's run directory. A lock on it shows that its stack is alive. */
#pragma once

#include "common/base/error.h"

struct scratch {
    char path[64]; /* Empty until made. Short, because a socket's whole path is at most 107 bytes. */
    int lock;
};

/* Also removes this user's directories whose stacks were killed. */
int scratch_make(struct scratch *scratch, struct error *err);
void scratch_remove(struct scratch *scratch);
