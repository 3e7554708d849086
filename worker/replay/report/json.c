/* The report of --json: one object on one line, with the totals and each step that was not the same. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/replay/report/causes.h"
#include "worker/replay/report/report.h"

#define REPORT_VERSION 1

/* Only the steps that are not the same, and without what is there for the page. */
static void shorten(json_t *outcome) {
    json_t *steps = must(json_array()), *step;
    size_t index;
    json_object_set_new(outcome, "cause", cause_of(outcome));
    json_array_foreach (value_get(outcome, "steps"), index, step) {
        json_object_del(step, "recorded");
        json_object_del(step, "replayed");
        if (outcome_verdict(step) != VERDICT_SAME)
            json_array_append(steps, step);
    }
    const json_t *first = outcome_first(outcome, VERDICT_DIFFERENT);
    json_object_set(outcome, "first_difference", first ? value_get(first, "step") : json_null());
    json_object_set_new(outcome, "steps", json_integer((json_int_t)outcome_step_count(outcome)));
    json_object_set_new(outcome, "details", steps);
    json_object_del(outcome, "index");
}

void report_json(const struct batch *batch, const json_t *causes, FILE *out) {
    const struct totals *totals = &batch->totals;
    struct buffer text = {0};
    buffer_printf(&text, "{\"v\":%d,\"runs\":%" PRId64 ",\"steps\":%" PRId64, REPORT_VERSION, totals_sum(totals->runs),
                  totals_sum(totals->steps));
    for (size_t i = 0; i < VERDICT_COUNT; i++)
        buffer_printf(&text, ",\"%s\":%" PRId64, verdict_names[i], totals->steps[i]);
    buffer_printf(&text, ",\"resumed\":%" PRId64 ",\"skips\":", totals->resumed);
    codec_encode(ENCODING_JSON, totals->skips, &text);
    scoped_json json_t *counts = must(json_deep_copy(causes));
    for (size_t i = 0; i < json_array_size(counts); i++)
        json_object_del(json_array_get(counts, i), "first");
    buffer_printf(&text, ",\"causes\":");
    codec_encode(ENCODING_JSON, counts, &text);
    buffer_printf(&text, ",\"problems\":");
    codec_encode(ENCODING_JSON, batch->plan->problems, &text);
    buffer_printf(&text, ",\"results\":[");
    for (int64_t i = 0; i < batch->plan->run_count; i++) {
        scoped_json json_t *outcome = journal_get(batch->journal, i);
        shorten(outcome);
        buffer_append(&text, ",", i > 0);
        codec_encode(ENCODING_JSON, outcome ? outcome : json_null(), &text);
        report_flush(&text, out);
    }
    buffer_printf(&text, "]}\n");
    report_flush(&text, out);
}
