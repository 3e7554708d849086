/* The `struct stream` of backend.h for a container. It runs the guest's `attach` relay as an exec, and talks through
 * the connection that the engine upgrades for it. If the relay can reach a receiver (receiver.h), it passes its own
 * connection to the guest through that, and the stream switches to it. A guest that has a listener (listener.h) needs
 * no relay. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/http/duplex.h"
#include "worker/sandbox/docker/death.h"
#include "worker/sandbox/docker/docker.h"
#include "worker/sandbox/docker/listener.h"
#include "worker/sandbox/docker/receiver.h"
#include "worker/sandbox/out_of_memory.h"
#include "worker/sandbox/proof.h"

#define START_BODY "{\"Detach\":false,\"Tty\":false}"
#define SPARE_PROCESSES 32
#define RECHECK_MS 100
#define MAX_CHECKS 5
#define OOM_TO_DEATH_MAX_MS 10000 /* A busy engine reports a death late. */
#define EVENTS_MAX_BYTES MIB
#define EVENTS_TIMEOUT_MS 3000

struct docker_stream {
    struct stream stream;
    struct docker_site *docker;
    struct sandbox_ref ref;
    struct docker_call *call;
    struct duplex *duplex;
    struct docker_receiver *receiver; /* Until the relay has used it or has begun to relay. */
    struct docker_output output;
    struct buffer early; /* Kept until the guest has spoken, for a second try. */
    struct error cause;
    struct buffer events; /* The engine's, once the container is gone. */
    int64_t job_began_ms; /* 0 if no job has been sent on this stream. */
    int64_t usual_pids;   /* The limit to go back to, while it is raised. */
    bool retried;
    int checks_left; /* A dying guest's own connection closes before the engine hears of the death. */
    struct backend_wait *wait;
    const struct stream_hooks *hooks;
    void *arg;
};

static void begin(struct docker_stream *stream);

static void ignore_answer(void *arg, const struct docker_answer *answer, const struct error *err) {}

static struct docker_call *limit_processes(struct docker_stream *stream, int64_t limit, docker_answered_fn *answered) {
    scoped_json json_t *body = value_pack("{sI}", "PidsLimit", (json_int_t)limit);
    return docker_ask(stream->docker, "POST", stream->ref.id, "/update", body, answered, stream);
}

static void restore_limit(struct docker_stream *stream) {
    if (stream->usual_pids)
        limit_processes(stream, stream->usual_pids, ignore_answer);
    stream->usual_pids = 0;
}

static void on_limit_raised(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct docker_stream *stream = arg;
    stream->call = NULL;
    if (err)
        stream->hooks->ended(stream->arg, &stream->cause);
    else
        begin(stream);
}

/* Code can use up every process that the container may have, and then no exec starts. */
static bool retries_with_more_processes(struct docker_stream *stream, const json_t *container) {
    const char *usual = value_get_text(value_get(value_get(container, "Config"), "Labels"), DOCKER_LABEL_PIDS);
    if (!usual || stream->retried || !stream->output.upgraded || stream->output.guest_spoke)
        return false;
    stream->retried = true;
    stream->usual_pids = (int32_t)strtol(usual, NULL, 10);
    docker_output_free(&stream->output);
    stream->call = limit_processes(stream, stream->usual_pids + SPARE_PROCESSES, on_limit_raised);
    return true;
}

static void on_state_known(void *arg, const struct docker_answer *answer, const struct error *failure);

static void ask(void *arg, const struct error *closing) {
    struct docker_stream *stream = arg;
    stream->wait = NULL;
    stream->call = docker_ask(stream->docker, "GET", stream->ref.id, "/json", NULL, on_state_known, stream);
}

static bool checks_again(struct docker_stream *stream) {
    if (stream->checks_left-- <= 0 || stream->docker->site.context->closing)
        return false;
    stream->wait = backend_after(stream->docker->site.context, RECHECK_MS, ask, stream);
    return true;
}

static void on_events_data(void *arg, const char *bytes, size_t len) {
    struct docker_stream *stream = arg;
    if (stream->events.len < EVENTS_MAX_BYTES)
        buffer_append(&stream->events, bytes, len);
}

