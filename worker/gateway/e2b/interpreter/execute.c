/* Runs a cell for the code interpreter, and answers with a line of JSON for each piece of its outcome. Output goes out
 * as its events come. Events may be missing, so what they left out is taken from the result. */
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "common/base/text.h"
#include "worker/gateway/e2b/interpreter/lines.h"
#include "worker/gateway/e2b/routes.h"

#define TIMEOUT_S 3600 /* Long, because the SDKs stop a cell by disconnecting. */
#define PART_MAX_BYTES ((int64_t)16 << 20)
#define TAIL_BYTES (16 * KIB)
#define CUT_MARKER "\n[... the rest is not streamed: see the result ...]\n"

/* What is sent once the result has come, in this order. */
enum stage { STAGE_STDOUT, STAGE_STDERR, STAGE_VALUE, STAGE_DISPLAYS, STAGE_MAIN, STAGE_ERROR, STAGE_END };

struct execution {
    struct request *request;
    struct execution *prev, *next; /* In the gateway's e2b_cells, while its job may still run. */
    int64_t seq;
    bool has_gap;   /* An event was missed or left out, so no later one is passed on. */
    size_t sent[2]; /* Of each stream, in bytes of valid text. */

    json_t *result, *main; /* `main` is the line for the cell's value. */
    enum stage stage;
    size_t next_display;
    bool advancing, loading;
};

static const char *const streams[] = {"stdout", "stderr"};

static void free_execution(void *state) {
    struct execution *execution = state;
    json_decref(execution->result);
    json_decref(execution->main);
    free(execution);
}

/* Whether it was listed. */
static bool unlist(struct execution *execution) {
    if (!execution->prev)
        return false;
    DL_DELETE(execution->request->gateway->e2b_cells, execution);
    execution->prev = NULL;
    return true;
}

static void advance(struct request *request);

static error_writer_fn write_error;

/* Takes the line. */
static void send_line(struct request *request, json_t *line) {
    exchange_set_error_writer(request->exchange, write_error);
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, line, &text);
    buffer_append(&text, "\n", 1);
    json_decref(line);
    e2b_stream_write(request, "application/x-ndjson", &text);
}

static void end(struct request *request) {
    send_line(request, value_pack("{ss}", "type", "end_of_execution"));
    exchange_end(request->exchange, true);
}

/* The SDKs treat a response that ends normally as a success. So a 502 breaks the response off, which makes them ask
 * whether the sandbox is gone. Any other error is sent as a line. */
static void write_error(struct exchange *exchange, int status, const char *name, const char *message) {
    struct request *request = exchange_data(exchange);
    if (status == 502) {
        exchange_end(exchange, false);
        return;
    }
    send_line(request, line_of_error("ExecutionAborted", message, ""));
    end(request);
}

static void on_event(struct request *request, const struct client_reply *event) {
    struct execution *execution = request->e2b->state;
    int64_t seq = value_get_int(event->body, "seq", 0);
    if (seq) /* The cell has started. Until then, a fleet with no worker fails it at once. */
        request->e2b->patience_ms = (int64_t)E2B_STREAM_PATIENCE_S * 1000;
    if (seq && seq <= execution->seq)
        return;
    const json_t *text = value_get(event->body, "text");
    bool is_behind = exchange_is_behind(request->exchange);
    execution->has_gap |= seq > execution->seq + 1 || is_behind || value_equals_text(text, CUT_MARKER);
    execution->seq = MAX(seq, execution->seq);
    size_t stream = value_has_text(event->body, "type", "stderr");
    if (value_is_text(text) && !execution->has_gap) {
        execution->sent[stream] += json_string_length(text);
        send_line(request, line_of_output(streams[stream], json_string_value(text), json_string_length(text)));
    } else if (!is_behind) {
        send_line(request, value_pack("{ss}", "type", "keepalive"));
    }
}

static void send_rest_of_output(struct request *request, const char *bytes, size_t len) {
    const struct execution *execution = request->e2b->state;
    size_t stream = execution->stage == STAGE_STDERR, sent = execution->sent[stream];
    scoped_json json_t *text = value_text(bytes, len);
    if (json_string_length(text) > sent)
        send_line(request,
                  line_of_output(streams[stream], json_string_value(text) + sent, json_string_length(text) - sent));
}

