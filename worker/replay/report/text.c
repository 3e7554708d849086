/* The summary that replay prints on the terminal. */
#include <inttypes.h>

#include "worker/replay/report/causes.h"
#include "worker/replay/report/report.h"

#define MAX_LIKE_FAILURES 3
#define CAUSE_MAX_EXAMPLES 3

/* Recorded text must not steer the terminal. */
static void print(struct buffer *text, FILE *out) {
    bool colours = isatty(fileno(out)) && !getenv("NO_COLOR");
    struct buffer safe = {0};
    for (struct slice rest = slice_of_buffer(text), line; slice_next_line(&rest, &line);) {
        int colour = !colours ? 0 : slice_starts(line, "    -") ? 31 : slice_starts(line, "    +") ? 32 : 0;
        if (colour)
            buffer_printf(&safe, "\x1b[%dm", colour);
        slice_append_printable(&safe, line);
        buffer_printf(&safe, "%s\n", colour ? "\x1b[0m" : "");
    }
    report_flush(&safe, out);
    buffer_free(text);
}

static void name_run(const json_t *outcome, struct buffer *text) {
    slice_append_printable(text, report_field(outcome, "name"));
    buffer_printf(text, " (%s:%" PRId64 "): ", report_field(outcome, "file").at, value_get_int(outcome, "line", 0));
}

static void print_run(const json_t *outcome, FILE *out) {
    struct buffer text = {0};
    name_run(outcome, &text);
    report_explain(outcome, &text);
    buffer_printf(&text, "\n");
    print(&text, out);
}

/* The first runs of a cause are shown in full, and the next ones by name. */
static void print_cause(const struct batch *batch, const json_t *group, FILE *out) {
    const json_t *first = value_get(group, "first");
    int64_t runs = value_get_int(group, "runs", 0);
    struct buffer text = {0};
    buffer_printf(&text, "== %" PRId64 " run%s: %s\n\n", runs, runs == 1 ? "" : "s", report_field(group, "cause").at);
    print(&text, out);
    for (size_t i = 0; i < json_array_size(first); i++) {
        scoped_json json_t *outcome = journal_get(batch->journal, json_integer_value(json_array_get(first, i)));
        if (i < CAUSE_MAX_EXAMPLES) {
            print_run(outcome, out);
            continue;
        }
        name_run(outcome, &text);
        report_name_step(outcome_first(outcome, VERDICT_DIFFERENT), &text);
        buffer_printf(&text, " differs likewise\n");
    }
    if (runs > CAUSE_MAX_RUNS)
        buffer_printf(&text, "And %" PRId64 " more, which --json and --html list\n", runs - CAUSE_MAX_RUNS);
    buffer_printf(&text, "%s", text.len ? "\n" : "");
    print(&text, out);
}

/* Prints the runs that have no cause but are not the same, and those that were kept. In an outage, all fail alike. */
static void print_other_runs(const struct batch *batch, FILE *out) {
    struct buffer text = {0};
    scoped_json json_t *last_reason = NULL;
    int64_t alike = 0, left_out = 0, unstable = 0;
    for (int64_t i = 0; i < batch->plan->run_count; i++) {
        scoped_json json_t *outcome = journal_get(batch->journal, i);
        json_t *reason = value_get(outcome_first(outcome, VERDICT_FAILED), "reason");
        if (reason && !outcome_first(outcome, VERDICT_DIFFERENT)) {
            alike = json_equal(reason, last_reason) ? alike + 1 : 1;
            json_decref(last_reason);
            last_reason = json_incref(reason);
            left_out += alike > MAX_LIKE_FAILURES;
            if (alike <= MAX_LIKE_FAILURES)
                print_run(outcome, out);
        } else if (outcome_verdict(outcome) == VERDICT_UNSTABLE && unstable++ < CAUSE_MAX_EXAMPLES) {
            print_run(outcome, out);
        }
        if (value_get(outcome, "session")) {
            slice_append_printable(&text, report_field(outcome, "name"));
            buffer_printf(&text, ": kept as session %s\n", report_field(outcome, "session").at);
            print(&text, out);
        }
    }
    if (left_out)
        buffer_printf(&text, "Failed likewise: %" PRId64 " more of the runs\n", left_out);
    if (unstable > CAUSE_MAX_EXAMPLES)
        buffer_printf(&text, "Unstable too: %" PRId64 " more of the runs\n", unstable - CAUSE_MAX_EXAMPLES);
    print(&text, out);
}

void report_text(const struct batch *batch, const json_t *causes, FILE *out) {
    const struct totals *totals = &batch->totals;
    for (size_t i = 0; i < json_array_size(causes); i++)
        print_cause(batch, json_array_get(causes, i), out);
    print_other_runs(batch, out);
    struct buffer text = {0};
    const char *reason;
    json_t *count;
    json_object_foreach (totals->skips, reason, count)
        buffer_printf(&text, "Skipped %lld: %s\n", json_integer_value(count), reason);
    if (batch->plan->problem_count)
        buffer_printf(&text, "Problems in the input: %" PRId64 "\n", batch->plan->problem_count);
    report_headline(batch, &text);
    print(&text, out);
}
