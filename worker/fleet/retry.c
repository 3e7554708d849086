#include "worker/fleet/retry.h"

#include <stddef.h>
#include <utlist.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"

#define RETRY_MAX_MS 1000

void retry_cancel(struct retries *all, struct retry *retry) {
    if (retry->due)
        DL_DELETE(all->scheduled, retry);
    retry->due = NULL;
}

void retry_later(struct retries *all, struct retry *retry, void (*due)(void *arg), void *arg) {
    retry_cancel(all, retry);
    retry->due = due;
    retry->arg = arg;
    retry->due_at_ms = clock_steady_ms() + backoff_ms(retry->failures++, RETRY_MAX_MS);
    DL_APPEND(all->scheduled, retry);
}

void retries_tick(struct retries *all) {
    int64_t now_ms = clock_steady_ms();
    struct retry *retry;
    size_t count;
    DL_COUNT(all->scheduled, retry, count);
    /* A callback may cancel or schedule any other, so the list is rotated and never walked. */
    while (count-- && (retry = all->scheduled)) {
        void (*due)(void *arg) = retry->due;
        DL_DELETE(all->scheduled, retry);
        if (retry->due_at_ms > now_ms) {
            DL_APPEND(all->scheduled, retry);
        } else {
            retry->due = NULL;
            due(retry->arg);
        }
    }
}
