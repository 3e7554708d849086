/* Keeps the notes that workers leave with the guest: one about its session, and one or two about each recent job. If
 * Redis loses writes, a worker reads them back. The guest does not look inside a note, and common/wire/frame.h has the
 * bounds. */
#pragma once

#include "worker/guest/job/job.h"

/* A zeroed struct is an empty journal. */
struct journal {
    json_t *session;
    struct journal_entry *entries;       /* Of consecutive jobs, oldest first. */
    struct journal_entry *oldest_ending; /* No entry before it has an ending. NULL if none has. */
    size_t length, ending_bytes;
};

/* Takes the notes of a `run` or `ack` frame, after `job` has taken that frame. It ignores any other. */
void journal_take_frame(struct journal *journal, const struct job *job, const json_t *frame);
void journal_clear(struct journal *journal);
json_t *journal_to_frame(const struct journal *journal, const struct job *job,
                         int64_t after); /* Jobs past that count. */
