#include "worker/sandbox/proof.h"

#include <assert.h>
#include <sodium.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/secure.h"
#include "worker/sandbox/gvisor_guest.h"

#define MARK "-p" /* The random part of an id is hexadecimal, so no other id ends like this. */

struct proven_stream {
    struct stream stream;
    struct stream *inner;
    struct secure *secure;
    bool ended;
    const struct stream_hooks *hooks;
    void *arg;
};

void proof_mark_id(char *id, size_t size, const struct settings *settings, const json_t *options) {
    size_t len = strlen(id);
    assert(len + sizeof MARK <= size);
    const char *backend = value_get_text(options, "backend");
    bool hides_peer = value_has_text(options, "backend", "docker") && gvisor_is_runtime(settings->docker_runtime);
    if (value_get_flag(options, "writable") || hides_peer || (backend && backend_table_always_proves(backend)))
        memcpy(id + len, MARK, sizeof MARK);
}

bool proof_is_wanted(const char *id) {
    const char *last = strrchr(id, '-');
    return last && strcmp(last, MARK) == 0;
}

char *proof_variable(const struct sandbox_spec *spec) {
    if (!proof_is_wanted(spec->id))
        return NULL;
    assert(spec->secret && *spec->secret);
    struct secure_keys keys;
    char hex[2 * sizeof keys + 1];
    secure_derive_keys(&keys, SECURE_GUEST, spec->secret, spec->id);
    return text_format(SECURE_KEYS_VARIABLE "=%s", sodium_bin2hex(hex, sizeof hex, (uint8_t *)&keys, sizeof keys));
}

static void pass_on(const struct proven_stream *stream, const struct buffer *out) {
    if (out->len && !stream->ended)
        stream->inner->write(stream->inner, out->data, out->len);
}

static void stream_write(struct stream *base, const void *bytes, size_t len) {
    struct proven_stream *stream = (struct proven_stream *)base;
    scoped_buffer struct buffer out = {0};
    secure_send(stream->secure, bytes, len, &out);
    pass_on(stream, &out);
}

static size_t stream_unsent_bytes(const struct stream *base) {
    const struct proven_stream *stream = (const struct proven_stream *)base;
    return secure_waiting_bytes(stream->secure) + stream->inner->unsent_bytes(stream->inner);
}

static void stream_begin_job(struct stream *base) {
    struct stream *inner = ((struct proven_stream *)base)->inner;
    if (inner->begin_job)
        inner->begin_job(inner);
}

static void stream_close(struct stream *base) {
    struct proven_stream *stream = (struct proven_stream *)base;
    stream->inner->close(stream->inner);
    secure_close(stream->secure);
    free(stream);
}

static void on_ended(void *arg, const struct error *err) {
    struct proven_stream *stream = arg;
    if (stream->ended)
        return;
    stream->ended = true;
    stream->hooks->ended(stream->arg, err);
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct proven_stream *stream = arg;
    scoped_buffer struct buffer plain = {0}, out = {0};
    struct error err;
    if (secure_receive(stream->secure, bytes, len, &plain, &out, &err) < 0) {
        error_wrap(&err, "the link to the guest is not genuine");
        if (stream->inner->doubt)
            stream->inner->doubt(stream->inner, &err);
        else
            on_ended(stream, &err);
        return;
    }
    pass_on(stream, &out);
    if (plain.len)
        stream->hooks->data(stream->arg, plain.data, plain.len);
}

struct stream *proof_connect(struct site *site, const struct sandbox_ref *ref, const char *secret,
                             const struct stream_hooks *hooks, void *arg) {
    static const struct stream_hooks inner_hooks = {.data = on_data, .ended = on_ended};
    if (!proof_is_wanted(ref->id))
        return site->backend->connect(site, ref, hooks, arg);
    struct secure_keys keys;
    secure_derive_keys(&keys, SECURE_WORKER, secret ? secret : "", ref->id);
    scoped_buffer struct buffer greeting = {0};
    struct proven_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct proven_stream){.stream = {.write = stream_write,
                                                .unsent_bytes = stream_unsent_bytes,
                                                .close = stream_close,
                                                .begin_job = stream_begin_job},
                                     .secure = secure_open(SECURE_WORKER, &keys, &greeting),
                                     .hooks = hooks,
                                     .arg = arg};
    sodium_memzero(&keys, sizeof keys);
    stream->inner = site->backend->connect(site, ref, &inner_hooks, stream);
    pass_on(stream, &greeting);
    return &stream->stream;
}
