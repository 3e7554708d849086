/* The stream to a guest: the output of its `attach` relay one way, and one SendInput at a time the other.
 *
 * envd drops what a process writes while nobody is attached, so a broken stream is never resumed. It ends, and the
 * guest repeats what is owed to the next one. Before it ends, it finds out whether the sandbox is gone. */

#include "common/base/memory.h"
#include "worker/sandbox/e2b/e2b.h"

#define MAX_INPUT_BYTES MIB
#define EXIT_NO_GUEST 3

struct e2b_stream {
    struct stream stream;
    struct e2b_site *e2b;
    struct sandbox_ref ref;
    struct e2b_envd envd;
    struct e2b_process *relay, *probe;
    int64_t pid;           /* The relay's, while it may be running. */
    struct e2b_call *call; /* The one request under way, apart from `relay` and `probe`. */
    struct buffer out;
    size_t sending_bytes;
    bool ending;
    struct error cause; /* Why it is ending. */
    const struct stream_hooks *hooks;
    void *arg;
};

static void ignore_answer(void *arg, const struct e2b_answer *answer, const struct error *err) {}
static void ignore_outcome(void *arg, const struct error *err) {}

static void stop_listening(struct e2b_stream *stream) {
    e2b_process_detach(stream->relay);
    e2b_process_detach(stream->probe);
    e2b_cancel(stream->call);
    stream->relay = stream->probe = NULL;
    stream->call = NULL;
}

static void end(struct e2b_stream *stream, const struct error *err) {
    struct error copy = *err;
    stop_listening(stream);
    stream->ending = true;
    if (copy.kind == ERROR_GONE)
        stream->pid = 0;
    stream->hooks->ended(stream->arg, &copy);
}

static void on_refreshed(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    struct e2b_stream *stream = arg;
    struct error err;
    stream->call = NULL;
    if (failure && failure->kind == ERROR_GONE)
        error_set(&err, ERROR_GONE,
                  "E2B no longer has the sandbox: it was killed, timed out, or reached the longest run");
    else
        error_set(&err, ERROR_TRANSIENT, "E2B did not find the sandbox, but did not confirm that it is gone: %s",
                  failure ? failure->message : "it is running");
    end(stream, &err);
}

/* For a sandbox whose description was a 404. A session is lost only if a second route agrees. */
static void confirm_missing(struct e2b_stream *stream) {
    stream->call = e2b_refresh(stream->e2b, stream->ref.handle, on_refreshed, stream);
}

/* Kills the sandbox, which would otherwise outlive its guest and be paid for. */
static void end_as_exited(struct e2b_stream *stream) {
    struct error err;
    error_set(&err, ERROR_GONE, "the guest has exited");
    e2b_kill(stream->e2b, stream->ref.handle, ignore_outcome, NULL);
    end(stream, &err);
}

static void on_state_known(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct e2b_stream *stream = arg;
    stream->call = NULL;
    if (err && err->kind == ERROR_GONE)
        confirm_missing(stream);
    else
        end(stream, &stream->cause);
}

static void on_probed(void *arg, int64_t exit_code, const struct error *why) {
    struct e2b_stream *stream = arg;
    if (exit_code == EXIT_NO_GUEST)
        end_as_exited(stream);
    else if (exit_code == E2B_EXIT_UNKNOWN)
        stream->call = e2b_describe(stream->e2b, stream->ref.handle, true, on_state_known, stream);
    else
        end(stream, &stream->cause);
}

/* Without stdin, the relay only finds out whether a guest listens. */
static struct e2b_process *attach(struct e2b_stream *stream, bool with_stdin, const struct e2b_process_hooks *hooks) {
    scoped_text char *socket = text_format(E2B_SOCKET_FORMAT, stream->ref.id);
    scoped_json json_t *start = value_pack("{s{sss[sssss]ss}sb}", "process", "cmd", E2B_GUEST_PATH, "args", "attach",
                                           "--socket", socket, "--wait-ms", "0", "cwd", "/", "stdin", with_stdin);
    return e2b_process_start(stream->e2b, &stream->envd, start, hooks, stream);
}

/* Finds out whether the sandbox is gone. If the relay exited, a probe checks that the guest still listens. Otherwise
 * the API is asked about the sandbox. */
static void begin_ending(struct e2b_stream *stream, const struct error *cause, bool relay_exited) {
    static const struct e2b_process_hooks probe_hooks = {.ended = on_probed};
    if (stream->ending)
        return;
    stream->ending = true;
    error_set(&stream->cause, ERROR_TRANSIENT, "the stream to the sandbox broke: %s", cause->message);
    buffer_free(&stream->out);
    stream->sending_bytes = 0;
    e2b_cancel(stream->call);
    stream->call = NULL;
    if (relay_exited)
        stream->probe = attach(stream, false, &probe_hooks);
    else
        stream->call = e2b_describe(stream->e2b, stream->ref.handle, true, on_state_known, stream);
}

