/* Any bytes, as what a client of E2B's API sends: a multipart form, Connect's frames, a host and a list's filter. */
#include <assert.h>
#include <string.h>

#include "common/wire/connect.h"
#include "worker/gateway/e2b/multipart.h"
#include "worker/gateway/e2b/routes.h"

/* Writes down the parts that end, and whether the form is whole. */
static void read_form(const char *type, const char *bytes, size_t len, size_t step, struct buffer *out) {
    struct multipart form;
    struct error err;
    scoped_buffer struct buffer content = {0};
    enum multipart_event event = multipart_open(&form, type, &err) < 0 ? MULTIPART_INVALID : MULTIPART_WANTS_MORE;
    for (size_t at = 0; at < len && event != MULTIPART_INVALID; at += step) {
        multipart_feed(&form, bytes + at, step < len - at ? step : len - at);
        while ((event = multipart_read(&form, &content, &err)) == MULTIPART_PART || event == MULTIPART_PART_END) {
            if (event == MULTIPART_PART)
                continue;
            buffer_printf(out, "%s|%s|", form.name ? form.name : "", form.filename ? form.filename : "");
            buffer_append(out, content.data, content.len);
            content.len = 0;
        }
        assert(event == MULTIPART_INVALID || form.state == MULTIPART_COMPLETE ||
               form.input.len - form.taken < MULTIPART_HEAD_MAX_BYTES);
    }
    buffer_printf(out, "%d%d", event == MULTIPART_INVALID, form.state == MULTIPART_COMPLETE);
    multipart_free(&form);
}

/* The first line is the Content-Type. How the rest is cut into pieces must not matter. */
static void read_as_form(const char *text, size_t size) {
    scoped_text char *type = memory_copy(text, strcspn(text, "\n"));
    size_t skipped = strlen(type) + (strlen(type) < size);
    scoped_buffer struct buffer whole = {0}, in_pieces = {0};
    read_form(type, text + skipped, size - skipped, size + 1, &whole);
    read_form(type, text + skipped, size - skipped, 1 + size % 7, &in_pieces);
    assert(whole.len == in_pieces.len && memcmp(whole.data, in_pieces.data, whole.len) == 0);
}

static void read_as_frames(const char *bytes, size_t size) {
    struct connect_frame frame;
    for (size_t at = 0; connect_frame_read(&frame, bytes + at, size - at, 4096, &(struct error){0}) > 0;
         at += frame.len) {
        assert(json_is_object(frame.message) && frame.len <= size - at);
        json_decref(e2b_entry(frame.message));
        json_decref(frame.message);
    }
}

static void read_as_names(char *text) {
    static const struct identity alice = {.user = "alice", .secret = {1}};
    char id[E2B_ID_SIZE];
    int port = 0;
    if (e2b_host_read(text, &port, id)) {
        assert(e2b_id_is_valid(id) && port >= 1 && port <= UINT16_MAX);
        assert(!e2b_token_matches(text, E2B_ACCESS_TOKEN, &alice, id));
        assert(!e2b_signature_matches(&(struct e2b_signed){"read", text, NULL, text, text}, &alice, id));
    }
    scoped_json json_t *labels = must(json_object());
    e2b_metadata_read(labels, text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *text = memory_copy(data, size);
    read_as_form(text, size);
    read_as_frames(text, size);
    read_as_names(text);
    return 0;
}
