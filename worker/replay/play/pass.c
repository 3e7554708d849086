#include "worker/replay/play/pass.h"

#include <assert.h>
#include <string.h>

#include "common/base/embedded.h"
#include "common/base/random.h"
#include "common/wire/job.h"
#include "worker/replay/play/tool_answers.h"
#include "worker/replay/run.h"

#define RETRY_MS 10
#define ENVELOPE_BYTES KIB /* What the client may add to a job. */
#define STATUSES_OF_THE_CODE "ok error timeout out_of_memory"

EMBEDDED(replay_editor);

struct pass {
    struct pass_order order;
    size_t next;     /* The index of the current step. */
    int64_t counted; /* The steps before it that are not set-up. */
    char session[32];
    json_t *job, *reply;
    struct tool_answers answers;
    uv_timer_t timer;
    struct error failure; /* Why the rest of the run fails, once it has a kind. */
    int controls;         /* Calls on the control topic that have not ended. */
    bool has_session, has_state, has_run, has_failed, stopped, kept, closing, ended;
};

static void advance(struct pass *pass);
static void send_job(struct pass *pass);

static json_t *step_of(const struct pass *pass) {
    bool goes_on = !pass->stopped && pass->next < pass->order.end;
    return goes_on ? json_array_get(value_get(pass->order.run, "steps"), pass->next) : NULL;
}

static void fail(struct pass *pass, const struct error *err) {
    if (!pass->failure.kind)
        pass->failure = *err;
}

static void on_closed(uv_handle_t *timer) {
    struct pass *pass = timer->data;
    pass->order.ended(pass->order.arg, pass->kept ? pass->session : NULL);
    json_decref(pass->job);
    free(pass);
}

static void end(struct pass *pass) {
    pass->ended = true;
    if (!pass->controls)
        uv_close((uv_handle_t *)&pass->timer, on_closed);
}

static void on_control_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct pass *pass = arg;
    if (reply && !reply->is_result)
        return;
    assert(pass->controls > 0);
    pass->controls--;
    if (pass->ended)
        end(pass);
}

/* Takes the job. */
static int send_control(struct pass *pass, json_t *job, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    json_object_set(job, "target", value_get(pass->job, "id"));
    codec_encode(ENCODING_JSON, job, &bytes);
    json_decref(job);
    if (!client_submit(pass->order.context->client, bytes.data, bytes.len, on_control_reply, pass, err))
        return -1;
    pass->controls++;
    return 0;
}

void pass_cancel(struct pass *pass) {
    if (pass->job && !pass->closing && pass->order.context->client)
        send_control(pass, value_pack("{ss}", "op", "cancel"), &(struct error){0});
}

