#include "worker/cli/commands/run/output.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/cli/command.h"
#include "worker/store/store.h"

#define FETCH_MAX_BYTES (64 * MIB)

enum { OUT, ERR };
static const char *const stream_names[] = {"stdout", "stderr"};

static void show(struct run_output *output, int stream, const char *bytes, size_t len) {
    if (!len || output->failure.kind)
        return;
    output->line_open[stream] = bytes[len - 1] != '\n';
    command_write(stream == OUT ? STDOUT_FILENO : STDERR_FILENO, bytes, len, &output->failure);
}

static void end_line(struct run_output *output, int stream) {
    show(output, stream, "\n", output->line_open[stream]);
}

static void show_lines(struct run_output *output, int stream, const char *bytes, size_t len) {
    end_line(output, stream);
    show(output, stream, bytes, len);
    end_line(output, stream);
}

/* Takes the text. Control characters in it, as a file's name may have, must not reach the terminal. */
static void remark(struct run_output *output, char *text) {
    for (char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' && *at != '\n')
            *at = '?';
    end_line(output, ERR);
    command_say("%s", text);
    free(text);
}

void run_output_event(struct run_output *output, const json_t *event) {
    const char *image = value_has_text(event, "type", "pulling") ? value_get_text(event, "image") : NULL;
    if (image && !output->told_of_pull)
        remark(output, text_format("waiting: the image %s is being pulled", image));
    output->told_of_pull |= image != NULL;
    int64_t seq = value_get_int(event, "seq", 0);
    for (int stream = OUT; stream <= ERR && seq > output->last_seq; stream++) {
        size_t len;
        const char *text = value_bytes(value_get(event, "text"), &len);
        if (!text || !value_has_text(event, "type", stream_names[stream]))
            continue;
        output->last_seq = seq;
        buffer_append(&output->live[stream], text, len);
        show(output, stream, text, len);
    }
}

struct fetch {
    struct store *store;
    struct buffer *bytes;
    bool done;
};

static void on_fetched(void *arg, const void *bytes, size_t len, const struct error *err) {
    struct fetch *fetch = arg;
    fetch->done = !err;
    if (!err)
        buffer_append(fetch->bytes, bytes, len);
}

static bool fetch_artifact(const struct run_output *output, const json_t *artifact, struct buffer *bytes) {
    const char *data = value_get_text(artifact, "data"), *uri = value_get_text(artifact, "uri");
    if (data)
        return base64_decode(bytes, data, strlen(data));
    struct error err;
    struct settings reading = *output->settings;
    reading.artifact_ttl_ms = 0; /* Only the fleet decides when artifacts expire. */
    struct fetch fetch = {uri ? store_open(output->loop, &reading, &err) : NULL, bytes, false};
    if (!fetch.store)
        return false;
    store_get(fetch.store, output->settings->namespaces.items[0], uri, FETCH_MAX_BYTES, on_fetched, &fetch);
    uv_run(output->loop, UV_RUN_DEFAULT);
    store_close(fetch.store);
    uv_run(output->loop, UV_RUN_DEFAULT);
    return fetch.done;
}

static const char *place_of(const json_t *artifact) {
    const char *url = value_get_text(artifact, "url"), *uri = value_get_text(artifact, "uri");
    return url ? url : uri ? uri : "(it could not be stored)";
}

static const json_t *ref_of(const json_t *map, const char *field) {
    scoped_text char *name = text_format("%s_ref", field);
    return value_get(map, name);
}

/* Appends a field in full, fetching it if the reply holds only a part. If the fetch fails, tells the user where the
 * full field is, and appends the part. */
static void read_field(struct run_output *output, const json_t *map, const char *field, struct buffer *bytes) {
    const json_t *ref = ref_of(map, field);
    if (ref && fetch_artifact(output, ref, bytes))
        return;
    if (ref)
        remark(output, text_format("the exact %s is not in reach of --store; it is at %s", field, place_of(ref)));
    size_t len;
    const char *text = value_bytes(value_get(map, field), &len);
    buffer_append(bytes, text ? text : "", len);
}

static void show_stream(struct run_output *output, const json_t *result, int stream) {
    const char *name = stream_names[stream];
    const struct buffer *live = &output->live[stream];
    const json_t *ref = ref_of(result, name);
    scoped_buffer struct buffer whole = {0};
    read_field(output, result, name, &whole);
    if (!live->len || (live->len <= whole.len && memcmp(live->data, whole.data, live->len) == 0)) {
        show(output, stream, whole.data + live->len, whole.len - live->len);
    } else if (ref) {
        remark(output, text_format("the live %s was not exact; all of it is at %s", name, place_of(ref)));
    } else if (whole.len) {
        remark(output, text_format("the live %s was not exact; all of it follows", name));
        show_lines(output, stream, whole.data, whole.len);
    }
    scoped_text char *size_field = text_format("%s_bytes", name);
    int64_t size = value_get_int(result, size_field, 0), kept = value_get_int(ref, "size", size);
    if (kept < size)
        remark(output,
               text_format("only the first %" PRId64 " of %" PRId64 " bytes of %s were kept", kept, size, name));
}

static void show_value(struct run_output *output, const json_t *result) {
    scoped_buffer struct buffer text = {0};
    if (!output->invoked || ref_of(result, "value"))
        read_field(output, result, output->invoked ? "value" : "repr", &text);
    else if (value_has_text(result, "status", "ok"))
        codec_encode(ENCODING_JSON, value_get(result, "value") ? value_get(result, "value") : json_null(), &text);
    if (text.len)
        show_lines(output, output->value_on_stdout ? OUT : ERR, text.data, text.len);
}

static void show_error(struct run_output *output, const json_t *result) {
    const json_t *error = value_get(result, "error");
    const char *status = value_get_text(result, "status"), *stderr_text = value_get_text(result, "stderr");
    const char *name = value_get_text(error, "name"), *message = value_get_text(error, "message");
    const char *traceback = value_get_text(error, "traceback");
    if (traceback && !(stderr_text && strstr(stderr_text, traceback)))
        show_lines(output, ERR, traceback, strlen(traceback));
    if (!status || strcmp(status, "ok") == 0)
        return;
    if (strcmp(status, "error") != 0)
        remark(output, text_format("%s%s%s", status, message ? ": " : "", message ? message : ""));
    else if (name && !traceback && strcmp(name, "SystemExit") != 0 && strcmp(name, "NonZeroExit") != 0)
        remark(output, text_format("%s: %s", name, message ? message : ""));
}

static void show_state(struct run_output *output, const json_t *result) {
    if (value_has_text(result, "session_state", "restored")) {
        scoped_buffer struct buffer lost = {0};
        if (json_array_size(value_get(result, "lost")))
            codec_encode(ENCODING_JSON, value_get(result, "lost"), &lost);
        remark(output, text_format("the session was restored from a checkpoint%s%s", lost.len ? ", without " : "",
                                   lost.len ? lost.data : ""));
    }
    size_t index;
    const json_t *host;
    json_array_foreach (value_get(result, "refused_hosts"), index, host)
        remark(output, text_format("the sandbox was refused %s", value_is_text(host) ? json_string_value(host) : ""));
    if (value_get(result, "session") && value_get_flag(result, "interpreter_lost"))
        remark(output, text_copy("the interpreter was lost: the session's variables are gone, and its files remain"));
}

void run_output_result(struct run_output *output, const json_t *result) {
    show_stream(output, result, OUT);
    show_stream(output, result, ERR);
    show_value(output, result);
    show_error(output, result);
    show_state(output, result);
    size_t index;
    json_t *artifact;
    json_array_foreach (value_get(result, "artifacts"), index, artifact) {
        const char *path = value_get_text(artifact, "path");
        remark(output, text_format("artifact %s: %s", path ? path : "", place_of(artifact)));
    }
    if (value_get_int(result, "artifacts_omitted", 0))
        remark(output,
               text_format("%" PRId64 " more files were not returned", value_get_int(result, "artifacts_omitted", 0)));
}

void run_output_free(struct run_output *output) {
    buffer_free(&output->live[OUT]);
    buffer_free(&output->live[ERR]);
}
