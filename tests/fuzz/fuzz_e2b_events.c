/* envd's stream gives the same events whole as it does a few bytes at a time. */
#include <assert.h>
#include <string.h>

#include "worker/sandbox/e2b/wire.h"

static void transcribe(const uint8_t *data, size_t size, size_t step, struct buffer *transcript) {
    scoped_buffer struct buffer in = {0};
    int found = 0;
    for (size_t at = 0; at < size && found == 0; at += step) {
        struct e2b_event event;
        struct error err;
        buffer_append(&in, data + at, size - at < step ? size - at : step);
        while ((found = e2b_event_decode(&in, &event, &err)) > 0) {
            buffer_printf(transcript, "%d %lld ", event.kind, (long long)event.number);
            buffer_append(transcript, event.bytes.len ? event.bytes.data : "", event.bytes.len);
            buffer_free(&event.bytes);
        }
        assert(found == 0 || err.kind == ERROR_TRANSIENT);
    }
    buffer_printf(transcript, "%d", found);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer whole = {0};
    scoped_buffer struct buffer split = {0};
    transcribe(data, size, size, &whole);
    transcribe(data, size, 1 + size % 7, &split);
    assert(whole.len == split.len && memcmp(whole.data, split.data, whole.len) == 0);
    return 0;
}
