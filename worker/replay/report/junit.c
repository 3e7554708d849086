/* The report of --junit. A run is a test case, a difference is a failure, and a problem of the fleet or of the input
 * is an error. */
#include <inttypes.h>

#include "common/base/memory.h"
#include "worker/replay/report/report.h"

static void open_case(struct buffer *xml, struct slice file, struct slice name, double seconds) {
    buffer_printf(xml, "<testcase classname=\"");
    slice_append_markup(xml, file);
    buffer_printf(xml, "\" name=\"");
    slice_append_markup(xml, name);
    buffer_printf(xml, "\" time=\"%.3f\">", seconds);
}

/* Its first line is the message. */
static void append_finding(struct buffer *xml, const char *tag, struct slice text) {
    struct slice rest = text, first = text;
    slice_next_line(&rest, &first);
    buffer_printf(xml, "<%s message=\"", tag);
    slice_append_markup(xml, first);
    buffer_printf(xml, "\">");
    slice_append_markup(xml, text);
    buffer_printf(xml, "</%s>", tag);
}

static void append_run(struct buffer *xml, const json_t *outcome) {
    enum verdict verdict = outcome_verdict(outcome);
    scoped_buffer struct buffer explanation = {0};
    report_explain(outcome, &explanation);
    open_case(xml, report_field(outcome, "file"), report_field(outcome, "name"),
              json_number_value(value_get(outcome, "seconds")));
    if (verdict == VERDICT_SKIPPED)
        append_finding(xml, "skipped", slice_of("it has no step that can be compared"));
    else if (verdict == VERDICT_UNSTABLE)
        append_finding(xml, "skipped", slice_of_buffer(&explanation));
    else if (verdict != VERDICT_SAME)
        append_finding(xml, verdict == VERDICT_FAILED ? "error" : "failure", slice_of_buffer(&explanation));
    buffer_printf(xml, "</testcase>\n");
}

void report_junit(const struct batch *batch, const json_t *causes, FILE *out) {
    const int64_t *runs = batch->totals.runs;
    int64_t problems = (int64_t)json_array_size(batch->plan->problems);
    struct buffer xml = {0};
    buffer_printf(&xml,
                  "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"sandfleet replay\" "
                  "tests=\"%" PRId64 "\" failures=\"%" PRId64 "\" errors=\"%" PRId64 "\" skipped=\"%" PRId64 "\">\n",
                  totals_sum(runs) + problems, runs[VERDICT_DIFFERENT], runs[VERDICT_FAILED] + problems,
                  runs[VERDICT_SKIPPED] + runs[VERDICT_UNSTABLE]);
    json_t *problem;
    size_t index;
    json_array_foreach (batch->plan->problems, index, problem) {
        scoped_buffer struct buffer text = {0};
        scoped_text char *name = text_format("input problem %zu", index + 1);
        report_problem(problem, &text);
        open_case(&xml, report_field(problem, "file"), slice_of(name), 0);
        append_finding(&xml, "error", slice_of_buffer(&text));
        buffer_printf(&xml, "</testcase>\n");
    }
    for (int64_t i = 0; i < batch->plan->run_count; i++) {
        scoped_json json_t *outcome = journal_get(batch->journal, i);
        append_run(&xml, outcome);
        report_flush(&xml, out);
    }
    buffer_printf(&xml, "</testsuite>\n</testsuites>\n");
    report_flush(&xml, out);
}