static void answer_tool(struct pass *pass, json_t *event) {
    json_t *answer = tool_answers_find(&pass->answers, &pass->order.context->options->rules, event);
    if (!answer)
        return;
    struct error err;
    json_object_set_new(answer, "op", json_string("tool_result"));
    json_object_set(answer, "call", value_get(event, "call"));
    /* ERROR_FULL is no failure: the worker repeats the event until it is answered. */
    if (send_control(pass, answer, &err) < 0 && err.kind != ERROR_FULL) {
        error_wrap(&err, "answer a tool call");
        fail(pass, &err);
        pass_cancel(pass);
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
static int check_reply(const struct pass *pass, struct error *err) {
    const json_t *reply = pass->reply, *error = value_get(reply, "error");
    const char *status = value_get_text(reply, "status"), *name = slice_of_value(value_get(error, "name")).at;
    if (!word_is_in(status, STATUSES_OF_THE_CODE) && (!word_is_in(name, PATH_ERRORS) || has_uri(pass->job)))
        return error_set(err, ERROR_SYSTEM, "%s (%s): %s", status ? status : "no status", name,
                         slice_of_value(value_get(error, "message")).at);
    const json_t *lost = value_get(reply, "lost");
    if (json_array_size(lost) && !json_equal(lost, value_get(value_get(step_of(pass), "result"), "lost")))
        return error_set(err, ERROR_SYSTEM, "the session was restored without some of its variables");
    json_t *artifact;
    size_t index;
    json_array_foreach (value_get(reply, "artifacts"), index, artifact)
        if (!value_get(artifact, "sha256") && value_has_text(value_get(artifact, "error"), "name", "StoreFailed") &&
            json_array_size(value_get(value_get(step_of(pass), "result"), "artifacts")))
            return error_set(err, ERROR_SYSTEM, "the fleet could not store an artifact");
    return 0;
}

static void end_step(struct pass *pass, struct step_end end) {
    end.index = pass->next;
    end.step = step_of(pass);
    end.reply = pass->reply;
    end.tool_calls = pass->answers.made;
    bool counts = !value_get_flag(end.step, "setup");
    pass->counted += counts;
    end.is_refusal = !pass->has_run && word_is_in(value_get_text(end.reply, "status"), "rejected unavailable");
    pass->has_run |= end.verdict == VERDICT_SAME;
    pass->has_failed |= counts && end.verdict == VERDICT_FAILED;
    pass->stopped = !pass->order.step_ended(pass->order.arg, &end);
    pass->next++;
    json_decrefp(&pass->job);
    json_decrefp(&pass->reply);
    tool_answers_close(&pass->answers);
}

static void on_result_fetched(void *arg, const struct error *fetch_failure) {
    end_step(arg, (struct step_end){.verdict = VERDICT_SAME, .fetch_failure = fetch_failure});
    advance(arg);
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct pass *pass = arg;
    struct play_context *context = pass->order.context;
    if (reply && !reply->is_result) {
        if (value_has_text(reply->body, "type", "tool_call") && !pass->closing)
            answer_tool(pass, reply->body);
        return;
    }
    if (err && err->kind == ERROR_TRANSIENT && !context->halt.kind)
        context->halt = *err;
    if (pass->closing) {
        end(pass);
        return;
    }
    struct error failure;
    if (err) {
        /* After a timeout, skip closing the session, since the `close` job would wait just as long. */
        pass->has_session &= err->kind != ERROR_TRANSIENT;
        fail(pass, context->halt.kind ? &context->halt : err);
    } else {
        pass->reply = json_incref(reply->body);
        pass->has_session &= !value_has_text(pass->job, "op", "close");
        pass->has_state |= value_get(pass->reply, "session_state") != NULL;
        if (check_reply(pass, &failure) < 0)
            fail(pass, context->halt.kind ? &context->halt : &failure);
    }
    if (pass->failure.kind)
        advance(pass);
    else if (!attachments_fetch_result(&context->attachments, pass->reply, on_result_fetched, pass))
        on_result_fetched(pass, NULL);
}

static void on_retry(uv_timer_t *timer) {
    send_job(timer->data);
}

static void on_files_stored(void *arg, const struct error *err) {
    struct pass *pass = arg;
    if (err) {
        fail(pass, err);
        advance(pass);
    } else {
        send_job(pass);
    }
}

static void send_job(struct pass *pass) {
    struct play_context *context = pass->order.context;
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, pass->job, &bytes);
    if (bytes.len > RECORD_MAX_BYTES - ENVELOPE_BYTES &&
        attachments_store_files(&context->attachments, pass->job, on_files_stored, pass))
        return;
    struct error err = context->halt;
    bool allowed = context->client && (pass->closing || !context->halt.kind);
    if (allowed && client_submit(context->client, bytes.data, bytes.len, on_reply, pass, &err)) {
        pass->has_session = value_get(pass->job, "session");
    } else if (allowed && err.kind == ERROR_FULL) {
        uv_timer_start(&pass->timer, on_retry, RETRY_MS, 0);
    } else if (pass->closing) {
        end(pass);
    } else {
        fail(pass, &err);
        advance(pass);
    }
}

/* A recorded image is of no use to another backend. */
static void state_sandbox(json_t *job, const struct pass_order *order) {
    const char *backend = order->context->options->backend;
    if (!backend && !order->image && !json_object_size(order->sandbox))
        return;
    if (!json_is_object(value_get(job, "sandbox")))
        json_object_set_new(job, "sandbox", must(json_object()));
    json_t *sandbox = value_get(job, "sandbox");
    if (backend && !value_has_text(sandbox, "backend", backend)) {
        json_object_del(sandbox, "image");
        json_object_set_new(sandbox, "backend", json_string(backend));
    }
    json_object_update(sandbox, order->sandbox);
    if (order->image)
        json_object_set_new(sandbox, "image", json_string(order->image));
}

/* Takes the job. A job that was recorded without a session is sent without one, unless sessions are being kept. It then
 * ends as a script does, whereas a session would keep its interpreter running. */
static void begin_job(struct pass *pass, json_t *job) {
    scoped_text char *id = text_format("%s-%zu", pass->session, pass->next + 1);
    bool alone = value_get_flag(pass->order.run, "sessionless") && !pass->order.context->options->keep;
    json_object_update_new(
        job, value_pack("{ssss*s{sb}}", "id", id, "session", alone ? NULL : pass->session, "meta", REPLAY_MARK, 1));
    assert(!pass->job);
    pass->job = job;
    send_job(pass);
}

static void begin_step(struct pass *pass, const json_t *step) {
    const struct replay_options *options = pass->order.context->options;
    json_t *job = must(json_deep_copy(value_get(step, "job")));
    state_sandbox(job, &pass->order);
    if (value_get_flag(step, "edit"))
        json_object_set_new(job, "stdin", value_pack("s+", slice_of_value(value_get(job, "stdin")).at, replay_editor));
    if (options->timeout_ms)
        json_object_set_new(job, "timeout_s", json_real((double)options->timeout_ms / 1000));
    enum op op = OP_EXECUTE;
    op_read(job, &op);
    if (pass->has_state && !op_traits(op)->discards)
        json_object_set_new(job, "continues", json_true());
    tool_answers_open(&pass->answers, value_get(step, "tool_calls"));
    begin_job(pass, job);
}

/* Why the step is not to be sent, or NULL. */
static char *reason_not_to_send(const struct pass *pass, const json_t *step) {
    const struct replay_options *options = pass->order.context->options;
    const char *skip = value_get_text(step, "skip"), *tool = value_get_text(step, "tool");
    if (options->until && pass->counted >= options->until)
        return text_copy("it comes after --until");
    if (!value_get(step, "job"))
        return tool ? text_format("%s (%.60s)", skip, tool) : text_copy(skip);
    if (options->keep && value_has_text(value_get(step, "job"), "op", "close"))
        return text_copy("--keep leaves the session open");
    return skip && pass->has_failed ? text_copy(skip) : NULL;
}

/* After a failure, later steps would find another state than they did, and so fail too. */
static void advance(struct pass *pass) {
    if (pass->order.context->halt.kind && !pass->failure.kind)
        pass->failure = pass->order.context->halt;
    for (const json_t *step; (step = step_of(pass));) {
        scoped_text char *reason = reason_not_to_send(pass, step);
        if (!reason && !pass->failure.kind) {
            begin_step(pass, step);
            return;
        }
        end_step(pass, (struct step_end){.verdict = reason ? VERDICT_SKIPPED : VERDICT_FAILED,
                                         .reason = reason ? reason : pass->failure.message});
    }
    pass->kept = pass->has_session && pass->order.keep && !pass->has_failed && !pass->stopped;
    pass->closing = true;
    if (pass->has_session && !pass->kept)
        begin_job(pass, value_pack("{ss}", "op", "close"));
    else
        end(pass);
}

struct pass *pass_start(const struct pass_order *order) {
    struct pass *pass = memory_zeroed(sizeof *pass);
    *pass = (struct pass){.order = *order, .session = "replay-"};
    random_hex(pass->session + strlen(pass->session), 20);
    uv_timer_init(order->context->attachments.loop, &pass->timer);
    pass->timer.data = pass;
    advance(pass);
    return pass;
}
