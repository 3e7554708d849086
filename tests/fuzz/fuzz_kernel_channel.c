/* Any bytes from a kernel, cut anywhere: the result still fits a frame. Any message can also go the other way. */
#include <assert.h>
#include <string.h>

#include "common/wire/frame.h"
#include "worker/guest/kernels/bash.h"
#include "worker/guest/kernels/channel.h"
#include "worker/guest/kernels/r_source.h"

#define ALLOWANCE_BYTES 300 /* Small, so that short inputs pass it. */

static size_t count_lines(const struct buffer *text) {
    size_t lines = 0;
    for (size_t i = 0; i < text->len; i++) {
        assert(text->data[i] == '\n' || (text->data[i] >= ' ' && text->data[i] <= '~'));
        lines += text->data[i] == '\n';
    }
    return lines;
}

static void check_dialects(json_t *message) {
    scoped_buffer struct buffer r = {0}, bash = {0};
    r_source_encode(message, &r);
    assert(count_lines(&r) == 0);
    if (value_has_text(message, "type", "execute") && bash_check(message, &(struct error){0}) == 0) {
        bash_encode(message, &bash);
        assert(count_lines(&bash) == 3);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct result result;
    struct channel channel = {0};
    struct error err;
    result_init(&result, NULL, ALLOWANCE_BYTES);
    size_t piece = 1 + size % 97;
    int found = 0;
    for (size_t at = 0; at < size && found == 0; at += piece) {
        buffer_append(&channel.in, data + at, size - at < piece ? size - at : piece);
        for (json_t *message; (found = channel_next(&channel, &result, 1, &message, &err)) == 1; json_decref(message)) {
            result_take_done(&result, message);
            check_dialects(message);
        }
    }
    result_seal(&result);
    assert(result.spooled <= ALLOWANCE_BYTES);
    scoped_buffer struct buffer stream = {0};
    scoped_json json_t *frame = NULL;
    int sent = frame_encode(result.frame, &stream, &err), read = frame_decode(&stream, &frame, &err);
    assert(sent == 0 && read == 1);
    buffer_free(&channel.in);
    result_free(&result);
    return 0;
}
