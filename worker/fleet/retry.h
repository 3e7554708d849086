/* Timers with exponential backoff, for whatever the fleet must try again. They fire on the fleet's tick and not on the
 * event loop's clock, so that the simulation controls them. */
#pragma once

#include <stdint.h>

/* A member of whatever is retried. It starts zeroed, and must be cancelled before it is freed. */
struct retry {
    void (*due)(void *arg); /* NULL unless it is scheduled. */
    void *arg;
    int64_t due_at_ms;
    unsigned failures;
    struct retry *prev, *next;
};

struct retries {
    struct retry *scheduled;
};

/* Waits longer each time, up to a second. Replaces what was scheduled. */
void retry_later(struct retries *all, struct retry *retry, void (*due)(void *arg), void *arg);
void retry_cancel(struct retries *all, struct retry *retry); /* Idempotent. */
void retries_tick(struct retries *all);
