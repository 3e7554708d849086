/* The streams that start a command or a terminal, or connect to one, and follow its output. The output stays in the
 * sandbox, and each job reads on from the offsets that the last one reached. So a stream loses nothing when a worker
 * dies, and one that connects later, through any gateway, gets the output from its beginning. */
#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "worker/gateway/e2b/routes.h"

#define WAIT_MAX_S 20 /* A read whose client has left holds one of the sandbox's places for this long. */
/* Longer than a stream goes without a read: the last one's wait, the gateway's --wait, and then its patience. */
#define HOLD_OUTPUT_S (WAIT_MAX_S + 40 + E2B_STREAM_PATIENCE_S)
#define LABEL_MAX_BYTES 4096

struct follower {
    json_t *selected;
    int64_t offsets[2];
    int64_t wait_s, deadline_ms; /* deadline_ms is 0 if there is no deadline. */
    bool is_terminal, is_start;
};

static const char *const streams[] = {"stdout", "stderr"};

static void free_follower(void *state) {
    json_decref(((struct follower *)state)->selected);
    free(state);
}

static result_fn on_output;

static void read_on(struct request *request) {
    const struct follower *follower = request->e2b->state;
    double wait_s = request->streaming ? (double)follower->wait_s : 0; /* The client waits for the first event. */
    if (follower->deadline_ms)
        wait_s = MIN(wait_s, (double)MAX(0, follower->deadline_ms - clock_steady_ms()) / 1000);
    json_t *job = value_pack("{sssIsIsf}", "op", "process", "stdout_offset", (json_int_t)follower->offsets[0],
                             "stderr_offset", (json_int_t)follower->offsets[1], "wait_s", wait_s);
    json_object_update(job, follower->selected);
    e2b_submit(request, job, on_output);
}

/* Takes the content. */
static void send_event(struct request *request, const char *kind, json_t *content) {
    e2b_stream_send(request, value_pack("{s{so}}", "event", kind, content));
}

/* With both its name and its pid, a read finds no other program, and does not wait for one that is gone. */
static void begin(struct request *request, const json_t *value) {
    struct follower *follower = request->e2b->state;
    json_decref(follower->selected);
    follower->selected = value_pack("{sO*sO*}", "process", value_get(value, "process"), "pid", value_get(value, "pid"));
    request->e2b->patience_ms = (int64_t)E2B_STREAM_PATIENCE_S * 1000;
    send_event(request, "start", value_pack("{sO*}", "pid", value_get(value, "pid")));
}

static void send_bytes(struct request *request, size_t stream, const char *bytes, size_t len) {
    const struct follower *follower = request->e2b->state;
    if (len)
        send_event(request, "data",
                   value_pack("{so}", follower->is_terminal ? "pty" : streams[stream], value_binary(bytes, len)));
}

/* Whether there was any. A read that is not UTF-8 is small enough for its exact bytes to be in the reply. */
static bool send_output(struct request *request, const json_t *result, size_t stream) {
    struct follower *follower = request->e2b->state;
    scoped_text char *ref = text_format("%s_ref", streams[stream]);
    scoped_text char *offset = text_format("%s_offset", streams[stream]);
    scoped_text char *dropped = text_format("%s_dropped", streams[stream]);
    const json_t *value = value_get(result, "value"), *exact = value_get(value_get(result, ref), "data");
    if (value_get_int(value, dropped, 0)) {
        scoped_text char *notice = text_format("[sandfleet: %lld bytes of %s were dropped before they were read]\n",
                                               (long long)value_get_int(value, dropped, 0), streams[stream]);
        send_bytes(request, 1, notice, strlen(notice));
    }
    size_t len;
    const char *bytes = value_bytes(exact ? exact : value_get(result, streams[stream]), &len);
    send_bytes(request, stream, bytes, len);
    follower->offsets[stream] = value_get_int(value, offset, follower->offsets[stream]);
    return len;
}

/* In the words of Go, which envd passes on. */
static json_t *describe_end(const json_t *value) {
    int signal = (int)value_get_int(value, "signal", 0), code = (int)value_get_int(value, "exit_code", 0);
    scoped_text char *status =
        signal ? text_format("signal: %s", strsignal(signal)) : text_format("exit status %d", code);
    if (signal)
        status[strlen("signal: ")] |= 'a' - 'A';
    return value_pack("{sisbssss*}", "exitCode", signal ? -1 : code, "exited", !signal, "status", status, "error",
                      code ? status : NULL);
}

