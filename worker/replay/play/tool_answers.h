/* Answers the tool calls of one replayed job with the answers that were recorded, and keeps the calls that the job
 * made so that they can be compared. No I/O. */
#pragma once

#include "worker/replay/compare/rules.h"

struct tool_answers {
    json_t *unused;   /* The recorded calls that have answered none yet. */
    json_t *made;     /* The job's calls, in order. */
    json_t *given;    /* A call's id to the recorded call that answered it, since events repeat. */
    size_t max_calls; /* Later ones get an error, and are not remembered. */
};

void tool_answers_open(struct tool_answers *answers, json_t *recorded_calls);
/* A map of `value` or `error` for that event. NULL if the recorded call got no answer either. */
json_t *tool_answers_find(struct tool_answers *answers, const struct rules *rules, json_t *event);
void tool_answers_close(struct tool_answers *answers); /* Also one that is all zeroes. */