/* For output of which the store does not have all, or has more than the gateway will load. */
static void send_tail_of_output(struct request *request, size_t stream) {
    const struct execution *execution = request->e2b->state;
    size_t len;
    const char *bytes = value_bytes(value_get(execution->result, streams[stream]), &len);
    scoped_buffer struct buffer text = {0};
    buffer_printf(&text, "\n[sandfleet: %s is too long to return; this is its end]\n", streams[stream]);
    if (len)
        buffer_append(&text, bytes + len - MIN(len, TAIL_BYTES), MIN(len, TAIL_BYTES));
    send_line(request, line_of_output(streams[stream], text.data, text.len));
}

static const json_t *current_display(const struct execution *execution) {
    return json_array_get(value_get(execution->result, "artifacts"), execution->next_display);
}

static void send_display(struct request *request, const char *bytes, size_t len) {
    const struct execution *execution = request->e2b->state;
    const json_t *display = current_display(execution);
    const char *media_type = value_get_text(display, "media_type");
    bool joins_main = execution->main && value_get_flag(display, "is_value");
    json_t *line = joins_main ? execution->main : line_of_display();
    line_add_form(line, media_type ? media_type : "application/octet-stream", bytes, len);
    if (!joins_main)
        send_line(request, line);
}

/* Takes the bytes that the current stage needs, and moves on. */
static void take_part(struct request *request, const char *bytes, size_t len) {
    struct execution *execution = request->e2b->state;
    scoped_text char *text = execution->stage == STAGE_VALUE || execution->stage == STAGE_ERROR
                                 ? memory_copy(bytes ? bytes : "", len)
                                 : NULL;
    if (execution->stage == STAGE_VALUE)
        execution->main = line_of_value(text, value_get(execution->result, "value"));
    else if (execution->stage == STAGE_DISPLAYS)
        send_display(request, bytes, len);
    else if (execution->stage == STAGE_ERROR)
        send_line(request, line_of_failure(value_get(execution->result, "error"), text));
    else
        send_rest_of_output(request, bytes, len);
    if (execution->stage == STAGE_DISPLAYS)
        execution->next_display++;
    else
        execution->stage++;
    execution->loading = false;
    advance(request);
}

static bool can_load(const json_t *artifact) {
    return (value_get(artifact, "data") || value_get(artifact, "uri")) &&
           value_get_int(artifact, "size", 0) <= PART_MAX_BYTES;
}

/* A text of the result, in full if it was cut and its artifact can be had. */
static void load_text(struct request *request, const json_t *holder, const char *field) {
    struct execution *execution = request->e2b->state;
    scoped_text char *ref = text_format("%s_ref", field);
    size_t len;
    const char *bytes = value_bytes(value_get(holder, field), &len);
    execution->loading = true;
    if (can_load(value_get(holder, ref)))
        e2b_load(request, value_get(holder, ref), take_part);
    else
        take_part(request, bytes, len);
}

static void begin_output(struct request *request) {
    struct execution *execution = request->e2b->state;
    size_t stream = execution->stage == STAGE_STDERR;
    const json_t *ref = value_get(execution->result, stream ? "stderr_ref" : "stdout_ref");
    int64_t size = value_get_int(execution->result, stream ? "stderr_bytes" : "stdout_bytes", 0);
    if (!execution->has_gap && (int64_t)execution->sent[stream] == size) {
        execution->stage++;
    } else if (ref && (!can_load(ref) || value_get(ref, "cut_from"))) {
        send_tail_of_output(request, stream);
        execution->stage++;
    } else {
        load_text(request, execution->result, streams[stream]);
    }
}

static void send_notice(struct request *request, const char *text) {
    send_line(request, line_of_output("stderr", text, strlen(text)));
}

static void begin_display(struct request *request) {
    struct execution *execution = request->e2b->state;
    const json_t *display = current_display(execution);
    if (!display) {
        if (value_get(execution->result, "artifacts_omitted"))
            send_notice(request, "[sandfleet: the cell made more results than can be returned]\n");
        execution->stage++;
    } else if (can_load(display)) {
        execution->loading = true;
        e2b_load(request, display, take_part);
    } else {
        send_notice(request, "[sandfleet: a result is over 16 MiB, or could not be stored]\n");
        execution->next_display++;
    }
}

static void begin_stage(struct request *request) {
    struct execution *execution = request->e2b->state;
    const json_t *error = value_get(execution->result, "error");
    if (execution->stage <= STAGE_STDERR) {
        begin_output(request);
    } else if (execution->stage == STAGE_VALUE && value_get(execution->result, "repr")) {
        load_text(request, execution->result, "repr");
    } else if (execution->stage == STAGE_DISPLAYS) {
        begin_display(request);
    } else if (execution->stage == STAGE_ERROR && error) {
        load_text(request, error, "traceback");
    } else {
        if (execution->stage == STAGE_MAIN && execution->main)
            send_line(request, json_incref(execution->main));
        execution->stage++;
    }
}

