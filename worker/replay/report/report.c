#include "worker/replay/report/report.h"

#include <inttypes.h>

#include "common/base/memory.h"

#define CODE_MAX_LINES 8

void report_flush(struct buffer *text, FILE *out) {
    if (text->len)
        (void)fwrite(text->data, 1, text->len, out);
    buffer_free(text);
}

struct slice report_field(const json_t *map, const char *key) {
    return slice_of_value(value_get(map, key));
}

const char *report_side(const json_t *outcome, int side) {
    if (value_get(outcome, "against"))
        return side ? "against" : "baseline";
    return side ? "replayed" : "recorded";
}

void report_headline(const struct batch *batch, struct buffer *out) {
    const struct totals *totals = &batch->totals;
    int64_t runs = totals_sum(totals->runs), steps = totals_sum(totals->steps);
    buffer_printf(out, "%" PRId64 " run%s, %" PRId64 " step%s:", runs, runs == 1 ? "" : "s", steps,
                  steps == 1 ? "" : "s");
    for (size_t i = 0; i < VERDICT_COUNT; i++)
        if (i != VERDICT_UNSTABLE || batch->context.options->against)
            buffer_printf(out, "%s %" PRId64 " %s", i ? "," : "", totals->steps[i], verdict_names[i]);
}

void report_problem(const json_t *problem, struct buffer *out) {
    slice_append(out, report_field(problem, "file"));
    if (value_get(problem, "line"))
        buffer_printf(out, ":%" PRId64, value_get_int(problem, "line", 0));
    buffer_printf(out, ": %s", report_field(problem, "message").at);
}

static void append_indented(struct buffer *out, const char *indent, struct slice text, size_t max_lines) {
    for (struct slice line; max_lines-- && slice_next_line(&text, &line);) {
        buffer_printf(out, "%s", indent);
        slice_append_line(out, line.len ? line : slice_of("\n"));
    }
    if (text.len)
        buffer_printf(out, "%s...\n", indent);
}

void report_name_step(const json_t *step, struct buffer *out) {
    buffer_printf(out, "step %" PRId64 " (%s)", value_get_int(step, "step", 0), report_field(step, "place").at);
}

void report_explain(const json_t *outcome, struct buffer *out) {
    const json_t *step = outcome_first(outcome, VERDICT_DIFFERENT), *failed = outcome_first(outcome, VERDICT_FAILED);
    step = step ? step : outcome_first(outcome, VERDICT_UNSTABLE);
    if (step) {
        int64_t later = value_get_int(outcome, verdict_names[outcome_verdict(step)], 1) - 1;
        report_name_step(step, out);
        buffer_printf(out,
                      outcome_verdict(step) == VERDICT_UNSTABLE ? " differs from itself on one image" : " differs");
        if (later)
            buffer_printf(out, ", as %s %" PRId64 " after it", later == 1 ? "does" : "do", later);
        buffer_printf(out, "\n");
        scoped_json json_t *code = slice_clipped(report_field(step, "code"), KIB);
        append_indented(out, "  | ", slice_of_value(code), CODE_MAX_LINES);
    }
    json_t *difference;
    size_t index;
    json_array_foreach (value_get(step, "differences"), index, difference) {
        buffer_printf(out, "  %s (- %s, + %s):\n", report_field(difference, "field").at, report_side(outcome, 0),
                      report_side(outcome, 1));
        append_indented(out, "    ", report_field(difference, "diff"), SIZE_MAX);
    }
    if (failed) {
        report_name_step(failed, out);
        buffer_printf(out, " failed: %s\n", report_field(failed, "reason").at);
    }
    if (value_get(outcome, "note"))
        buffer_printf(out, "  note: %s\n", report_field(outcome, "note").at);
}
