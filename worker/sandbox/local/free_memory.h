/* Measures how much more memory processes on this machine could use before the kernel starts killing. It reads only
 * files that the kernel makes in memory, so the loop thread may call it. */
#pragma once

#include <stdint.h>

#define PROC_FOLDER "/proc"

/* In each call, `proc` is PROC_FOLDER except in tests, and -1 means that the kernel does not say. */
int64_t free_memory_total_mb(const char *proc);
/* The least of MemAvailable and what the cgroup and each one above it still allow. Cached files count as free, and
 * files in a tmpfs do not. `cgroup` is a folder of either version, or empty. */
int64_t free_memory_mb(const char *proc, const char *cgroup);
