#include "worker/replay/play/player.h"

#include <assert.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "common/wire/job.h"
#include "worker/replay/compare/compare.h"
#include "worker/replay/play/outcome.h"
#include "worker/replay/play/tool_answers.h"
#include "worker/replay/run.h"

#define RETRY_MS 10
#define ENVELOPE_BYTES KIB /* What the client may add to a job. */
#define STATUSES_OF_THE_CODE "ok error timeout out_of_memory"

struct player {
    struct play_context *context;
    size_t slot;
    json_t *run, *outcome;
    size_t next; /* The index of the current step. */
    char session[32];
    json_t *job, *reply;
    struct tool_answers answers;
    uv_timer_t timer;
    struct error failure; /* Why the rest of the run fails, once it has a kind. */
    int64_t began_ms;
    int controls; /* Calls on the control topic that have not ended. */
    bool has_session, has_state, closing, ended;
};

static void advance(struct player *player);
static void send_job(struct player *player);

static json_t *step_of(const struct player *player) {
    return json_array_get(value_get(player->run, "steps"), player->next);
}

static void fail(struct player *player, const struct error *err) {
    if (!player->failure.kind)
        player->failure = *err;
}

static void on_closed(uv_handle_t *timer) {
    struct player *player = timer->data;
    struct play_context *context = player->context;
    size_t slot = player->slot;
    scoped_json json_t *outcome = player->outcome;
    json_decref(player->run);
    json_decref(player->job);
    free(player);
    context->finished(context->arg, slot, outcome);
}

static void end(struct player *player) {
    player->ended = true;
    if (!player->controls)
        uv_close((uv_handle_t *)&player->timer, on_closed);
}

static void on_control_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct player *player = arg;
    if (reply && !reply->is_result)
        return;
    assert(player->controls > 0);
    player->controls--;
    if (player->ended)
        end(player);
}

/* Takes the job. */
static int send_control(struct player *player, json_t *job, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    json_object_set(job, "target", value_get(player->job, "id"));
    codec_encode(ENCODING_JSON, job, &bytes);
    json_decref(job);
    if (!client_submit(player->context->client, bytes.data, bytes.len, on_control_reply, player, err))
        return -1;
    player->controls++;
    return 0;
}

void player_cancel(struct player *player) {
    if (player->job && !player->closing && player->context->client)
        send_control(player, value_pack("{ss}", "op", "cancel"), &(struct error){0});
}

static void answer_tool(struct player *player, json_t *event) {
    json_t *answer = tool_answers_find(&player->answers, &player->context->options->rules, event);
    if (!answer)
        return;
    struct error err;
    json_object_set_new(answer, "op", json_string("tool_result"));
    json_object_set(answer, "call", value_get(event, "call"));
    if (send_control(player, answer, &err) < 0 && err.kind != ERROR_FULL) { /* If full, the event comes again. */
        error_wrap(&err, "answer a tool call");
        fail(player, &err);
        player_cancel(player);
    }
}

static bool has_uri(const json_t *job) {
    json_t *file;
    size_t index;
    json_array_foreach (value_get(job, "files"), index, file)
        if (value_get(file, "uri"))
            return true;
    return false;
}

/* -1 unless the reply tells of what the code did in the state that the earlier steps left. */
static int check_reply(const struct player *player, struct error *err) {
    const json_t *reply = player->reply, *error = value_get(reply, "error");
    const char *status = value_get_text(reply, "status"), *name = slice_of_value(value_get(error, "name")).at;
    if (!word_is_in(status, STATUSES_OF_THE_CODE) && (!word_is_in(name, PATH_ERRORS) || has_uri(player->job)))
        return error_set(err, ERROR_SYSTEM, "%s (%s): %s", status ? status : "no status", name,
                         slice_of_value(value_get(error, "message")).at);
    if (json_array_size(value_get(reply, "lost")))
        return error_set(err, ERROR_SYSTEM, "the session was restored without some of its variables");
    json_t *artifact;
    size_t index;
    json_array_foreach (value_get(reply, "artifacts"), index, artifact)
        if (!value_get(artifact, "sha256") && value_has_text(value_get(artifact, "error"), "name", "StoreFailed") &&
            json_array_size(value_get(value_get(step_of(player), "result"), "artifacts")))
            return error_set(err, ERROR_SYSTEM, "the fleet could not store an artifact");
    return 0;
}

/* fetch_failure says why a part of the reply is missing, which matters only if the rest does not show it to be the
 * same.
 */
static void compare_reply(void *arg, const struct error *fetch_failure) {
    struct player *player = arg;
    const json_t *step = step_of(player);
    scoped_json json_t *differences =
        value_get(step, "skip") || value_get_flag(step, "setup")
            ? NULL
            : compare_step(&player->context->options->rules, step, player->reply, player->answers.made);
    if (!differences)
        outcome_add_other(player->outcome, step, VERDICT_SKIPPED, value_get_text(step, "skip"));
    else if (fetch_failure && json_array_size(differences))
        outcome_add_other(player->outcome, step, VERDICT_FAILED, fetch_failure->message);
    else
        outcome_add_compared(player->outcome, step, player->reply, differences);
    player->context->steps_done += !value_get_flag(step, "setup");
    player->next++;
    advance(player);
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct player *player = arg;
    struct play_context *context = player->context;
    if (reply && !reply->is_result) {
        if (value_has_text(reply->body, "type", "tool_call") && !player->closing)
            answer_tool(player, reply->body);
        return;
    }
    if (err && err->kind == ERROR_TRANSIENT && !context->halt.kind)
        context->halt = *err;
    if (player->closing) {
        end(player);
        return;
    }
    struct error failure;
    if (err) {
        player->has_session &= err->kind != ERROR_TRANSIENT; /* A close would wait as long again. */
        fail(player, context->halt.kind ? &context->halt : err);
    } else {
        player->reply = json_incref(reply->body);
        player->has_session &= !value_has_text(player->job, "op", "close");
        player->has_state |= value_get(player->reply, "session_state") != NULL;
        if (check_reply(player, &failure) < 0)
            fail(player, context->halt.kind ? &context->halt : &failure);
    }
    if (player->failure.kind)
        advance(player);
    else if (!attachments_fetch_result(&context->attachments, player->reply, compare_reply, player))
        compare_reply(player, NULL);
}