static void flush(struct e2b_stream *stream);

static void on_input_sent(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct e2b_stream *stream = arg;
    stream->call = NULL;
    if (err) {
        /* An error with a textual `code` comes from envd itself, and means that the relay's stdin is closed. */
        begin_ending(stream, err, value_get_text(answer->json, "code") != NULL);
        return;
    }
    buffer_consume(&stream->out, stream->sending_bytes);
    stream->sending_bytes = 0;
    if (stream->out.len == 0)
        buffer_free(&stream->out);
    flush(stream);
}

static void flush(struct e2b_stream *stream) {
    if (!stream->pid || stream->call || stream->ending || stream->out.len == 0)
        return;
    stream->sending_bytes = stream->out.len < MAX_INPUT_BYTES ? stream->out.len : MAX_INPUT_BYTES;
    scoped_json json_t *body = value_pack("{s{sI}s{so}}", "process", "pid", (json_int_t)stream->pid, "input", "stdin",
                                          value_binary(stream->out.data, stream->sending_bytes));
    struct e2b_request request = {.envd = &stream->envd,
                                  .method = "POST",
                                  .path = "/process.Process/SendInput",
                                  .json = body,
                                  .at_most_once = true};
    stream->call = e2b_send(stream->e2b, &request, on_input_sent, stream);
}

static void on_relay_started(void *arg, int64_t pid) {
    struct e2b_stream *stream = arg;
    stream->pid = pid;
    flush(stream);
}

static void on_relay_output(void *arg, const char *bytes, size_t len) {
    struct e2b_stream *stream = arg;
    stream->hooks->data(stream->arg, bytes, len);
}

static void on_relay_ended(void *arg, int64_t exit_code, const struct error *why) {
    struct e2b_stream *stream = arg;
    if (exit_code != E2B_EXIT_UNKNOWN)
        stream->pid = 0;
    if (exit_code == EXIT_NO_GUEST)
        end_as_exited(stream);
    else
        begin_ending(stream, why, exit_code != E2B_EXIT_UNKNOWN);
}

/* A ref holds no token, so every stream begins by fetching it. */
static void on_described(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    static const struct e2b_process_hooks hooks = {on_relay_started, on_relay_output, on_relay_ended};
    struct e2b_stream *stream = arg;
    struct error err;
    stream->call = NULL;
    if (failure && failure->kind == ERROR_GONE) {
        confirm_missing(stream);
    } else if (failure) {
        end(stream, failure);
    } else if (value_has_text(answer->json, "state", "paused")) {
        error_set(&err, ERROR_TRANSIENT, "the sandbox has been paused on E2B");
        end(stream, &err);
    } else if (e2b_envd_read(&stream->envd, stream->e2b, answer->json, &err) < 0) {
        end(stream, &err);
    } else {
        stream->relay = attach(stream, true, &hooks);
    }
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct e2b_stream *stream = (struct e2b_stream *)base;
    if (stream->ending)
        return;
    buffer_append(&stream->out, bytes, len);
    flush(stream);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    return ((const struct e2b_stream *)base)->out.len;
}

/* The relay outlives our request, and until it ends the guest takes us for connected. */
static void stream_close(struct stream *base) {
    struct e2b_stream *stream = (struct e2b_stream *)base;
    stop_listening(stream);
    if (stream->pid) {
        scoped_json json_t *body =
            value_pack("{s{sI}ss}", "process", "pid", (json_int_t)stream->pid, "signal", "SIGNAL_SIGKILL");
        struct e2b_request request = {.envd = &stream->envd,
                                      .method = "POST",
                                      .path = "/process.Process/SendSignal",
                                      .json = body,
                                      .single_try = true};
        e2b_send(stream->e2b, &request, ignore_answer, NULL);
    }
    buffer_free(&stream->out);
    free(stream);
}

struct stream *e2b_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                           void *arg) {
    struct e2b_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct e2b_stream){
        .stream = {.write = stream_write, .unsent_bytes = stream_unsent_bytes, .close = stream_close},
        .e2b = (struct e2b_site *)site,
        .ref = *ref,
        .hooks = hooks,
        .arg = arg,
    };
    stream->call = e2b_describe(stream->e2b, ref->handle, false, on_described, stream);
    return &stream->stream;
}