/* Even a failed call may have brought the events: an engine whose clock is behind keeps the answer open. */
static void on_events_ended(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct docker_stream *stream = arg;
    stream->call = NULL;
    int64_t window_ms = OOM_TO_DEATH_MAX_MS;
    if (stream->job_began_ms && clock_steady_ms() - stream->job_began_ms < window_ms)
        window_ms = clock_steady_ms() - stream->job_began_ms;
    if (stream->events.len && docker_died_of_memory(stream->events.data, window_ms))
        sandbox_set_out_of_memory(&stream->cause);
    stream->hooks->ended(stream->arg, &stream->cause);
}

static void ask_why_gone(struct docker_stream *stream) {
    scoped_text char *path = docker_death_path(stream->ref.id);
    struct docker_request request = {.path = path, .timeout_ms = EVENTS_TIMEOUT_MS, .data = on_events_data};
    stream->call = docker_send(stream->docker, &request, on_events_ended, stream);
}

static void on_state_known(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct docker_stream *stream = arg;
    const json_t *state = value_get(answer->json, "State");
    stream->call = NULL;
    if (failure && failure->kind == ERROR_GONE)
        error_set(&stream->cause, ERROR_GONE, "the engine no longer has the sandbox's container");
    else if (value_has_text(state, "Status", "exited") || value_has_text(state, "Status", "dead") ||
             value_has_text(state, "Status", "removing"))
        error_set(&stream->cause, ERROR_GONE, "the sandbox's container has exited, with code %lld",
                  (long long)value_get_int(state, "ExitCode", 0));
    else if (value_has_text(state, "Status", "running") &&
             (checks_again(stream) || retries_with_more_processes(stream, answer->json)))
        return;
    if (stream->cause.kind == ERROR_GONE && !stream->docker->site.context->closing)
        ask_why_gone(stream);
    else
        stream->hooks->ended(stream->arg, &stream->cause);
}

static void close_receiver(struct docker_stream *stream) {
    docker_receiver_close(stream->receiver);
    stream->receiver = NULL;
}

/* A stream also stops when the engine or the network does, so only the engine can say that the sandbox is gone. */
static void ask_and_end(struct docker_stream *stream, const char *cause) {
    error_set(&stream->cause, ERROR_TRANSIENT, "the stream to the sandbox broke: %.*s", (int)strcspn(cause, "\r\n"),
              cause);
    duplex_close(stream->duplex);
    stream->duplex = NULL;
    close_receiver(stream);
    ask(stream, NULL);
}

static void on_direct_data(void *arg, const char *bytes, size_t len) {
    struct docker_stream *stream = arg;
    stream->hooks->data(stream->arg, bytes, len);
}

static void on_direct_ended(void *arg, const struct error *err) {
    struct docker_stream *stream = arg;
    stream->checks_left = MAX_CHECKS;
    ask_and_end(stream, err->message);
}

static void end_handshake(struct docker_stream *stream) {
    buffer_free(&stream->early);
    restore_limit(stream);
    close_receiver(stream);
}

/* Switches to the guest's own connection, unless fd is -1. The relay has then passed nothing on, so all that was
 * written is sent again. */
static bool go_direct(struct docker_stream *stream, int fd) {
    static const struct duplex_hooks hooks = {.data = on_direct_data, .ended = on_direct_ended};
    if (fd < 0)
        return false;
    duplex_close(stream->duplex);
    stream->duplex = duplex_adopt(stream->docker->site.context->loop, fd, &hooks, stream);
    stream->output.upgraded = stream->output.guest_spoke = true;
    duplex_write(stream->duplex, stream->early.data, stream->early.len);
    end_handshake(stream);
    return true;
}

static void on_receiver_readable(void *arg) {
    struct docker_stream *stream = arg;
    go_direct(stream, docker_receiver_take(stream->receiver));
}

