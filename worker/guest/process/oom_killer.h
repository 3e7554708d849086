/* Kills the largest of the code's processes when the sandbox passes `memory_mb`, as Linux would. gVisor's kernel does
 * not, and at the wider limit of its cgroup the whole sandbox dies. The memory is measured more often the less is left.
 *
 * A process has one memory limit, so the state is global. Until oom_killer_open() no call does anything. */
#pragma once

#include "worker/guest/watches.h"

void oom_killer_open(int64_t limit_bytes);
void oom_killer_watch(struct watches *watches, bool in_job);
void oom_killer_enforce(int64_t now_ms); /* On each turn of the loop. */
int64_t oom_killer_kills(void);
