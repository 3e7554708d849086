/* Builds the results and events that a worker sends back. A "result" here is only the part that Redis stores. Encoding
 * adds the fields of the record that it answers, so one result can answer several copies of a job. */
#pragma once

#include "common/wire/job.h"

/* The most that a result may take in either encoding, which leaves room for the fields that the fleet adds. */
#define RESULT_MAX_BYTES (RECORD_MAX_BYTES - (size_t)40 * 1024)

/* A result with only `status` and `error`, for a job whose code gave none. name is one of the documented list. */
json_t *result_failure(const char *status, const char *name, const char *message);

/* Appends the record that answers job: the result with `v`, `type`, `id`, `session` and `meta`, and with the default
 * of each field that it lacks. The same arguments give the same bytes. */
void reply_encode_result(const struct job *job, const json_t *result, struct buffer *out);
/* Likewise for an event, which has its own `type` and `seq`. */
void reply_encode_event(const struct job *job, const json_t *event, struct buffer *out);
