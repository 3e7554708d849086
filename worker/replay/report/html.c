/* The report of --html: one page that needs no other file. It has no script, and its content security policy would
 * stop one from running. */
#include <inttypes.h>

#include "common/base/embedded.h"
#include "common/base/memory.h"
#include "worker/replay/pattern.h"
#include "worker/replay/report/causes.h"
#include "worker/replay/report/report.h"

#define MAX_OPEN_RUNS 20
#define MAX_CAUSES 30
/* Past these, a run gets one line, or else a browser could not open the page. */
#define DETAIL_MAX_BYTES (48 * MIB)
#define DETAIL_MAX_RUNS 500

EMBEDDED(report_style);

static void element(struct buffer *page, const char *tag, const char *class, struct slice text) {
    buffer_printf(page, "<%s class=\"%s\">%s", tag, class, slice_equals(slice_of(tag), slice_of("pre")) ? "\n" : "");
    slice_append_markup(page, text);
    buffer_printf(page, "</%s>", tag);
}

/* A cause quotes output between backticks. */
static void append_cause(struct buffer *page, struct slice cause) {
    struct slice quote;
    for (struct pattern_holes holes; pattern_find(cause, "`*`", false, &quote, &holes);) {
        slice_append_markup(page, slice_before(cause, quote.at));
        element(page, "code", "quote", holes.text);
        cause = slice_after(cause, quote.at, quote.len);
    }
    slice_append_markup(page, cause);
}

static void append_badge(struct buffer *page, enum verdict verdict) {
    buffer_printf(page, "<span class=\"badge %s\">%s</span> ", verdict_names[verdict], verdict_names[verdict]);
}

static void append_side(struct buffer *page, const json_t *outcome, const json_t *step, int number) {
    const char *side = report_side(outcome, number);
    const json_t *view = value_get(step, number ? "replayed" : "recorded"), *images = value_get(view, "images");
    buffer_printf(page, "<div class=\"%s\"><h3>%s ", side, side);
    element(page, "span", "aside", report_field(view, "status"));
    buffer_printf(page, "</h3>");
    if (report_field(view, "text").len)
        element(page, "pre", "output", report_field(view, "text"));
    else if (!json_array_size(images))
        element(page, "p", "aside", slice_of("No output"));
    for (size_t i = 0; i < json_array_size(images); i++) {
        struct slice url = slice_of_value(json_array_get(images, i));
        buffer_printf(page, "<img alt=\"%s figure %zu\" src=\"", side, i + 1);
        slice_append_markup(page, url);
        buffer_printf(page, "\">");
    }
    if (report_field(view, "files").len)
        element(page, "pre", "files", report_field(view, "files"));
    buffer_printf(page, "</div>");
}

static void append_difference(struct buffer *page, const json_t *outcome, const json_t *difference) {
    buffer_printf(page, "<h3>");
    slice_append_markup(page, report_field(difference, "field"));
    buffer_printf(page, " <span class=\"aside\">&minus; %s, + %s</span></h3><pre class=\"diff\">",
                  report_side(outcome, 0), report_side(outcome, 1));
    for (struct slice rest = report_field(difference, "diff"), line; slice_next_line(&rest, &line);)
        element(page, slice_starts(line, "-") ? "del" : slice_starts(line, "+") ? "ins" : "span", "line", line);
    buffer_printf(page, "</pre>");
}

static void append_step(struct buffer *page, const json_t *outcome, const json_t *step, bool open) {
    struct slice code = report_field(step, "code"), rest = slice_trim(code), first = rest;
    slice_next_line(&rest, &first);
    buffer_printf(page, "<details class=\"step\"%s><summary>", open ? " open" : "");
    append_badge(page, outcome_verdict(step));
    buffer_printf(page, "<b>Step %" PRId64 "</b> ", value_get_int(step, "step", 0));
    element(page, "span", "aside", report_field(step, "place"));
    element(page, "code", "gist", first);
    buffer_printf(page, "</summary>");
    if (outcome_verdict(step) == VERDICT_UNSTABLE)
        element(page, "p", "reason", slice_of("It also differs from itself on one of the images."));
    if (value_get(step, "reason"))
        element(page, "p", "reason", report_field(step, "reason"));
    if (code.len)
        element(page, "pre", "code", code);
    if (value_get(step, "replayed")) {
        buffer_printf(page, "<div class=\"sides\">");
        append_side(page, outcome, step, 0);
        append_side(page, outcome, step, 1);
        buffer_printf(page, "</div>");
    }
    for (size_t i = 0; i < json_array_size(value_get(step, "differences")); i++)
        append_difference(page, outcome, json_array_get(value_get(step, "differences"), i));
    buffer_printf(page, "</details>\n");
}

