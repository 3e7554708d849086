/* Decides which of a running job's events reach its caller: output within a budget, and calls of the tools that the
 * job was given. It also matches answers to open calls. It does no I/O; run.c sends what it returns. */
#pragma once

#include "common/wire/frame.h"
#include "common/wire/job.h"

#define CALL_REPEAT_MS 3000

struct tool_call {
    json_t *event;
    size_t size;
    int64_t due_ms;
};

/* Starts as zeroes, but for job and started_ms. */
struct events {
    const struct job *job;
    int64_t started_ms;
    int64_t last_seq, passed, text_bytes;
    struct tool_call calls[GUEST_MAX_OPEN_CALLS];
    size_t open, open_bytes;
    json_t *early; /* Answers to calls that are not open: after an adoption they come first. */
};

/* The event to pass on for an `event` frame, or NULL. */
json_t *events_read_output(struct events *events, const json_t *frame, int64_t now_ms);
/* Takes a `tool_call` frame. The call opens, due at once; or what this returns is the guest's answer, without `count`.
 */
json_t *events_read_call(struct events *events, json_t *frame, int64_t now_ms);
/* Takes a tool_result job's body. Returns the guest's answer, without `count`, if the call was open. */
json_t *events_answer(struct events *events, const json_t *body);
/* An open call that is due to be sent, lent, or NULL. It is next due in CALL_REPEAT_MS. */
const json_t *events_next_due(struct events *events, int64_t now_ms);
void events_clear(struct events *events);