static void on_retry(uv_timer_t *timer) {
    send_job(timer->data);
}

static void on_files_stored(void *arg, const struct error *err) {
    struct player *player = arg;
    if (err) {
        fail(player, err);
        advance(player);
    } else {
        send_job(player);
    }
}

static void send_job(struct player *player) {
    struct play_context *context = player->context;
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, player->job, &bytes);
    if (bytes.len > RECORD_MAX_BYTES - ENVELOPE_BYTES &&
        attachments_store_files(&context->attachments, player->job, on_files_stored, player))
        return;
    struct error err = context->halt;
    bool allowed = context->client && (player->closing || !context->halt.kind);
    if (allowed && client_submit(context->client, bytes.data, bytes.len, on_reply, player, &err)) {
        player->has_session = true;
    } else if (allowed && err.kind == ERROR_FULL) {
        uv_timer_start(&player->timer, on_retry, RETRY_MS, 0);
    } else if (player->closing) {
        end(player);
    } else {
        fail(player, &err);
        advance(player);
    }
}

/* A recorded image is of no use to another backend. */
static void override_sandbox(json_t *job, const struct replay_options *options) {
    if (!options->backend && !options->image)
        return;
    if (!json_is_object(value_get(job, "sandbox")))
        json_object_set_new(job, "sandbox", must(json_object()));
    json_t *sandbox = value_get(job, "sandbox");
    if (options->backend && !value_has_text(sandbox, "backend", options->backend)) {
        json_object_del(sandbox, "image");
        json_object_set_new(sandbox, "backend", json_string(options->backend));
    }
    if (options->image)
        json_object_set_new(sandbox, "image", json_string(options->image));
}

/* Takes the job. */
static void begin_job(struct player *player, json_t *job) {
    scoped_text char *id = text_format("%s-%zu", player->session, player->next + 1);
    json_object_update_new(job,
                           value_pack("{sssss{sb}}", "id", id, "session", player->session, "meta", REPLAY_MARK, 1));
    assert(!player->job);
    player->job = job;
    send_job(player);
}

static void begin_step(struct player *player, const json_t *step) {
    const struct replay_options *options = player->context->options;
    json_t *job = must(json_deep_copy(value_get(step, "job")));
    override_sandbox(job, options);
    if (options->timeout_ms)
        json_object_set_new(job, "timeout_s", json_real((double)options->timeout_ms / 1000));
    enum op op = OP_EXECUTE;
    op_read(job, &op);
    if (player->has_state && !op_traits(op)->discards)
        json_object_set_new(job, "continues", json_true());
    tool_answers_open(&player->answers, value_get(step, "tool_calls"));
    begin_job(player, job);
}

/* Why the step is not to be sent, or NULL. */
static char *reason_not_to_send(const struct player *player, const json_t *step) {
    const struct replay_options *options = player->context->options;
    const char *skip = value_get_text(step, "skip"), *tool = value_get_text(step, "tool");
    if (options->until && (int64_t)outcome_step_count(player->outcome) >= options->until)
        return text_copy("it comes after --until");
    if (!value_get(step, "job"))
        return tool ? text_format("%s (%.60s)", skip, tool) : text_copy(skip);
    if (options->keep && value_has_text(value_get(step, "job"), "op", "close"))
        return text_copy("--keep leaves the session open");
    return skip && player->failure.kind && outcome_first(player->outcome, VERDICT_FAILED) ? text_copy(skip) : NULL;
}

/* After a failure, later steps would find another state than they did, and so fail too. */
static void advance(struct player *player) {
    json_decrefp(&player->job);
    json_decrefp(&player->reply);
    tool_answers_close(&player->answers);
    if (player->context->halt.kind && !player->failure.kind)
        player->failure = player->context->halt;
    for (const json_t *step; (step = step_of(player)); player->next++) {
        scoped_text char *reason = reason_not_to_send(player, step);
        if (!reason && !player->failure.kind) {
            begin_step(player, step);
            return;
        }
        outcome_add_other(player->outcome, step, reason ? VERDICT_SKIPPED : VERDICT_FAILED,
                          reason ? reason : player->failure.message);
        player->context->steps_done += !value_get_flag(step, "setup");
    }
    json_object_set_new(player->outcome, "seconds", json_real((double)(clock_steady_ms() - player->began_ms) / 1000));
    bool kept =
        player->has_session && player->context->options->keep && outcome_verdict(player->outcome) != VERDICT_FAILED;
    if (kept)
        json_object_set_new(player->outcome, "session", json_string(player->session));
    player->closing = true;
    if (player->has_session && !kept)
        begin_job(player, value_pack("{ss}", "op", "close"));
    else
        end(player);
}

struct player *player_start(struct play_context *context, json_t *run, int64_t index, size_t slot) {
    struct player *player = memory_zeroed(sizeof *player);
    *player = (struct player){.context = context,
                              .slot = slot,
                              .run = run,
                              .outcome = outcome_new(run, index),
                              .session = "replay-",
                              .began_ms = clock_steady_ms()};
    random_hex(player->session + strlen(player->session), 20);
    uv_timer_init(context->attachments.loop, &player->timer);
    player->timer.data = player;
    advance(player);
    return player;
}
