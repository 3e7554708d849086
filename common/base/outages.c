#include "common/base/outages.h"

#include <stdatomic.h>
#include <string.h>

#include "common/base/backend_table.h"
#include "common/base/memory.h"
#include "common/base/metrics.h"

#define METRIC "sandfleet_dependency_errors_total"
#define AS_NAME(name, ...) #name,

static const char *const names[] = {"kafka", "redis", "store", BACKEND_TABLE(AS_NAME) "other"};
static atomic_ullong counts[COUNT_OF(names)];

void outages_count(const char *dependency) {
    size_t i = 0;
    while (i < COUNT_OF(names) - 1 && (!dependency || strcmp(names[i], dependency) != 0))
        i++;
    counts[i]++;
}

void outages_write(struct buffer *out) {
    metrics_describe(out, METRIC, "counter", "Failed calls and connections, logged or not");
    for (size_t i = 0; i < COUNT_OF(names); i++)
        metrics_sample(out, METRIC, LABELS("dependency", names[i]), (double)counts[i]);
}
