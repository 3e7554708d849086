/* Reads the fields of a worker's reply, or of a step's recorded `result` (run.h), for comparisons and reports. A
 * field that was too large for the reply is read from its reference, if that has been fetched. No I/O. */
#pragma once

#include "worker/replay/slice.h"

json_t *result_ref(const json_t *result, const char *field); /* FIELD_ref, lent, or NULL. */
/* Appends a text field: all of it if its reference has `data`. False if that is only a part. */
bool result_text(const json_t *result, const char *field, struct buffer *out);
json_t *result_value(const json_t *result, const char *field); /* Likewise a field of JSON. NULL if it is not here. */
bool result_is_image(const json_t *artifact);
json_t *result_figures(const json_t *result); /* A list of what it drew, which leaves out image files. */
void result_list_artifacts(const json_t *result, struct buffer *out); /* A line for each, with its hash. */