static void on_output(struct request *request, const struct client_reply *result) {
    struct follower *follower = request->e2b->state;
    const json_t *value = value_get(result->body, "value");
    if (request->streaming && e2b_has_error(result, "ProcessNotFound")) {
        exchange_fail(request->exchange, 500, "ProcessLost",
                      "the process is gone: its sandbox was restored without it");
        return;
    }
    if (e2b_refuse_failure(request, result))
        return;
    follower->is_terminal = value_get_flag(value, "terminal");
    if (!request->streaming)
        begin(request, value);
    bool had_output = send_output(request, result->body, 0);
    had_output |= send_output(request, result->body, 1);
    bool is_over = !value_get_flag(value, "running") && !value_get_flag(value, "more");
    if (is_over ? follower->is_start && value_get_flag(value, "timed_out")
                : follower->deadline_ms && clock_steady_ms() >= follower->deadline_ms) {
        exchange_fail(request->exchange, 504, "Timeout", "the call's timeout has passed");
    } else if (is_over) {
        send_event(request, "end", describe_end(value));
        e2b_stream_end(request);
    } else {
        if (!had_output)
            send_event(request, "keepalive", must(json_object()));
        if (!e2b_wait_for_client(request, read_on))
            read_on(request);
    }
}

static bool open_follower(struct request *request, bool is_start) {
    int64_t timeout_ms = e2b_header_number(request, "Connect-Timeout-Ms");
    int64_t interval_s = e2b_header_number(request, "Keepalive-Ping-Interval");
    struct follower *follower = request->e2b->state = memory_zeroed(sizeof *follower);
    request->e2b->free_state = free_follower;
    *follower = (struct follower){.wait_s = interval_s ? MIN(interval_s, WAIT_MAX_S) : WAIT_MAX_S,
                                  .deadline_ms = timeout_ms ? clock_steady_ms() + timeout_ms : 0,
                                  .is_start = is_start};
    return e2b_needs_stream(request);
}

static void on_spawned(struct request *request, const struct client_reply *result) {
    const char *message = value_get_text(value_get(result->body, "error"), "message");
    const char *cwd = value_get_text(value_get(request->kept, "process"), "cwd");
    if (cwd && e2b_has_error(result, "FileNotFound") && message && text_after(message, "cwd")) {
        exchange_fail(request->exchange, 400, "BadRequest", "cwd '%.300s' does not exist", cwd);
    } else if (!e2b_refuse_failure(request, result)) {
        begin(request, value_get(result->body, "value"));
        read_on(request);
    }
}

/* The labels that a later list of processes shows. */
static json_t *labels_of(const json_t *message) {
    const json_t *config = value_get(message, "process");
    scoped_buffer struct buffer env = {0};
    if (json_object_size(value_get(config, "envs")))
        codec_encode(ENCODING_JSON, value_get(config, "envs"), &env);
    return value_pack("{sO*sO*ss*}", "tag", value_get(message, "tag"), "cwd", value_get(config, "cwd"), "envs",
                      env.len <= LABEL_MAX_BYTES ? env.data : NULL);
}

static void start(struct request *request, json_t *message) {
    const json_t *config = value_get(message, "process");
    json_t *arguments = value_get(config, "args"), *variables = value_get(config, "envs");
    const char *user = request->e2b->user, *cwd = value_get_text(config, "cwd");
    if (!value_get_text(config, "cmd") || (arguments && !json_is_array(arguments)) ||
        (variables && !json_is_object(variables)) || (value_get(config, "cwd") && !cwd)) {
        exchange_fail(request->exchange, 400, "BadRequest",
                      "process: needs the text cmd, and may have the list args, the object envs and the text cwd");
        return;
    }
    json_t *argv = value_pack("[O]", value_get(config, "cmd"));
    json_array_extend(argv, arguments);
    json_t *env = value_pack("{ss*ss*}", "USER", user, "LOGNAME", user);
    json_object_update(env, variables);
    json_t *terminal = e2b_terminal_of(message);
    int64_t timeout_ms = e2b_header_number(request, "Connect-Timeout-Ms");
    json_t *job = value_pack("{sssb sososs*so* so*sbsb siso*so}", "op", "spawn", "concurrent", true, "argv", argv,
                             "env", env, "run_as", user, "cwd", cwd || user ? e2b_path(request, cwd) : NULL, "terminal",
                             terminal, "close_stdin", !terminal && json_is_false(value_get(message, "stdin")),
                             "allow_setsid", true, "hold_output_s", HOLD_OUTPUT_S, "kill_after_s",
                             timeout_ms ? json_real((double)timeout_ms / 1000) : NULL, "labels", labels_of(message));
    e2b_submit(request, job, on_spawned);
}

void e2b_route_start(struct request *request) {
    if (open_follower(request, true))
        e2b_read(request, start);
}

static void follow(struct request *request, json_t *selected) {
    ((struct follower *)request->e2b->state)->selected = json_incref(selected);
    read_on(request);
}

void e2b_route_follow(struct request *request) {
    if (open_follower(request, false))
        e2b_read_and_select(request, follow);
}
