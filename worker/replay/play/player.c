#include "worker/replay/play/player.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/replay/compare/compare.h"
#include "worker/replay/play/against.h"
#include "worker/replay/play/sandbox_options.h"
#include "worker/replay/play/setup.h"

struct player {
    struct play_context *context;
    size_t slot;
    int64_t index, began_ms;
    json_t *run, *outcome;
    struct pass *pass;
    struct sandbox_options sandbox;
    struct against against;
    size_t counted;    /* The steps of the pass in hand that have ended, without set-up. */
    size_t reached;    /* The most that any pass has counted, for the display of progress. */
    bool starts_again; /* Once the pass in hand has ended. */
};

static void start_run(struct player *player);
static void start_pass(struct player *player, size_t end);

void player_cancel(struct player *player) {
    pass_cancel(player->pass);
}

/* A part of the reply that could not be fetched matters only if the rest does not show the step to be the same. */
static void compare_with_recording(struct player *player, const struct step_end *end) {
    const char *skip = end->reason ? end->reason : value_get_text(end->step, "skip");
    if (skip || value_get_flag(end->step, "setup")) {
        outcome_add_other(player->outcome, end->step, end->reason ? end->verdict : VERDICT_SKIPPED, skip);
        return;
    }
    const struct rules *rules = &player->context->options->rules;
    scoped_json json_t *differences = compare_step(rules, end->step, end->reply, end->tool_calls);
    const char *unknown = compare_why_unknown(rules, end->step, end->reply, differences);
    if (unknown)
        outcome_add_other(player->outcome, end->step, VERDICT_SKIPPED, unknown);
    else if (end->fetch_failure && json_array_size(differences))
        outcome_add_other(player->outcome, end->step, VERDICT_FAILED, end->fetch_failure->message);
    else
        outcome_add_compared(player->outcome, end->step, end->reply, differences, false);
}

static bool on_step_ended(void *arg, const struct step_end *end) {
    struct player *player = arg;
    struct play_context *context = player->context;
    if (!player->against.passes && !context->halt.kind && sandbox_options_revise(&player->sandbox, end)) {
        player->starts_again = true;
        return false;
    }
    if (context->options->against)
        against_add(&player->against, end);
    else
        compare_with_recording(player, end);
    if (!value_get_flag(end->step, "setup") && ++player->counted > player->reached) {
        player->reached++;
        context->steps_done++;
    }
    return true;
}

static void finish(struct player *player) {
    struct play_context *context = player->context;
    size_t slot = player->slot;
    scoped_json json_t *outcome = player->outcome;
    if (context->options->against)
        against_conclude(&player->against, outcome);
    if (value_get(outcome, "note") && player->sandbox.note.len)
        buffer_printf(&player->sandbox.note, "; %s", value_get_text(outcome, "note"));
    if (player->sandbox.note.len)
        json_object_set_new(outcome, "note", value_text(player->sandbox.note.data, player->sandbox.note.len));
    json_object_set_new(outcome, "seconds", json_real((double)(clock_steady_ms() - player->began_ms) / 1000));
    against_close(&player->against);
    sandbox_options_close(&player->sandbox);
    json_decref(player->run);
    free(player);
    context->finished(context->arg, slot, outcome);
}

static void on_pass_ended(void *arg, const char *kept_session) {
    struct player *player = arg;
    if (player->starts_again) {
        start_run(player);
        return;
    }
    if (kept_session)
        json_object_set_new(player->outcome, "session", json_string(kept_session));
    size_t end = player->context->options->against ? against_next_pass(&player->against) : 0;
    if (end)
        start_pass(player, end);
    else
        finish(player);
}

static void start_pass(struct player *player, size_t end) {
    const struct replay_options *options = player->context->options;
    player->counted = 0;
    player->pass = pass_start(&(struct pass_order){
        .context = player->context,
        .run = player->run,
        .sandbox = player->sandbox.stated,
        .image = player->against.passes % 2 ? options->against : options->image,
        .end = end,
        .keep = options->keep && (!options->against || player->against.passes == 1),
        .step_ended = on_step_ended,
        .ended = on_pass_ended,
        .arg = player,
    });
}

static void start_run(struct player *player) {
    player->starts_again = false;
    json_decref(player->outcome);
    player->outcome = outcome_new(player->run, player->index);
    against_close(&player->against);
    if (player->context->options->against)
        against_open(&player->against, player->context, player->run);
    start_pass(player, json_array_size(value_get(player->run, "steps")));
}

struct player *player_start(struct play_context *context, json_t *run, int64_t index, size_t slot) {
    struct player *player = memory_zeroed(sizeof *player);
    *player =
        (struct player){.context = context, .slot = slot, .index = index, .began_ms = clock_steady_ms(), .run = run};
    setup_for_jupyter(run);
    sandbox_options_open(&player->sandbox, run, context->options);
    start_run(player);
    return player;
}
