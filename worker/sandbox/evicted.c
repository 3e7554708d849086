#include "worker/sandbox/evicted.h"

#include <stdio.h>
#include <sys/param.h>
#include <uthash.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define MAX_EVICTED 4096
/* Jobs stop this long before the grace period ends, or halfway through it if that is later, to leave time for
 * saving. */
#define SAVING_MAX_MS 30000
#define SIGNAL_GRACE_MS 20000 /* Assumed: a node that shuts down gives its pods about this long. */

struct evicted {
    char id[sizeof((struct sandbox_ref){0}).id];
    int64_t stop_jobs_at_ms, ends_at_ms;
    UT_hash_handle hh;
};

static struct evicted *find(const struct backend_context *context, const char *id) {
    struct evicted *found;
    HASH_FIND_STR(context->evicted, id, found);
    return found;
}

static void note(struct backend_context *context, const char *id, int64_t for_jobs_ms, int64_t left_ms) {
    struct evicted *evicted = find(context, id);
    if (!evicted && HASH_COUNT(context->evicted) == MAX_EVICTED)
        return;
    if (!evicted) {
        evicted = memory_zeroed(sizeof *evicted);
        (void)snprintf(evicted->id, sizeof evicted->id, "%s", id);
        HASH_ADD_STR(context->evicted, id, evicted);
    }
    evicted->stop_jobs_at_ms = clock_steady_ms() + for_jobs_ms;
    evicted->ends_at_ms = clock_steady_ms() + left_ms;
}

void evicted_note(struct backend_context *context, const char *id, int64_t left_ms, int64_t grace_ms) {
    note(context, id, left_ms - MIN(SAVING_MAX_MS, grace_ms / 2), left_ms);
}

void evicted_note_signal(struct backend_context *context, const char *id) {
    int64_t longest_ms = context->settings->kubernetes.eviction_grace_ms;
    if (!find(context, id))
        note(context, id, MIN(SIGNAL_GRACE_MS, longest_ms) / 2, longest_ms);
}

static void forget(struct backend_context *context, struct evicted *evicted) {
    HASH_DEL(context->evicted, evicted);
    free(evicted);
}

void evicted_forget(struct backend_context *context, const char *id) {
    struct evicted *evicted = find(context, id);
    if (evicted)
        forget(context, evicted);
}

void evicted_forget_all(struct backend_context *context) {
    while (context->evicted)
        forget(context, context->evicted);
}

json_t *evicted_list(struct backend_context *context) {
    json_t *ids = NULL;
    struct evicted *evicted, *next;
    HASH_ITER (hh, context->evicted, evicted, next) {
        if (evicted->ends_at_ms < clock_steady_ms()) {
            forget(context, evicted);
            continue;
        }
        ids = ids ? ids : must(json_array());
        json_array_append_new(ids, json_string(evicted->id));
    }
    return ids;
}

bool evicted_is_out_of_time(const struct backend_context *context, const char *id) {
    const struct evicted *evicted = find(context, id);
    return evicted && evicted->stop_jobs_at_ms <= clock_steady_ms();
}
