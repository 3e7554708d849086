#include "worker/sandbox/local/stream.h"

#include "common/base/memory.h"
#include "common/net/http/duplex.h"
#include "worker/sandbox/run_dir.h"

/* A dying guest's connection may close a moment before its listening socket does. */
#define RECHECK_MS 10

struct local_stream {
    struct stream stream;
    struct backend_context *context;
    char *folder;
    struct duplex *duplex;
    struct backend_wait *wait;
    struct error cause;
    const struct stream_hooks *hooks;
    void *arg;
};

static void on_data(void *arg, const char *bytes, size_t len) {
    struct local_stream *stream = arg;
    stream->hooks->data(stream->arg, bytes, len);
}

static void ask_and_end(void *arg, const struct error *closing) {
    struct local_stream *stream = arg;
    struct error err = stream->cause;
    stream->wait = NULL;
    run_folder_explain_end(stream->folder, &err);
    stream->hooks->ended(stream->arg, &err);
}

static void on_ended(void *arg, const struct error *err) {
    struct local_stream *stream = arg;
    error_set(&stream->cause, ERROR_TRANSIENT, "the stream to the sandbox broke: %s", err->message);
    stream->wait = backend_after(stream->context, RECHECK_MS, ask_and_end, stream);
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct local_stream *stream = (struct local_stream *)base;
    if (stream->duplex)
        duplex_write(stream->duplex, bytes, len);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    const struct local_stream *stream = (const struct local_stream *)base;
    return stream->duplex ? duplex_unsent_bytes(stream->duplex) : 0;
}

static void stream_begin_job(struct stream *base) {
    run_folder_note_oom_kills(((struct local_stream *)base)->folder);
}

static void stream_close(struct stream *base) {
    struct local_stream *stream = (struct local_stream *)base;
    backend_wait_cancel(stream->wait);
    duplex_close(stream->duplex);
    free(stream->folder);
    free(stream);
}

struct stream *local_stream_open(struct backend_context *context, const char *folder, const struct stream_hooks *hooks,
                                 void *arg) {
    static const struct duplex_hooks duplex_hooks = {.data = on_data, .ended = on_ended};
    struct local_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct local_stream){.stream = {.write = stream_write,
                                               .unsent_bytes = stream_unsent_bytes,
                                               .close = stream_close,
                                               .begin_job = stream_begin_job},
                                    .context = context,
                                    .folder = text_copy(folder),
                                    .hooks = hooks,
                                    .arg = arg};
    int fd = run_folder_dial(folder, &stream->cause);
    if (fd < 0)
        stream->wait = backend_after(context, 0, ask_and_end, stream);
    else
        stream->duplex = duplex_adopt(context->loop, fd, &duplex_hooks, stream);
    return &stream->stream;
}
