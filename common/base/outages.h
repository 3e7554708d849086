/* Counts the failures of each service that the process depends on, for the metric sandfleet_dependency_errors_total.
 * Any thread. */
#pragma once

#include "common/base/buffer.h"

/* kafka, redis, store, or a backend's name. Any other, or NULL, counts as "other". */
void outages_count(const char *dependency);
void outages_write(struct buffer *out); /* As a metric. */
