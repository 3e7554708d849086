/* The first exchange with a new pod's guest. It is tried for a while, since a container counts as running before its
 * guest listens, and a network may admit the worker a moment later still. */
#include "common/base/backoff.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/sandbox/kubernetes/kubernetes.h"
#include "worker/sandbox/proof.h"

#define PATIENCE_MS 20000
#define BACKOFF_MAX_MS 1000

struct preparation {
    struct kube_site *kube;
    struct sandbox_ref ref;
    char *secret;
    struct buffer out, in;
    struct stream *stream;
    struct backend_wait *deadline, *retry;
    unsigned failures;
    struct error last_failure;
    kube_prepared_fn *prepared;
    void *arg;
};

static void hang_up(struct preparation *preparation) {
    if (preparation->stream)
        preparation->stream->close(preparation->stream);
    preparation->stream = NULL;
    buffer_free(&preparation->in);
}

static void finish(struct preparation *preparation, const json_t *answer, const struct error *failure) {
    /* Copy the error, since it may belong to the stream that hang_up() closes. */
    struct error err = failure ? *failure : (struct error){0};
    hang_up(preparation);
    backend_wait_cancel(preparation->deadline);
    backend_wait_cancel(preparation->retry);
    preparation->prepared(preparation->arg, answer, failure ? &err : NULL);
    buffer_free(&preparation->out);
    free(preparation->secret);
    free(preparation);
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct preparation *preparation = arg;
    scoped_json json_t *answer = NULL;
    struct error err;
    buffer_append(&preparation->in, bytes, len);
    if (frame_decode(&preparation->in, &answer, &err) == 0)
        return;
    bool understood = value_has_text(answer, "type", "prepared");
    const char *problem = understood ? value_get_text(answer, "error") : "its answer makes no sense";
    if (problem)
        error_set(&err, ERROR_SYSTEM, "prepare the pod's guest: %s", problem);
    finish(preparation, problem ? NULL : answer, problem ? &err : NULL);
}

static void dial(void *arg, const struct error *closing);

static void on_ended(void *arg, const struct error *err) {
    struct preparation *preparation = arg;
    struct backend_context *context = preparation->kube->site.context;
    preparation->last_failure = *err;
    if (err->kind == ERROR_TRANSIENT && !context->closing) {
        hang_up(preparation);
        preparation->retry =
            backend_after(context, backoff_ms(preparation->failures++, BACKOFF_MAX_MS), dial, preparation);
        return;
    }
    preparation->last_failure.kind = ERROR_SYSTEM;
    finish(preparation, NULL, &preparation->last_failure);
}

static void dial(void *arg, const struct error *closing) {
    static const struct stream_hooks hooks = {.data = on_data, .ended = on_ended};
    struct preparation *preparation = arg;
    preparation->retry = NULL;
    if (closing) {
        finish(preparation, NULL, closing);
        return;
    }
    preparation->stream =
        proof_connect(&preparation->kube->site, &preparation->ref, preparation->secret, &hooks, preparation);
    preparation->stream->write(preparation->stream, preparation->out.data, preparation->out.len);
}

static void on_deadline(void *arg, const struct error *closing) {
    struct preparation *preparation = arg;
    struct error err;
    preparation->deadline = NULL;
    error_set(&err, ERROR_TRANSIENT,
              "the pod runs, but its guest does not answer on port %d of %s, which workers must be able to reach%s%s",
              KUBE_GUEST_PORT, preparation->ref.handle, preparation->failures ? ": " : "",
              preparation->last_failure.message);
    finish(preparation, NULL, closing ? closing : &err);
}

void kube_prepare_guest(struct kube_site *kube, const struct sandbox_ref *ref, const char *secret, const json_t *frame,
                        kube_prepared_fn *prepared, void *arg) {
    struct preparation *preparation = memory_zeroed(sizeof *preparation);
    *preparation =
        (struct preparation){.kube = kube, .ref = *ref, .secret = text_copy(secret), .prepared = prepared, .arg = arg};
    frame_encode(frame, &preparation->out, &(struct error){0});
    preparation->deadline = backend_after(kube->site.context, PATIENCE_MS, on_deadline, preparation);
    dial(preparation, NULL);
}