/* It holds one part at a time, and waits for a client that is behind. After a failure, `loading` stays set. */
static void advance(struct request *request) {
    struct execution *execution = request->e2b->state;
    if (execution->advancing)
        return;
    execution->advancing = true;
    while (!execution->loading && execution->stage != STAGE_END && !e2b_wait_for_client(request, advance))
        begin_stage(request);
    execution->advancing = false;
    if (execution->stage == STAGE_END)
        end(request);
}

static void on_still_running(struct request *request, const struct client_reply *result) {
    advance(request);
}

static void submit(struct request *request, double timeout_s);

/* Only the workers know their cap on timeouts. Returns it if that is why they refused the job, and otherwise 0. */
static double stated_cap_s(const json_t *result) {
    static const char words[] = "limit of ";
    const char *message = value_get_text(value_get(result, "error"), "message");
    bool is_capped = message && value_has_text(result, "status", "rejected") && text_after(message, "timeout_s:");
    return is_capped && strstr(message, words) ? strtod(strstr(message, words) + strlen(words), NULL) : 0;
}

static void on_result(struct request *request, const struct client_reply *result) {
    struct execution *execution = request->e2b->state;
    unlist(execution);
    double cap_s = stated_cap_s(result->body);
    if (cap_s > 0 && cap_s < json_number_value(value_get(request->e2b->job, "timeout_s"))) {
        submit(request, cap_s);
        return;
    }
    bool is_cancelled = value_has_text(result->body, "status", "cancelled");
    bool is_codes_own = value_has_text(result->body, "status", "error") ||
                        value_has_text(result->body, "status", "timeout") ||
                        value_has_text(result->body, "status", "out_of_memory");
    if (!is_codes_own && !is_cancelled && e2b_refuse_failure(request, result))
        return;
    execution->result = json_incref((json_t *)result->body);
    if (value_get(result->body, "cell_number"))
        send_line(request, value_pack("{sssO}", "type", "number_of_executions", "execution_count",
                                      value_get(result->body, "cell_number")));
    if (is_cancelled) /* Most likely its sandbox is being ended, which the next job finds out. */
        e2b_submit(request, value_pack("{ss}", "op", "list_interpreters"), on_still_running);
    else
        advance(request);
}

static void submit(struct request *request, double timeout_s) {
    const json_t *body = request->kept;
    json_t *context = value_get(body, "context_id");
    const char *language = context ? NULL : e2b_language_of(request, body);
    if (!context && !language)
        return;
    struct execution *execution = request->e2b->state;
    DL_APPEND(request->gateway->e2b_cells, execution);
    e2b_submit(request,
               value_pack("{sO*sosO*sbs[]sf}", "code", value_get(body, "code"), "interpreter",
                          context ? json_incref(context) : json_string(language), "env", value_get(body, "env_vars"),
                          "stream", true, "collect", "timeout_s", timeout_s),
               on_result);
}

/* By its id, since a job that was sent runs on after its submission has failed. */
static void cancel(struct request *request) {
    if (!unlist(request->e2b->state))
        return;
    uv_timer_stop(&request->timer);
    submission_abandon(&request->submission);
    dispatcher_cancel(request->gateway->dispatcher, request->identity, value_get_text(request->e2b->job, "id"));
}

void e2b_abort_cells(struct gateway *gateway) {
    struct execution *execution, *next;
    DL_FOREACH_SAFE (gateway->e2b_cells, execution, next) {
        cancel(execution->request);
        exchange_fail(execution->request->exchange, 503, "QueueUnavailable",
                      "the gateway is stopping, so it has cancelled the cell");
    }
}

static void execute(struct request *request, json_t *body) {
    if (value_get(body, "context_id") && value_get(body, "language")) {
        exchange_fail(request->exchange, 400, "BadRequest", "give only one of context_id and language");
        return;
    }
    struct execution *execution = request->e2b->state = memory_zeroed(sizeof *execution);
    execution->request = request;
    request->e2b->free_state = free_execution;
    request->e2b->on_event = on_event;
    request->e2b->on_ended = cancel;
    submit(request, TIMEOUT_S);
}

void e2b_route_execute(struct request *request) {
    e2b_read(request, execute);
}
