/* The table of a job's fields: which ops take each, what it may hold, and its normal form. job.c checks every job
 * against it, using the rules of rules.h. */
#pragma once

#include "common/wire/job.h"

/* Checks every field of a body whose `op` is known, and brings it to normal form in place. */
int job_fields_normalise(json_t *body, enum op op, enum encoding encoding, const char *namespace, struct error *err);
/* The same for one field, which must be in the table and present. */
int job_field_normalise(json_t *body, const char *name, enum encoding encoding, const char *namespace,
                        struct error *err);
bool job_fields_are_level_2(const json_t *body); /* Whether a body in normal form uses a field that 0.1.0 lacks. */
/* Whether a field of a body in normal form counts towards the job's hash. */
bool job_field_is_content(const char *name, const json_t *value);