static void append_run(struct buffer *page, const json_t *outcome, bool open, bool detailed) {
    enum verdict verdict = outcome_verdict(outcome);
    const json_t *first = outcome_first(outcome, VERDICT_DIFFERENT), *failed = outcome_first(outcome, VERDICT_FAILED);
    buffer_printf(page, "<details class=\"run\"%s><summary>", open ? " open" : "");
    append_badge(page, verdict);
    element(page, "b", "name", report_field(outcome, "name"));
    scoped_buffer struct buffer about = {0};
    buffer_printf(&about, " %s:%" PRId64 ", %" PRId64 " of %zu steps the same", report_field(outcome, "file").at,
                  value_get_int(outcome, "line", 0), value_get_int(outcome, "same", 0), outcome_step_count(outcome));
    scoped_json json_t *cause = cause_of(outcome);
    if (first)
        buffer_printf(&about, ", first differs at step %" PRId64 ": ", value_get_int(first, "step", 0));
    buffer_printf(page, "<span class=\"aside\">");
    slice_append_markup(page, slice_of_buffer(&about));
    append_cause(page, slice_of_value(cause));
    buffer_printf(page, "</span></summary>\n");
    if (value_get(outcome, "note"))
        element(page, "p", "reason", report_field(outcome, "note"));
    if (!detailed)
        element(page, "p", "aside", slice_of("The page is full. To see these steps, replay with --run and this name."));
    for (size_t i = 0; detailed && i < outcome_step_count(outcome); i++) {
        const json_t *step = json_array_get(value_get(outcome, "steps"), i);
        append_step(page, outcome, step, step == first || step == failed);
    }
    buffer_printf(page, "</details>\n");
}

static void append_causes(struct buffer *page, const json_t *causes) {
    if (!json_array_size(causes))
        return;
    buffer_printf(page, "<table class=\"causes\"><tr><th>Runs</th><th>Cause of the first difference</th></tr>\n");
    for (size_t i = 0; i < json_array_size(causes) && i < MAX_CAUSES; i++) {
        buffer_printf(page, "<tr><td>%" PRId64 "</td><td>", value_get_int(json_array_get(causes, i), "runs", 0));
        append_cause(page, report_field(json_array_get(causes, i), "cause"));
        buffer_printf(page, "</td></tr>\n");
    }
    buffer_printf(page, "</table>\n");
}

static void append_head(struct buffer *page, const struct batch *batch, const json_t *causes) {
    const struct totals *totals = &batch->totals;
    const struct replay_options *options = batch->context.options;
    buffer_printf(page,
                  "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
                  "<meta http-equiv=\"Content-Security-Policy\" "
                  "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n"
                  "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                  "<title>sandfleet replay</title>\n<style>\n%s</style></head><body>\n<h1>sandfleet replay</h1>\n",
                  report_style);
    scoped_buffer struct buffer headline = {0};
    report_headline(batch, &headline);
    if (options->backend)
        buffer_printf(&headline, ". Backend: %s", options->backend);
    if (options->image)
        buffer_printf(&headline, ". Image: %s", options->image);
    if (options->against)
        buffer_printf(&headline, ". Against: %s", options->against);
    element(page, "p", "headline", slice_of_buffer(&headline));
    buffer_printf(page, "<div class=\"counts\">");
    for (size_t i = 0; i < VERDICT_COUNT; i++)
        if (i != VERDICT_UNSTABLE || options->against)
            buffer_printf(page, "<div class=\"%s\"><b>%" PRId64 "</b> run%s %s</div>",
                          totals->runs[i] ? verdict_names[i] : "skipped", totals->runs[i],
                          totals->runs[i] == 1 ? "" : "s", verdict_names[i]);
    buffer_printf(page, "</div>\n");
    append_causes(page, causes);
    for (size_t i = 0; i < json_array_size(batch->plan->problems); i++) {
        scoped_buffer struct buffer text = {0};
        report_problem(json_array_get(batch->plan->problems, i), &text);
        element(page, "p", "problem failed", slice_of_buffer(&text));
    }
}

void report_html(const struct batch *batch, const json_t *causes, FILE *out) {
    static const enum verdict order[] = {VERDICT_DIFFERENT, VERDICT_FAILED, VERDICT_UNSTABLE, VERDICT_SAME,
                                         VERDICT_SKIPPED};
    struct buffer page = {0};
    size_t written = 0, shown = 0;
    append_head(&page, batch, causes);
    for (size_t pass = 0; pass < COUNT_OF(order); pass++) {
        for (int64_t i = 0; batch->totals.runs[order[pass]] && i < batch->plan->run_count; i++) {
            scoped_json json_t *outcome = journal_get(batch->journal, i);
            if (outcome_verdict(outcome) != order[pass])
                continue;
            append_run(&page, outcome, pass < 2 && shown < MAX_OPEN_RUNS,
                       written < DETAIL_MAX_BYTES && shown < DETAIL_MAX_RUNS);
            shown++;
            written += page.len;
            report_flush(&page, out);
        }
    }
    buffer_printf(&page, "</body></html>\n");
    report_flush(&page, out);
}
