#include "worker/replay/play/against.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/replay/compare/compare.h"

#define PASSES_MAX 6

struct against_step {
    int64_t offsets[2]; /* Where context->replies holds the step's end in the first pass on each image. */
    unsigned differing; /* A bit for each field in which those two differ. */
    unsigned unstable;  /* And for each in which an image has differed from itself. */
};

void against_open(struct against *against, struct play_context *context, const json_t *run) {
    const json_t *steps = value_get(run, "steps");
    *against = (struct against){context, steps, memory_zeroed((json_array_size(steps) + 1) * sizeof *against->states),
                                0, NULL};
}

static unsigned bit_of(const json_t *difference) {
    const char *field = value_get_text(difference, "field"), *rest = RULES_FIELDS;
    unsigned bit = 1;
    for (; strncmp(rest, field, strlen(field)) != 0; bit <<= 1)
        rest = strchr(rest, '|') + 1;
    return bit;
}

static json_t *read_end(const struct against *against, size_t index, size_t image) {
    int64_t offset = against->states[index].offsets[image];
    json_t *end = value_file_read(&against->context->replies, &offset);
    return end ? end : value_pack("{sssb}", "reason", "its reply could not be read back", "failed", 1);
}

/* The step as if that pass had recorded it. */
static json_t *recorded_by(const struct against *against, size_t index, const json_t *end) {
    json_t *step = must(json_copy(json_array_get(against->steps, index)));
    json_object_del(step, "tool_calls");
    json_object_set(step, "result", value_get(end, "reply"));
    json_object_set(step, "tool_calls", value_get(end, "tool_calls"));
    return step;
}

static unsigned compare_with_first(const struct against *against, const struct step_end *end, size_t image) {
    scoped_json json_t *first = read_end(against, end->index, image);
    if (!value_get(first, "reply"))
        return 0;
    scoped_json json_t *step = recorded_by(against, end->index, first);
    scoped_json json_t *differences =
        compare_step(&against->context->options->rules, step, end->reply, end->tool_calls);
    unsigned fields = 0;
    for (size_t i = 0; i < json_array_size(differences); i++)
        fields |= bit_of(json_array_get(differences, i));
    return fields;
}

void against_add(struct against *against, const struct step_end *end) {
    struct against_step *state = &against->states[end->index];
    bool ran = end->verdict == VERDICT_SAME && !value_get_flag(end->step, "setup");
    if (against->passes >= 2) {
        if (end->verdict == VERDICT_FAILED && !against->failure)
            against->failure = text_copy(end->reason);
        if (ran && state->differing)
            state->unstable |= compare_with_first(against, end, against->passes % 2);
        return;
    }
    const char *reason = end->reason ? end->reason : end->fetch_failure ? end->fetch_failure->message : "";
    scoped_json json_t *kept =
        value_pack("{sO*sO*sosb}", "reply", ran ? end->reply : NULL, "tool_calls", end->tool_calls, "reason",
                   value_text(reason, strlen(reason)), "failed", end->verdict == VERDICT_FAILED || end->fetch_failure);
    state->offsets[against->passes] = value_file_append(&against->context->replies, kept);
    if (ran && against->passes == 1)
        state->differing = compare_with_first(against, end, 0);
}

size_t against_next_pass(struct against *against) {
    size_t end = json_array_size(against->steps);
    if (++against->passes == 1)
        return end;
    while (end && !(against->states[end - 1].differing & ~against->states[end - 1].unstable))
        end--;
    return against->passes < PASSES_MAX && !against->failure ? end : 0;
}

static void conclude_step(const struct against *against, size_t index, json_t *outcome) {
    const struct against_step *state = &against->states[index];
    scoped_json json_t *old = read_end(against, index, 0), *new = read_end(against, index, 1);
    scoped_json json_t *step = recorded_by(against, index, old);
    bool both_ran = value_get(old, "reply") && value_get(new, "reply");
    const json_t *failed = value_get_flag(old, "failed") ? old : value_get_flag(new, "failed") ? new : NULL;
    unsigned stable = state->differing & ~state->unstable;
    if (!both_ran || (failed && state->differing)) {
        outcome_add_other(outcome, step, failed ? VERDICT_FAILED : VERDICT_SKIPPED,
                          value_get_text(failed ? failed : old, "reason"));
        return;
    }
    if (stable && against->failure) {
        outcome_add_other(outcome, step, VERDICT_FAILED, against->failure);
        return;
    }
    scoped_json json_t *differences =
        compare_step(&against->context->options->rules, step, value_get(new, "reply"), value_get(new, "tool_calls"));
    for (size_t i = json_array_size(differences); stable && i--;)
        if (!(bit_of(json_array_get(differences, i)) & stable))
            json_array_remove(differences, i);
    const char *unknown =
        compare_why_unknown(&against->context->options->rules, step, value_get(new, "reply"), differences);
    if (stable && unknown)
        outcome_add_other(outcome, step, VERDICT_SKIPPED, unknown);
    else
        outcome_add_compared(outcome, step, value_get(new, "reply"), differences, !stable);
}

void against_conclude(struct against *against, json_t *outcome) {
    json_object_set_new(outcome, "against",
                        value_text(against->context->options->against, strlen(against->context->options->against)));
    for (size_t i = 0; i < json_array_size(against->steps); i++)
        conclude_step(against, i, outcome);
}

void against_close(struct against *against) {
    free(against->states);
    free(against->failure);
    *against = (struct against){0};
}
