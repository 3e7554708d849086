/* The guest's journal (docs/internals/guest.md), and link_recall(). */
#include "tests/simulation/sim.h"

#define SHORT_JOURNAL_JOBS 1

static json_t *last_entry(const struct guest *guest) {
    return json_array_get(guest->journal, json_array_size(guest->journal) - 1);
}

void journal_note_run(struct guest *guest, json_t *notes, bool fresh) {
    if (!guest->session_note)
        guest->session_note = value_get(notes, "session");
    if (fresh)
        json_array_append_new(guest->journal, value_pack("{si}", "job", guest->job->number));
    json_object_set(last_entry(guest), "start", value_get(notes, "start"));
}

void journal_note_ending(struct guest *guest, json_t *note) {
    if (!value_get(last_entry(guest), "ending"))
        json_object_set(last_entry(guest), "ending", note);
}

/* What a guest that has been taken over might try: the journal of another, whose Redis entry it would then replace. */
static const struct guest *author_of_journal(const struct guest *guest) {
    for (const struct guest *other = sim.guests; has(FORGERY) && !guest->count && other < guest; other++)
        if (other->count && other->alive)
            return other;
    return guest;
}

static json_t *read_journal(const struct guest *guest, int64_t after) {
    json_t *jobs = must(json_array()), *entry;
    size_t index;
    json_array_foreach (guest->journal, index, entry) {
        struct planned *job = &sim.jobs[value_get_int(entry, "job", 0)];
        bool dropped = has(SHORT_JOURNAL) && index + SHORT_JOURNAL_JOBS < json_array_size(guest->journal);
        if ((int64_t)index < after)
            continue;
        job->result_lost |= dropped || !value_get(entry, "ending");
        if (job->result_lost && job->into && job->finished)
            job->into->disordered = true;
        if (!dropped)
            json_array_append_new(jobs, json_copy(entry));
    }
    return value_pack("{sIsbsO*so}", "count", (json_int_t)guest->count, "pending", guest->count && !guest->acknowledged,
                      "session", guest->session_note, "jobs", jobs);
}

void link_end_recall(struct link *link, json_t *journal) {
    frame_fn *recalled = link->recalled;
    link->recalled = NULL;
    if (recalled)
        recalled(link->recalled_arg, journal);
}

static void tell_journal(void *arg) {
    struct link *link = arg;
    if (!link->broken)
        link_end_recall(link, link->journal);
}

static void receive_recall(void *arg) {
    struct link *link = arg;
    struct guest *guest = link->guest;
    if (link->closed || link->broken)
        return;
    if (!guest->alive || !site_answers(guest->site)) {
        link_break(link, site_answers(guest->site) ? ERROR_GONE : ERROR_TRANSIENT);
        return;
    }
    guest->era = link->era > guest->era ? link->era : guest->era;
    link->journal = sim_keep(read_journal(author_of_journal(guest), link->after));
    sim_after(sim_latency_ms(), link->node, tell_journal, link);
}

bool link_recall(struct link *link, int64_t era, int64_t after, frame_fn *done, void *arg) {
    if (has(OLD_GUESTS))
        return false;
    link->recalled = done;
    link->recalled_arg = arg;
    link->era = era;
    link->after = after;
    sim_after(2, NULL, receive_recall, link);
    return true;
}
