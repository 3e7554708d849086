/* How long to wait before trying a failed call again. Everything that retries a dependency uses this one schedule. */
#pragma once

#include <stdint.h>

/* The wait before a retry: 100 ms, doubling with each earlier failure up to limit_ms, less up to a quarter at
 * random so that workers do not retry in step. */
int64_t backoff_ms(unsigned failures, int64_t limit_ms);
