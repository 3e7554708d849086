#include "worker/fleet/task/notes.h"

#include "common/wire/frame.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/task/claim.h"
#include "worker/fleet/upkeep/journal.h"

#define RESULT_MAX_NOTE_BYTES (JOURNAL_NOTE_MAX_BYTES / 4) /* Only a result that the store refused is larger. */

static json_t *sign(const struct task *task, enum note_kind kind, json_t *fields) {
    struct note_key key = {.secret = task->tenant->secret, .sandbox = task->claim->ref.id};
    return journal_sign(key, kind, fields);
}

static json_t *describe_session(struct task *task) {
    const struct claim *claim = task->claim;
    scoped_text char *options = stored_text(claim->options), *ref = stored_ref_text(&claim->ref);
    scoped_text char *lost = claim->lost ? stored_text(claim->lost) : NULL;
    return value_pack("{ssss*sssssIssss*}", "session", task->session, "user", task_job(task)->user, "options", options,
                      "ref", ref, "epoch", (json_int_t)claim->epoch, "found", claim->session_state, "lost", lost);
}

static json_t *describe_record(const struct task *task) {
    const struct record_place *place = &task->record->place;
    if (task->claim->record)
        return json_incref(task->claim->record);
    return value_pack("{sosIsI}", "log", record_log_name(place->control, place->partition), "offset",
                      (json_int_t)place->offset, "time", (json_int_t)place->time_ms);
}

static json_t *describe_start(struct task *task) {
    const struct claim *claim = task->claim;
    return value_pack("{sI ss ss ss sI sI sI sb ss* so}", "count", (json_int_t)claim->count, "id", task->id, "hash",
                      task_job(task)->hash, "worker", task->tenant->member, "epoch", (json_int_t)claim->epoch,
                      "attempt", (json_int_t)claim->attempt, "patience_ms", (json_int_t)task_patience_ms(task),
                      "may_rerun", claim->may_rerun, "checkpoint", claim->checkpoint, "record", describe_record(task));
}

json_t *notes_for_run(struct task *task) {
    json_t *session = task->claim->count == 1 ? sign(task, NOTE_SESSION, describe_session(task)) : NULL;
    return value_pack("{soso*}", "start", sign(task, NOTE_START, describe_start(task)), "session", session);
}

/* The note repeats the finish script's arguments, except that `checkpoint` is the session's checkpoint after the job,
 * even if the job wrote none. */
json_t *notes_for_acknowledgement(struct task *task) {
    const struct claim *claim = task->claim;
    const struct buffer *result = claim->pointer.len ? &claim->pointer : &claim->packed;
    json_t *fields =
        value_pack("{sIsoss*so*}", "count", (json_int_t)claim->count, "caption", task_caption(task), "checkpoint",
                   value_get_flag(claim->ending, "unchanged") ? claim->checkpoint : NULL, "result",
                   result->len <= RESULT_MAX_NOTE_BYTES ? value_binary(result->data, result->len) : NULL);
    json_object_update(fields, claim->ending);
    return sign(task, NOTE_ENDING, fields);
}
