#include "worker/sandbox/local/template_table.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"

int template_table_find(struct template_table *table, const char *key) {
    int found = -1, unused = -1;
    pthread_mutex_lock(&table->lock);
    int64_t now_ms = clock_steady_ms();
    for (int i = 0; i < TEMPLATES_MAX; i++) {
        if (table->places[i].key && strcmp(table->places[i].key, key) == 0)
            found = i;
        else if (!table->places[i].key || now_ms - table->places[i].used_ms > 2 * (int64_t)TEMPLATE_MAX_AGE_MS)
            unused = i;
    }
    if (found < 0 && (found = unused) >= 0)
        text_replace(&table->places[found].key, key);
    if (found >= 0)
        table->places[found].used_ms = now_ms;
    pthread_mutex_unlock(&table->lock);
    return found;
}

void template_table_free(struct template_table *table) {
    for (int i = 0; i < TEMPLATES_MAX; i++)
        free(table->places[i].key);
}

void template_log_failure(const struct local_plan *plan, const char *reason) {
    log_warn("template_failed", "{sssoso}", "namespace", plan->namespace, "image",
             value_text(plan->image, strlen(plan->image)), "error", value_text(reason, strlen(reason)));
}
