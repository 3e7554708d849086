/* Writes a worker's metrics in Prometheus's text format, for monitor.c to serve. Their only labels are a namespace and
 * words from fixed lists. */
#pragma once

#include "worker/fleet/fleet.h"

void exposition_write_own(const struct fleet *fleet, const struct settings *settings, struct buffer *out);
void exposition_write_census(const json_t *namespaces, struct buffer *out); /* What census_take() gave. */
