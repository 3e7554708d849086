#include "worker/replay/report/causes.h"

#include <ctype.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/replay/pattern.h"
#include "worker/replay/report/report.h"

#define CAUSES_MAX 1000
#define ERROR_MAX_BYTES 120
#define CHANGE_MAX_BYTES 40

static bool is_word_character(char c) {
    return isalnum((unsigned char)c) || c == '_' || (c & 0x80);
}

/* A number that is no part of a name becomes N. */
static void append_masked(struct buffer *out, struct slice text) {
    for (char last = 0; text.len;) {
        bool is_number = !is_word_character(last) && isdigit((unsigned char)*text.at) && pattern_take(&text, "#", NULL);
        last = is_number ? 'N' : *text.at;
        buffer_append(out, &last, 1);
        text = slice_from(text, !is_number);
    }
}

static bool append_error(struct buffer *out, struct slice line) {
    struct pattern_holes holes;
    struct slice rest = line = slice_trim(line);
    if (slice_take(&rest, "E ")) /* pytest quotes an exception so. */
        rest = line = slice_trim(rest);
    slice_take_any(&rest, NAME_CHARACTERS);
    struct slice name = slice_before(line, rest.at);
    const char *missing = slice_find(line, ": command not found");
    if (slice_starts(line, "The edit does not apply")) {
        buffer_printf(out, "an edit does not apply");
    } else if (missing) {
        const char *space = memrchr(line.at, ' ', slice_before(line, missing).len);
        slice_append(out, slice_from(line, space ? slice_before(line, space).len + 1 : 0));
    } else if (slice_find(line, "No such file or directory")) {
        buffer_printf(out, "a file or folder is missing");
    } else if (pattern_is(line, "*: No module named *", &holes)) {
        buffer_printf(out, "No module named ");
        slice_append(out, holes.text);
    } else if ((slice_ends(name, "Error") || slice_ends(name, "Exception")) && (!rest.len || *rest.at == ':')) {
        append_masked(out, line);
    } else {
        return false;
    }
    slice_cut_buffer(out, ERROR_MAX_BYTES);
    return true;
}

/* The first error in one side's text that the other's lacks. */
static bool find_error(const json_t *step, const char *side, const char *other_side, struct buffer *out) {
    struct slice other = report_field(value_get(step, other_side), "text"), line;
    for (struct slice rest = report_field(value_get(step, side), "text"); slice_next_line(&rest, &line);) {
        if (append_error(out, line) && !memmem(other.at, other.len, line.at, line.len))
            return true;
        slice_cut_buffer(out, 0);
    }
    return false;
}

/* Leaves what differs between the two, as whole words. */
static void trim_common(struct slice *a, struct slice *b) {
    size_t head = 0, tail = 0, shorter = a->len < b->len ? a->len : b->len;
    while (head < shorter && a->at[head] == b->at[head])
        head++;
    while (head && is_word_character(a->at[head - 1]))
        head--;
    while (head + tail < shorter && a->at[a->len - 1 - tail] == b->at[b->len - 1 - tail])
        tail++;
    while (tail && is_word_character(a->at[a->len - tail]))
        tail--;
    *a = (struct slice){a->at + head, a->len - head - tail};
    *b = (struct slice){b->at + head, b->len - head - tail};
}

static void describe_change(const json_t *difference, struct buffer *out) {
    const char *field = report_field(difference, "field").at;
    scoped_buffer struct buffer removed = {0}, added = {0};
    bool is_name = word_is_in(field, "status exit_code error");
    for (struct slice rest = report_field(difference, "diff"), line; slice_next_line(&rest, &line);) {
        struct buffer *side = slice_take(&line, "-") ? &removed : slice_take(&line, "+") ? &added : NULL;
        if (side && !side->len)
            (is_name ? slice_append : append_masked)(side, line);
    }
    struct slice old = slice_of_buffer(&removed), new = slice_of_buffer(&added);
    if (!old.len || !new.len) {
        buffer_printf(out, "%s has %s lines", field, old.len ? "fewer" : "more");
        return;
    }
    trim_common(&old, &new);
    if (slice_equals(old, new))
        buffer_printf(out, "%s has other numbers", field);
    else if (old.len <= CHANGE_MAX_BYTES && new.len <= CHANGE_MAX_BYTES && strcmp(field, "artifacts") != 0)
        buffer_printf(out, "%s has `%.*s` for `%.*s`", field, (int)new.len, new.at, (int)old.len, old.at);
    else
        buffer_printf(out, "%s has other content", field);
}

json_t *cause_of(const json_t *outcome) {
    const json_t *step = outcome_first(outcome, VERDICT_DIFFERENT);
    const json_t *old = value_get(value_get(step, "recorded"), "status");
    const json_t *new = value_get(value_get(step, "replayed"), "status");
    scoped_buffer struct buffer cause = {0};
    if (!step)
        return NULL;
    if (!json_equal(old, new) && word_is_in(json_string_value(new), "timeout out_of_memory"))
        buffer_printf(&cause, "it ran out of %s", value_equals_text(new, "timeout") ? "time" : "memory");
    else if (!find_error(step, "replayed", "recorded", &cause) && find_error(step, "recorded", "replayed", &cause))
        buffer_printf(&cause, " (no longer)");
    if (!cause.len)
        describe_change(json_array_get(value_get(step, "differences"), 0), &cause);
    scoped_buffer struct buffer printable = {0};
    slice_append_printable(&printable, slice_of_buffer(&cause));
    return value_text(printable.data, printable.len);
}

static void insert_by_size(json_t *groups, json_t *group) {
    size_t place = json_array_size(groups);
    while (place && value_get_int(json_array_get(groups, place - 1), "runs", 0) < value_get_int(group, "runs", 0))
        place--;
    json_array_insert(groups, place, group);
}

json_t *causes_group(const struct batch *batch) {
    scoped_json json_t *by_cause = must(json_object());
    const int64_t *runs = batch->totals.runs;
    for (int64_t i = 0; (runs[VERDICT_DIFFERENT] || runs[VERDICT_FAILED]) && i < batch->plan->run_count; i++) {
        scoped_json json_t *outcome = journal_get(batch->journal, i), *found = cause_of(outcome);
        const char *cause = json_string_value(found);
        if (!cause)
            continue;
        if (!json_object_get(by_cause, cause) && json_object_size(by_cause) >= CAUSES_MAX)
            cause = "other causes";
        if (!json_object_get(by_cause, cause))
            json_object_set_new(by_cause, cause, value_pack("{sssis[]}", "cause", cause, "runs", 0, "first"));
        json_t *group = json_object_get(by_cause, cause);
        json_object_set_new(group, "runs", json_integer(value_get_int(group, "runs", 0) + 1));
        if (json_array_size(value_get(group, "first")) < CAUSE_MAX_RUNS)
            json_array_append_new(value_get(group, "first"), json_integer(i));
    }
    json_t *groups = must(json_array()), *group;
    const char *cause;
    json_object_foreach (by_cause, cause, group)
        insert_by_size(groups, group);
    return groups;
}
