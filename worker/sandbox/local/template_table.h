/* A template is a Python that has imported --preload and run no job, from which a backend copies new sandboxes. This
 * table decides which few a backend keeps, and each backend holds them in an array of its own. Any thread. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "worker/sandbox/local/plan.h"

#define TEMPLATES_MAX 8
/* So that a changed image is noticed, and a template that failed is tried again. */
#define TEMPLATE_MAX_AGE_MS 600000
#define TEMPLATE_START_TIMEOUT_MS 30000

/* All zeroes is an empty one, but for the lock. */
struct template_table {
    pthread_mutex_t lock;
    struct {
        char *key;
        int64_t used_ms;
    } places[TEMPLATES_MAX];
};

/* The index of the key's template, or -1 if every place is in use for another key. One that has been idle for long is
 * given to a new key: its template is past TEMPLATE_MAX_AGE_MS, so the backend makes it again. */
int template_table_find(struct template_table *table, const char *key);
void template_table_free(struct template_table *table);
void template_log_failure(const struct local_plan *plan, const char *reason);
