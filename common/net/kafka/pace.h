/* How long this process lets Kafka records gather before it sends or fetches them. A request costs the broker and us
 * far more than a record does, so gathering leaves more of the processors for jobs. It is only done while jobs are
 * frequent and are spending much longer than that in queues anyway. For any thread. */
#pragma once

#include "common/base/value.h"

#define PACE_MAX_US 8000

void pace_note_result(const json_t *result, int64_t since_sent_us); /* Of each job. */
int64_t pace_us(void); /* The least time from one sending, or one fetch, to the next. Usually 0. */
