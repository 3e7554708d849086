/* A TCP connection to a pod's guest. The API server is asked about the pod only when that connection cannot be made,
 * stays silent or leads to another pod, so a worker can adopt a session while the API is away. */
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

#include "common/base/address.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/net/http/duplex.h"
#include "worker/sandbox/kubernetes/kubernetes.h"

#define SILENCE_MS 1000    /* Nothing answers at the address of a pod that has gone. */
#define STATUS_LAG_MS 3000 /* A kubelet reports a container's end about this much later, at most. */
#define RECHECK_MS 250

struct kube_stream {
    struct stream stream;
    struct kube_site *kube;
    struct sandbox_ref ref;
    struct duplex *duplex; /* NULL once it has ended. */
    bool heard;
    struct error cause; /* Of that end. */
    int64_t ask_until_ms;
    struct kube_call *call;
    struct backend_wait *wait;
    const struct stream_hooks *hooks;
    void *arg;
};

static void stop_asking(struct kube_stream *stream) {
    kube_cancel(stream->call);
    backend_wait_cancel(stream->wait);
    stream->call = NULL;
    stream->wait = NULL;
}

static void hang_up(struct kube_stream *stream) {
    duplex_close(stream->duplex);
    stream->duplex = NULL;
}

static void end(struct kube_stream *stream, const struct error *why) {
    struct error err = *why;
    hang_up(stream);
    stream->hooks->ended(stream->arg, &err);
}

static void ask(void *arg, const struct error *closing);

static void on_answer(void *arg, const struct kube_answer *answer, const struct error *failure) {
    struct kube_stream *stream = arg;
    struct backend_context *context = stream->kube->site.context;
    struct error gone;
    stream->call = NULL;
    if (failure && failure->kind == ERROR_GONE) {
        error_set(&gone, ERROR_GONE, "the pod no longer exists");
        end(stream, &gone);
    } else if (!failure && pod_has_ended(answer->json, &gone)) {
        end(stream, &gone);
    } else if (!context->closing && (stream->duplex || (!failure && clock_steady_ms() < stream->ask_until_ms))) {
        stream->wait = backend_after(context, stream->duplex ? SILENCE_MS : RECHECK_MS, ask, stream);
    } else {
        if (failure) /* What failed the proof may be a later pod at the same address. */
            stream->cause.kind = ERROR_TRANSIENT;
        end(stream, &stream->cause);
    }
}

static void ask(void *arg, const struct error *closing) {
    struct kube_stream *stream = arg;
    stream->wait = NULL;
    if (closing)
        end(stream, closing);
    else
        stream->call = kube_get_pod(stream->kube, stream->ref.id, on_answer, stream);
}

static void ask_why(struct kube_stream *stream) {
    hang_up(stream);
    stop_asking(stream);
    stream->ask_until_ms = clock_steady_ms() + (stream->heard ? STATUS_LAG_MS : 0);
    ask(stream, NULL);
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct kube_stream *stream = arg;
    stream->heard = true;
    stop_asking(stream);
    stream->hooks->data(stream->arg, bytes, len);
}

static void on_ended(void *arg, const struct error *err) {
    struct kube_stream *stream = arg;
    error_set(&stream->cause, ERROR_TRANSIENT, "the stream to the pod broke: %s", err->message);
    /* If the guest has spoken, end at once, or a job could be written to the dead stream. The next connection finds the
     * cause. */
    if (stream->heard)
        end(stream, &stream->cause);
    else
        ask_why(stream);
}

static void stream_doubt(struct stream *base, const struct error *err) {
    struct kube_stream *stream = (struct kube_stream *)base;
    stream->cause = *err;
    ask_why(stream);
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct kube_stream *stream = (struct kube_stream *)base;
    if (stream->duplex)
        duplex_write(stream->duplex, bytes, len);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    const struct kube_stream *stream = (const struct kube_stream *)base;
    return stream->duplex ? duplex_unsent_bytes(stream->duplex) : 0;
}

static void stream_close(struct stream *base) {
    struct kube_stream *stream = (struct kube_stream *)base;
    hang_up(stream);
    stop_asking(stream);
    free(stream);
}

static int dial(const char *host, struct error *err) {
    struct address address;
    if (address_parse(&address, host, KUBE_GUEST_PORT, err) < 0)
        return error_set(err, ERROR_TRANSIENT, "the pod has no address yet");
    scoped_fd int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) < 0 ||
        (connect(fd, &address.any, address.len) < 0 && errno != EINPROGRESS))
        return error_set(err, ERROR_TRANSIENT, "connect to the pod at %s: %s", host, strerror(errno));
    return take_fd(&fd);
}

struct stream *kube_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                            void *arg) {
    static const struct duplex_hooks duplex_hooks = {.data = on_data, .ended = on_ended};
    struct kube_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct kube_stream){.stream = {.write = stream_write,
                                              .unsent_bytes = stream_unsent_bytes,
                                              .close = stream_close,
                                              .doubt = stream_doubt},
                                   .kube = (struct kube_site *)site,
                                   .ref = *ref,
                                   .hooks = hooks,
                                   .arg = arg};
    error_set(&stream->cause, ERROR_TRANSIENT, "the pod does not answer");
    int fd = dial(ref->handle, &stream->cause);
    if (fd >= 0)
        stream->duplex = duplex_adopt(site->context->loop, fd, &duplex_hooks, stream);
    stream->wait = backend_after(site->context, fd >= 0 ? SILENCE_MS : 0, ask, stream);
    return &stream->stream;
}