static void on_ended(void *arg, const struct error *err) {
    struct docker_stream *stream = arg;
    const struct buffer *error_text = &stream->output.error_text;
    if (!go_direct(stream,
                   docker_receiver_take(stream->receiver))) /* The relay's exit may be seen before its message. */
        ask_and_end(stream, error_text->len ? error_text->data : err->message);
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct docker_stream *stream = arg;
    bool was_upgraded = stream->output.upgraded;
    scoped_buffer struct buffer said = {0};
    if (!docker_output_read(&stream->output, bytes, len, &said)) {
        on_ended(stream, &(struct error){.message = "the engine's answer is unreadable"});
        return;
    }
    /* The engine drops input that is sent before its 101 response, so the early bytes go only now. */
    if (!was_upgraded && stream->output.upgraded)
        duplex_write(stream->duplex, stream->early.data, stream->early.len);
    if (said.len == 0)
        return;
    end_handshake(stream);
    stream->hooks->data(stream->arg, said.data, said.len);
}

static void on_exec_made(void *arg, const struct docker_answer *answer, const struct error *err) {
    static const struct duplex_hooks hooks = {.data = on_data, .ended = on_ended};
    struct docker_stream *stream = arg;
    struct docker_site *docker = stream->docker;
    const char *exec = value_get_text(answer->json, "Id");
    stream->call = NULL;
    if (err && !answer->status) {
        stream->hooks->ended(stream->arg, err);
        return;
    }
    if (err || !exec) {
        ask_and_end(stream, err ? err->message : "the engine made no exec");
        return;
    }
    scoped_buffer struct buffer request = {0};
    buffer_printf(&request, "POST /v%s/exec/", docker->version);
    http_escape(&request, exec, NULL);
    buffer_printf(&request,
                  "/start HTTP/1.1\r\nHost: %s\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
                  "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n" START_BODY,
                  strstr(docker->endpoint.url, "//") + 2, strlen(START_BODY));
    struct http_route route = docker_route(docker);
    stream->duplex = duplex_dial(docker->site.context->loop, docker->endpoint.url, &route, &hooks, stream);
    duplex_write(stream->duplex, request.data, request.len);
}

static void begin(struct docker_stream *stream) {
    const struct docker_mounts *mounts = docker_find_mounts(stream->docker);
    if (mounts && proof_is_wanted(stream->ref.id)) {
        if (go_direct(stream, docker_listener_dial(stream->docker->site.context->settings->run_dir, stream->ref.id)))
            return;
        mounts = NULL;
    }
    stream->receiver =
        mounts ? docker_receiver_open(stream->docker->site.context->loop, mounts->folder, on_receiver_readable, stream)
               : NULL;
    scoped_json json_t *config =
        docker_relay_config(stream->ref.id, stream->receiver ? docker_receiver_variable(stream->receiver) : NULL);
    stream->call = docker_ask(stream->docker, "POST", stream->ref.id, "/exec", config, on_exec_made, stream);
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct docker_stream *stream = (struct docker_stream *)base;
    if (!stream->output.guest_spoke)
        buffer_append(&stream->early, bytes, len);
    if (stream->duplex && stream->output.upgraded)
        duplex_write(stream->duplex, bytes, len);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    const struct docker_stream *stream = (const struct docker_stream *)base;
    return stream->early.len + (stream->duplex ? duplex_unsent_bytes(stream->duplex) : 0);
}

static void stream_begin_job(struct stream *base) {
    ((struct docker_stream *)base)->job_began_ms = clock_steady_ms();
}

static void stream_close(struct stream *base) {
    struct docker_stream *stream = (struct docker_stream *)base;
    docker_cancel(stream->call);
    backend_wait_cancel(stream->wait);
    duplex_close(stream->duplex);
    end_handshake(stream);
    docker_output_free(&stream->output);
    buffer_free(&stream->events);
    free(stream);
}

struct stream *docker_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                              void *arg) {
    struct docker_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct docker_stream){.stream = {.write = stream_write,
                                                .unsent_bytes = stream_unsent_bytes,
                                                .close = stream_close,
                                                .begin_job = stream_begin_job},
                                     .docker = (struct docker_site *)site,
                                     .ref = *ref,
                                     .hooks = hooks,
                                     .arg = arg};
    begin(stream);
    return &stream->stream;
}
