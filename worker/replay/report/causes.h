/* Names the cause of a run's first difference, in words that runs with the same cause share, and groups the runs of a
 * batch by it. The cause is worked out from the outcome's text, so it needs nothing new in a journal. */
#pragma once

#include "worker/replay/play/batch.h"

#define CAUSE_MAX_RUNS 20

json_t *cause_of(const json_t *outcome); /* Text, or NULL if no step differs. */
/* A list, with the most common first, of `cause`, its count of `runs`, and the indexes of the `first` of those. It
 * reads the whole journal. */
json_t *causes_group(const struct batch *batch);
