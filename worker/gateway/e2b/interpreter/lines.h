/* Turns the parts of a cell's result into the lines of the code interpreter's answer. No I/O. */
#pragma once

#include "common/base/value.h"

json_t *line_of_output(const char *stream, const char *bytes, size_t len); /* The stream is stdout or stderr. */
json_t *line_of_error(const char *name, const char *message, const char *traceback);
/* For a result's `error`. The traceback is the whole one, or NULL. */
json_t *line_of_failure(const json_t *error, const char *traceback);

json_t *line_of_display(void); /* A result with no form yet. */
/* The main result. repr is the whole text, and value is the result's, or NULL. */
json_t *line_of_value(const char *repr, json_t *value);
void line_add_form(json_t *line, const char *media_type, const char *bytes, size_t len);
