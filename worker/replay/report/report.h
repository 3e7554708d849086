/* The reports on a batch that has ended, one for each output format. Each reads the journal a run at a time and
 * writes to a stream, whose errors the caller checks with ferror(). */
#pragma once

#include "worker/replay/play/batch.h"

/* `causes` is from causes_group(). */
typedef void report_fn(const struct batch *batch, const json_t *causes, FILE *out);

report_fn report_text, report_json, report_junit, report_html;

/* The wording and the helpers that they share. */
/* What the two sides of a step are called: 0 is the earlier one. */
const char *report_side(const json_t *outcome, int side);
void report_flush(struct buffer *text, FILE *out); /* Empties it. */
void report_headline(const struct batch *batch, struct buffer *out);
/* As plain lines: the run's first differing or else unstable step as a diff, and why it failed. */
void report_explain(const json_t *outcome, struct buffer *out);
void report_name_step(const json_t *step, struct buffer *out);
void report_problem(const json_t *problem, struct buffer *out);
struct slice report_field(const json_t *map, const char *key); /* Empty unless it is text. */
