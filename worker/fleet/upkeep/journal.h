/* Signs the notes that a worker leaves in a guest's journal, and verifies them when they come back. Nothing from a
 * sandbox is trusted, so each note is signed with the fleet's secret, for one sandbox and one purpose. A guest can then
 * only withhold what was written about its own session. task/notes.c says what the notes hold. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

enum note_kind { NOTE_SESSION, NOTE_START, NOTE_ENDING };

struct note_key {
    const char *secret, *sandbox;
};

json_t *journal_sign(struct note_key key, enum note_kind kind, json_t *fields); /* Takes fields. */
/* Turns a guest's `journal` frame into the arguments of recover.lua, and appends its blob to `results`. It leaves out
 * each note that does not verify, and the jobs before any gap. */
json_t *journal_verify(struct note_key key, const json_t *frame, struct buffer *results);
