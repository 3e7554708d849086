/* Evaluates a PEP 508 environment marker, such as `python_version < "3.11" and extra == "plot"`. The resolver uses it
 * to decide whether a requirement applies to the sandbox's Python. */
#pragma once

#include "common/base/value.h"

/* 1 or 0, or -1 if the text is not a marker or compares what cannot be compared. `variables` maps names to text, and
 * one that it lacks is empty. `extra` is normalised, or empty. */
int marker_evaluate(const char *text, const json_t *variables, const char *extra);
