/* A stream to a guest through its inbox. When its socket ends, it asks the guest to resume the connection on a new one.
 * A guest that closed the socket for a snapshot had first read all that it had accepted, so no byte is lost. Any other
 * closes the new socket without a word. */
#include <errno.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/gvisor/inbox.h"
#include "worker/sandbox/run_dir.h"

#define TOKEN_DIGITS 32
#define RETRY_MS 5
#define RECHECK_MS 10 /* A dying guest's connection may close a moment before its inbox does. */
#define READ_BYTES (64 * KIB)
#define READS_PER_TURN 16

/* It outlives its stream until libuv has closed the handle. */
struct stream_socket {
    uv_poll_t poll;
    int fd, events;
    bool unconfirmed; /* The guest has yet to send the byte by which it resumes. */
    bool unwritable;
    struct inbox_stream *stream; /* NULL once it is closed. */
};

struct inbox_stream {
    struct stream stream;
    struct backend_context *context;
    char *folder, token[TOKEN_DIGITS + 1];
    struct stream_socket *socket; /* Or NULL. */
    bool begun, over;
    struct buffer unsent;
    size_t sent; /* Of `unsent`. */
    struct backend_wait *wait;
    struct error cause;
    const struct stream_hooks *hooks;
    void *arg;
};

static void free_socket(uv_handle_t *poll) {
    free(poll);
}

static void close_socket(struct inbox_stream *stream) {
    struct stream_socket *socket = stream->socket;
    if (!socket)
        return;
    stream->socket = NULL;
    socket->stream = NULL;
    uv_close((uv_handle_t *)&socket->poll, free_socket);
    close_fd(&socket->fd);
}

static void ask_and_end(void *arg, const struct error *closing) {
    struct inbox_stream *stream = arg;
    struct error err = stream->cause;
    stream->wait = NULL;
    run_folder_explain_end(stream->folder, &err);
    stream->hooks->ended(stream->arg, &err);
}

static void end_after(struct inbox_stream *stream, int64_t delay_ms) {
    stream->over = true;
    stream->wait = backend_after(stream->context, delay_ms, ask_and_end, stream);
}

static void on_poll(uv_poll_t *poll, int status, int events);

static void flush(struct inbox_stream *stream) {
    struct stream_socket *socket = stream->socket;
    struct buffer *unsent = &stream->unsent;
    while (!socket->unwritable && stream->sent < unsent->len) {
        ssize_t len = send(socket->fd, unsent->data + stream->sent, unsent->len - stream->sent, MSG_NOSIGNAL);
        if (len < 0) {
            socket->unwritable = errno != EAGAIN && errno != EINTR;
            break;
        }
        stream->sent += (size_t)len;
    }
    if (stream->sent == unsent->len) {
        buffer_free(unsent);
        stream->sent = 0;
    } else if (stream->sent > unsent->len / 2) {
        buffer_consume(unsent, stream->sent);
        stream->sent = 0;
    }
    int events = UV_READABLE | (unsent->len && !socket->unwritable ? UV_WRITABLE : 0);
    if (events != socket->events)
        uv_poll_start(&socket->poll, socket->events = events, on_poll);
}

static void dial(void *arg, const struct error *closing) {
    struct inbox_stream *stream = arg;
    stream->wait = NULL;
    if (closing) {
        stream->hooks->ended(stream->arg, closing);
        return;
    }
    scoped_json json_t *message =
        value_pack("{ssss}", "type", stream->begun ? "resume" : "connect", "token", stream->token);
    scoped_fd int fd = inbox_send(stream->folder, message, false, &stream->cause);
    if (fd < 0 && stream->cause.kind == ERROR_FULL) { /* The link bounds this wait. */
        stream->wait = backend_after(stream->context, RETRY_MS, dial, stream);
        return;
    }
    struct stream_socket *socket = fd < 0 ? NULL : memory_zeroed(sizeof *socket);
    if (socket && uv_poll_init_socket(stream->context->loop, &socket->poll, fd) < 0) {
        error_set(&stream->cause, ERROR_TRANSIENT, "the socket to the sandbox cannot be watched");
        free(socket);
        socket = NULL;
    }
    if (!socket) {
        end_after(stream, stream->cause.kind == ERROR_GONE ? 0 : RECHECK_MS);
        return;
    }
    socket->fd = take_fd(&fd);
    socket->unconfirmed = stream->begun;
    socket->stream = stream;
    stream->socket = socket;
    stream->begun = true;
    flush(stream);
}

static void on_socket_ended(struct inbox_stream *stream) {
    bool refused = stream->socket->unconfirmed;
    close_socket(stream);
    if (refused) {
        error_set(&stream->cause, ERROR_TRANSIENT, "the stream to the sandbox broke: the connection was closed");
        end_after(stream, RECHECK_MS);
    } else {
        dial(stream, NULL);
    }
}

static void on_poll(uv_poll_t *poll, int status, int events) {
    struct stream_socket *socket = (struct stream_socket *)poll;
    if (status < 0) /* libuv has stopped the poll. */
        socket->events = 0;
    flush(socket->stream);
    char bytes[READ_BYTES];
    for (int reads = 0; socket->stream && reads < READS_PER_TURN && (status < 0 || events & UV_READABLE); reads++) {
        ssize_t len = recv(socket->fd, bytes, sizeof bytes, 0);
        if (len < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (len <= 0) {
            on_socket_ended(socket->stream);
            return;
        }
        size_t skipped = socket->unconfirmed;
        socket->unconfirmed = false;
        if ((size_t)len > skipped)
            socket->stream->hooks->data(socket->stream->arg, bytes + skipped, (size_t)len - skipped);
        if ((size_t)len < sizeof bytes)
            return;
    }
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct inbox_stream *stream = (struct inbox_stream *)base;
    if (stream->over)
        return;
    buffer_append(&stream->unsent, bytes, len);
    if (stream->socket)
        flush(stream);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    const struct inbox_stream *stream = (const struct inbox_stream *)base;
    return stream->unsent.len - stream->sent;
}

static void stream_begin_job(struct stream *base) {
    run_folder_note_oom_kills(((struct inbox_stream *)base)->folder);
}

static void stream_close(struct stream *base) {
    struct inbox_stream *stream = (struct inbox_stream *)base;
    backend_wait_cancel(stream->wait);
    close_socket(stream);
    buffer_free(&stream->unsent);
    free(stream->folder);
    free(stream);
}

struct stream *inbox_stream_open(struct backend_context *context, const char *folder, const struct stream_hooks *hooks,
                                 void *arg) {
    struct inbox_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct inbox_stream){.stream = {.write = stream_write,
                                               .unsent_bytes = stream_unsent_bytes,
                                               .close = stream_close,
                                               .begin_job = stream_begin_job},
                                    .context = context,
                                    .folder = text_copy(folder),
                                    .hooks = hooks,
                                    .arg = arg};
    random_hex(stream->token, TOKEN_DIGITS);
    dial(stream, NULL);
    return &stream->stream;
}
