/* Any stream of bytes: each frame in it can be sent on unchanged, and written as JSON. */
#include <assert.h>
#include <string.h>

#include "common/wire/channel_data.h"
#include "common/wire/codec.h"
#include "common/wire/frame.h"

static void check(const json_t *frame) {
    struct error err;
    scoped_buffer struct buffer stream = {0}, first = {0}, second = {0}, text = {0};
    scoped_json json_t *again = NULL;
    int sent = frame_encode(frame, &stream, &err), read = frame_decode(&stream, &again, &err);
    assert(sent == 0 && read == 1 && stream.len == 0);
    codec_encode(ENCODING_MSGPACK, frame, &first);
    codec_encode(ENCODING_MSGPACK, again, &second);
    assert(first.len == second.len && memcmp(first.data, second.data, first.len) == 0);
    codec_encode(ENCODING_JSON, frame, &text);
}

/* What is read without the codec means the same to the codec. */
static void check_channel_data(const char *bytes, size_t size) {
    int64_t route;
    size_t len = channel_data_read_head(bytes, size, &route), decoded_len;
    scoped_buffer struct buffer in = {0};
    scoped_json json_t *frame = NULL;
    buffer_append(&in, bytes, size);
    if (!len || frame_decode(&in, &frame, &(struct error){0}) < 0)
        return;
    value_bytes(value_get(frame, "data"), &decoded_len);
    assert(decoded_len == len && value_get_int(frame, "route", 0) == route);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer in = {0};
    buffer_append(&in, data, size);
    check_channel_data(in.data, in.len);
    for (json_t *frame; frame_decode(&in, &frame, &(struct error){0}) == 1; json_decref(frame))
        check(frame);
    return 0;
}
