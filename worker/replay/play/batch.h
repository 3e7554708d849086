/* Replays the runs of a plan, several at a time, each with a player. It leaves out the runs that the journal already
 * has, adds each new outcome to the journal, and keeps the totals for the reports. Loop thread only. */
#pragma once

#include "worker/replay/import/plan.h"
#include "worker/replay/play/journal.h"
#include "worker/replay/play/outcome.h"
#include "worker/replay/play/player.h"

#define BATCH_MAX_SKIP_REASONS 50

struct totals {
    int64_t runs[VERDICT_COUNT], steps[VERDICT_COUNT];
    int64_t resumed; /* Runs whose outcomes were in the journal. */
    json_t *skips;   /* Each reason to its count of steps. */
};

/* Its user fills in the plan, the journal, `parallel`, and the context's options, client and attachments. */
struct batch {
    struct plan *plan;
    struct journal *journal;
    size_t parallel;
    struct play_context context;
    struct totals totals;

    struct player **players;
    size_t playing;
    int64_t next_offset, next_index;
    uv_timer_t close_timer;
    struct error failure;
};

/* Runs the loop until every run has an outcome, and closes the client. Call batch_free() afterwards. */
int batch_play(struct batch *batch, struct error *err);
/* Fails what is left, and closes the open sessions if that is quick. A second call does not wait for them. */
void batch_interrupt(struct batch *batch);
void batch_free(struct batch *batch);

int64_t totals_sum(const int64_t counts[VERDICT_COUNT]);
