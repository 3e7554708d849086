/* The calls that write to a command or a terminal: one message, or a stream of them. Writes go one job at a time, so
 * they keep their order, and the client waits while the program is not reading. */
#include <sys/param.h>

#include "common/base/base64.h"
#include "common/wire/connect.h"
#include "worker/gateway/e2b/routes.h"

#define WRITE_MAX_BYTES (256 * KIB)
#define FULL_RETRY_MS 100
#define PATIENCE_MS 30000

struct writer {
    json_t *selected;
    struct buffer frames; /* Of a stream, not yet decoded. */
    struct buffer bytes;  /* To be written. */
    size_t written, writing;
    bool has_arrived;
};

static void free_writer(void *state) {
    struct writer *writer = state;
    json_decref(writer->selected);
    buffer_free(&writer->frames);
    buffer_free(&writer->bytes);
    free(writer);
}

/* False if it has answered. */
static bool count_buffers(struct request *request) {
    const struct writer *writer = request->e2b->state;
    return request_hold_body(request, writer->frames.len + writer->bytes.len);
}

/* Unlike buffer_consume(), it gives back the room, which is no longer counted. */
static void drop_frames(struct writer *writer, size_t len) {
    if (!len)
        return;
    struct buffer rest = {0};
    buffer_append(&rest, writer->frames.data + len, writer->frames.len - len);
    buffer_free(&writer->frames);
    writer->frames = rest;
}

static void advance(struct request *request);

static void on_retry_due(uv_timer_t *timer) {
    advance(timer->data);
}

static void on_written(struct request *request, const struct client_reply *result) {
    struct writer *writer = request->e2b->state;
    if (e2b_has_error(result, "StdinFull")) {
        uv_timer_start(&request->timer, on_retry_due, FULL_RETRY_MS, 0);
    } else if (value_has_text(result->body, "status", "ok") || !e2b_refuse_ended(request, result)) {
        writer->written += writer->writing;
        advance(request);
    }
}

static bool add_input(struct request *request, const json_t *message) {
    struct writer *writer = request->e2b->state;
    const json_t *input = value_get(message, "input");
    const json_t *text = value_get(input, value_get(input, "pty") ? "pty" : "stdin");
    if (!text ||
        (value_is_text(text) && base64_decode(&writer->bytes, json_string_value(text), json_string_length(text))))
        return true;
    exchange_fail(request->exchange, 400, "BadRequest", "input: must be base64");
    return false;
}

static void on_selected(struct request *request, json_t *selected) {
    ((struct writer *)request->e2b->state)->selected = json_incref(selected);
    advance(request);
}

/* Decodes the frames that have come whole. False if it has answered, or is looking for the process. */
static bool take_frames(struct request *request) {
    struct writer *writer = request->e2b->state;
    size_t taken = 0;
    struct connect_frame frame;
    struct error err;
    int found;
    while ((found = connect_frame_read(&frame, writer->frames.data + taken, writer->frames.len - taken,
                                       E2B_MESSAGE_MAX_BYTES, &err)) > 0) {
        scoped_json json_t *message = frame.message;
        taken += frame.len;
        if (!writer->selected) {
            drop_frames(writer, taken);
            e2b_select(request, value_get(message, "start"), on_selected);
            return false;
        }
        if (!add_input(request, value_get(message, "data")))
            return false;
    }
    drop_frames(writer, taken);
    if (found < 0)
        exchange_fail(request->exchange, 400, "BadRequest", "the body: %s", err.message);
    return found == 0;
}

static void advance(struct request *request) {
    struct writer *writer = request->e2b->state;
    if (writer->written == writer->bytes.len) {
        buffer_free(&writer->bytes);
        writer->written = 0;
        if (writer->frames.len && !take_frames(request))
            return;
    }
    if (!count_buffers(request))
        return;
    writer->writing = MIN(writer->bytes.len - writer->written, WRITE_MAX_BYTES);
    if (writer->writing) {
        json_t *job = e2b_job_without_output(writer->selected);
        json_object_set_new(job, "data", value_binary(writer->bytes.data + writer->written, writer->writing));
        e2b_submit(request, job, on_written);
    } else if (!writer->has_arrived) {
        exchange_read_more(request->exchange);
    } else if (writer->frames.len || !writer->selected) {
        exchange_fail(request->exchange, 400, "BadRequest", "the body: it ends inside a frame, or has none");
    } else if (request->e2b->protocol == E2B_STREAM) {
        e2b_stream_send(request, must(json_object()));
        e2b_stream_end(request);
    } else {
        e2b_answer(request, must(json_object()));
    }
}

static struct writer *open_writer(struct request *request) {
    request->e2b->free_state = free_writer;
    request->e2b->patience_ms = PATIENCE_MS;
    return request->e2b->state = memory_zeroed(sizeof(struct writer));
}

static void send_input(struct request *request, json_t *message) {
    open_writer(request)->has_arrived = true;
    json_decref(request->kept); /* After this call, only the message's input bytes are needed. */
    request->kept = NULL;
    if (add_input(request, message))
        e2b_select(request, message, on_selected);
}

void e2b_route_send_input(struct request *request) {
    e2b_read(request, send_input);
}

static void on_piece(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct writer *writer = request->e2b->state;
    buffer_append(&writer->frames, bytes, len);
    writer->has_arrived = last;
    if (count_buffers(request))
        advance(request);
}

void e2b_route_stream_input(struct request *request) {
    if (!e2b_needs_stream(request))
        return;
    open_writer(request);
    exchange_allow_pauses(request->exchange);
    exchange_read(request->exchange, INT64_MAX, 1, on_piece);
}
