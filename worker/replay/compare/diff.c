#include "worker/replay/compare/diff.h"

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define CONTEXT_LINES 2
#define WINDOW_LINES 400 /* Of each side, from the first difference on. It bounds the table. */
#define LINE_MAX_BYTES 240
#define LEAD_BYTES 60

struct side {
    struct slice lines[WINDOW_LINES];
    size_t count;
    struct slice rest;
};

struct edit {
    char sign;
    struct slice line;
};

struct work {
    struct side a, b;
    uint16_t common[WINDOW_LINES + 1][WINDOW_LINES + 1]; /* The longest common subsequence from these lines on. */
    struct edit edits[2 * WINDOW_LINES];
    size_t count;
};

/* Moves both to CONTEXT_LINES before their first difference, and returns how many lines that passed. */
static size_t skip_common(const struct rules *rules, struct slice *a, struct slice *b) {
    struct slice ahead_a = *a, ahead_b = *b, x, y;
    size_t same = 0;
    while (slice_next_line(&ahead_a, &x) && slice_next_line(&ahead_b, &y) && rules_same_text(rules, x, y)) {
        if (++same > CONTEXT_LINES) {
            slice_next_line(a, &x);
            slice_next_line(b, &y);
        }
    }
    return same > CONTEXT_LINES ? same - CONTEXT_LINES : 0;
}

static void find_edits(const struct rules *rules, struct work *work) {
    const struct side *a = &work->a, *b = &work->b;
    for (size_t i = a->count; i--;) {
        for (size_t j = b->count; j--;) {
            uint16_t down = work->common[i + 1][j], across = work->common[i][j + 1];
            work->common[i][j] = rules_same_text(rules, a->lines[i], b->lines[j])
                                     ? (uint16_t)(work->common[i + 1][j + 1] + 1)
                                     : (uint16_t)(down > across ? down : across);
        }
    }
    for (size_t i = 0, j = 0; i < a->count || j < b->count; work->count++) {
        struct edit *edit = &work->edits[work->count];
        if (i < a->count && j < b->count && rules_same_text(rules, a->lines[i], b->lines[j])) {
            *edit = (struct edit){' ', a->lines[i++]};
            j++;
        } else if ((i == a->count && a->rest.len) || (j == b->count && b->rest.len)) {
            break; /* The remaining lines may have matches beyond the window. */
        } else if (j == b->count || (i < a->count && work->common[i + 1][j] >= work->common[i][j + 1])) {
            *edit = (struct edit){'-', a->lines[i++]};
        } else {
            *edit = (struct edit){'+', b->lines[j++]};
        }
    }
}

static bool is_near_a_change(const struct work *work, size_t at) {
    for (size_t i = at > CONTEXT_LINES ? at - CONTEXT_LINES : 0; i <= at + CONTEXT_LINES && i < work->count; i++)
        if (work->edits[i].sign != ' ')
            return true;
    return false;
}

/* How much of a changed line is the same in its partner: the line in the same position of the other sign's block. */
static size_t shared_start(const struct work *work, size_t at) {
    const struct edit *edits = work->edits;
    size_t start = at, removed = 0, shared = 0;
    while (start && edits[start - 1].sign != ' ')
        start--;
    while (start + removed < work->count && edits[start + removed].sign == '-')
        removed++;
    size_t other = edits[at].sign == '-' ? at + removed : at - removed;
    if (edits[at].sign == ' ' || other >= work->count || edits[other].sign + edits[at].sign != '-' + '+')
        return 0;
    struct slice x = edits[at].line, y = edits[other].line;
    while (shared < x.len && shared < y.len && x.at[shared] == y.at[shared])
        shared++;
    return shared;
}

/* A long line is shown from a little before where it changes. */
static void append_edit(const struct work *work, size_t at, struct buffer *out) {
    struct slice line = work->edits[at].line;
    size_t shared = shared_start(work, at), start = shared > LINE_MAX_BYTES - LEAD_BYTES ? shared - LEAD_BYTES : 0;
    line = slice_from(line, start - utf8_unfinished_suffix(line.at, start));
    bool cut = line.len > LINE_MAX_BYTES;
    buffer_printf(out, "%c%s", work->edits[at].sign, start ? "..." : "");
    utf8_append_repaired(out, line.at,
                         cut ? LINE_MAX_BYTES - utf8_unfinished_suffix(line.at, LINE_MAX_BYTES) : line.len);
    buffer_printf(out, "%s\n", cut ? "..." : "");
}

static void fill(struct side *side, struct slice text) {
    while (side->count < WINDOW_LINES && slice_next_line(&text, &side->lines[side->count]))
        side->count++;
    side->rest = text;
}

void diff_lines(const struct rules *rules, struct slice a, struct slice b, struct buffer *out) {
    bool a_ends = slice_ends(a, "\n"), ends_differ = a.len && b.len && a_ends != slice_ends(b, "\n");
    size_t line = skip_common(rules, &a, &b), shown = 0, at = 0;
    struct work *work = memory_zeroed(sizeof *work);
    fill(&work->a, a);
    fill(&work->b, b);
    find_edits(rules, work);
    for (bool gap = line > 0; at < work->count && shown < DIFF_MAX_LINES; line += work->edits[at++].sign != '+') {
        bool show = is_near_a_change(work, at);
        if (show && gap)
            buffer_printf(out, "@ line %zu\n", line + 1);
        if (show)
            append_edit(work, at, out);
        shown += show;
        gap = !show;
    }
    if (at < work->count || work->a.rest.len || work->b.rest.len)
        buffer_printf(out, "@ the rest is not shown\n");
    if (ends_differ)
        buffer_printf(out, "@ only the %s text ends with a line break\n", a_ends ? "recorded" : "new");
    free(work);
}
