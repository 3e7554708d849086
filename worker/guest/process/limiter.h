/* Holds a gVisor sandbox to its memory and processes by killing. gVisor has no OOM killer, and in version 20240729 its
 * limit on processes refuses only about one fork in seven. At the wider limits of its cgroup the whole sandbox dies.
 *
 * Past `memory_mb` the largest process is killed, as Linux would, and past the limit on processes the newest ones. The
 * less memory is left, the more often both are measured.
 *
 * A sandbox has one set of limits, so the state is global. Until limiter_open() no call does anything. */
#pragma once

#include "worker/guest/watches.h"

void limiter_open(int64_t limit_bytes, int64_t most_threads); /* With 0 for no limit on threads. */
void limiter_watch(struct watches *watches, bool in_job);
void limiter_enforce(int64_t now_ms); /* On each turn of the loop. */
int64_t limiter_oom_kills(void);
