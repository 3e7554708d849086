/* An exec's stream gives the same bytes and verdict whole as it does a few bytes at a time. */
#include <assert.h>
#include <string.h>
#include <sys/param.h>

#include "worker/sandbox/docker/wire.h"

static void transcribe(const uint8_t *data, size_t size, size_t step, struct buffer *transcript) {
    struct docker_output output = {0};
    bool readable = true;
    for (size_t at = 0; at < size && readable; at += step)
        readable = docker_output_read(&output, (const char *)data + at, MIN(size - at, step), transcript);
    assert(transcript->len == 0 || transcript->data[0] == '\0');
    buffer_printf(transcript, "%d %d %s", readable, output.guest_spoke,
                  output.error_text.len ? output.error_text.data : "");
    docker_output_free(&output);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer whole = {0}, split = {0};
    transcribe(data, size, size, &whole);
    transcribe(data, size, 1 + size % 7, &split);
    assert(whole.len == split.len && memcmp(whole.data, split.data, whole.len) == 0);
    return 0;
}
