#include "worker/guest/server/journal.h"

#include <utlist.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"

struct journal_entry {
    int64_t count;
    json_t *start, *ending;
    struct journal_entry *prev, *next;
};

static size_t size_of(const json_t *note) {
    size_t len;
    value_bytes(note, &len);
    return len;
}

/* A new reference, or NULL if it is missing or too large. */
static json_t *note_in(const json_t *map, const char *key, size_t max_bytes) {
    json_t *note = value_get(map, key);
    return value_is_binary(note) && size_of(note) <= max_bytes ? json_incref(note) : NULL;
}

static void drop_oldest_ending(struct journal *journal) {
    struct journal_entry *entry = journal->oldest_ending;
    journal->ending_bytes -= size_of(entry->ending);
    json_decref(entry->ending);
    entry->ending = NULL;
    journal->oldest_ending = entry->next;
}

static void drop_oldest(struct journal *journal) {
    struct journal_entry *entry = journal->entries;
    if (entry == journal->oldest_ending)
        drop_oldest_ending(journal);
    DL_DELETE(journal->entries, entry);
    journal->length--;
    json_decref(entry->start);
    free(entry);
}

static struct journal_entry *entry_of(const struct journal *journal, const struct job *job) {
    return journal->entries && journal->entries->prev->count == job->count ? journal->entries->prev : NULL;
}

static void take_run(struct journal *journal, const struct job *job, const json_t *notes) {
    json_t *start = note_in(notes, "start", JOURNAL_START_MAX_BYTES);
    if (!journal->session)
        journal->session = note_in(notes, "session", JOURNAL_NOTE_MAX_BYTES);
    struct journal_entry *entry = entry_of(journal, job);
    if (!start) {
        while (!entry && journal->entries) /* Entries must be consecutive, so a job with no note clears them. */
            drop_oldest(journal);
        return;
    }
    if (!entry) {
        if (journal->length == JOURNAL_MAX_JOBS)
            drop_oldest(journal);
        entry = memory_zeroed(sizeof *entry);
        entry->count = job->count;
        DL_APPEND(journal->entries, entry);
        journal->length++;
    }
    json_decref(entry->start);
    entry->start = start;
}

static void take_ack(struct journal *journal, const struct job *job, const json_t *ack) {
    struct journal_entry *entry = entry_of(journal, job);
    if (!entry || entry->ending)
        return;
    entry->ending = note_in(ack, "note", JOURNAL_NOTE_MAX_BYTES);
    journal->ending_bytes += size_of(entry->ending);
    if (!journal->oldest_ending)
        journal->oldest_ending = entry;
    while (journal->ending_bytes > JOURNAL_ENDINGS_MAX_BYTES)
        drop_oldest_ending(journal);
}

void journal_take_frame(struct journal *journal, const struct job *job, const json_t *frame) {
    if (value_get_int(frame, "count", -1) != job->count)
        return;
    if (value_has_text(frame, "type", "run") && json_equal(job->id, value_get(frame, "id")))
        take_run(journal, job, value_get(frame, "notes"));
    else if (value_has_text(frame, "type", "ack") && job->state != JOB_RUNNING)
        take_ack(journal, job, frame);
}

void journal_clear(struct journal *journal) {
    while (journal->entries)
        drop_oldest(journal);
    json_decref(journal->session);
    *journal = (struct journal){0};
}

json_t *journal_to_frame(const struct journal *journal, const struct job *job, int64_t after) {
    json_t *jobs = must(json_array());
    for (const struct journal_entry *entry = journal->entries; entry; entry = entry->next)
        if (entry->count > after)
            json_array_append_new(jobs, value_pack("{sOsO*}", "start", entry->start, "ending", entry->ending));
    return value_pack("{sssIsbsO*so}", "type", "journal", "count", (json_int_t)job->count, "pending",
                      job->state != JOB_NONE, "session", journal->session, "jobs", jobs);
}
