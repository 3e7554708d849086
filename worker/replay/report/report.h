/* The reports on a batch that has ended, one for each output format. Each reads the journal a run at a time and
 * writes to a stream, whose errors the caller checks with ferror(). */
#pragma once

#include "worker/replay/play/batch.h"

typedef void report_fn(const struct batch *batch, FILE *out);

report_fn report_text, report_json, report_junit, report_html;

/* What they share. */
void report_flush(struct buffer *text, FILE *out); /* Empties it. */
void report_headline(const struct totals *totals, struct buffer *out);
/* As plain lines: the run's first differing step as a diff, and why it failed. */
void report_explain(const json_t *outcome, struct buffer *out);
void report_problem(const json_t *problem, struct buffer *out);
struct slice report_field(const json_t *map, const char *key); /* Empty unless it is text. */
