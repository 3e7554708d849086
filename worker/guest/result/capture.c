#include "worker/guest/result/capture.h"

#include <sys/mman.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"

#define END_BYTES (CAPTURE_INLINE_BYTES / 2)

void capture_init(struct capture *capture, int64_t limit) {
    *capture = (struct capture){.limit = limit, .spill_fd = -1};
}

void capture_free(struct capture *capture) {
    buffer_free(&capture->recent);
    if (capture->size > (int64_t)CAPTURE_INLINE_BYTES)
        headroom_count_memfd(-capture->kept);
    close_fd(&capture->spill_fd);
}

static void spill(struct capture *capture, const char *bytes, size_t len) {
    if ((int64_t)len > capture->limit - capture->kept)
        len = (size_t)(capture->limit - capture->kept);
    /* The first bytes are kept however short memory is, since the result's text begins with them. */
    if ((!capture->kept || headroom_take(len)) && io_write_all(capture->spill_fd, bytes, len) == 0) {
        capture->kept += (int64_t)len;
        headroom_count_memfd((int64_t)len);
    } else {
        capture->limit = capture->kept;
    }
}

void capture_append(struct capture *capture, const char *bytes, size_t len) {
    bool was_inline = capture->size <= (int64_t)CAPTURE_INLINE_BYTES;
    capture->size += (int64_t)len;
    buffer_append(&capture->recent, bytes, len);
    if (capture->size <= (int64_t)CAPTURE_INLINE_BYTES) {
        capture->kept = capture->size;
    } else if (was_inline) {
        capture->spill_fd = memfd_create("output", MFD_CLOEXEC);
        capture->kept = 0;
        spill(capture, capture->recent.data, capture->recent.len);
    } else {
        spill(capture, bytes, len);
    }
    if (capture->recent.len > 2 * CAPTURE_INLINE_BYTES)
        buffer_consume(&capture->recent, capture->recent.len - END_BYTES);
}

void capture_read(const struct capture *capture, int64_t offset, size_t len, struct buffer *out) {
    if (offset >= capture->kept)
        return;
    if ((int64_t)len > capture->kept - offset)
        len = (size_t)(capture->kept - offset);
    if (capture->spill_fd < 0)
        buffer_append(out, capture->recent.data + offset, len);
    else
        io_read_at(capture->spill_fd, offset, len, out);
}

json_t *capture_describe(const struct capture *capture, struct blobs *blobs) {
    const struct buffer *recent = &capture->recent;
    if (!capture->size)
        return NULL;
    if (capture->size <= (int64_t)CAPTURE_INLINE_BYTES)
        return value_pack("{sIso}", "size", (json_int_t)capture->size, "data", value_binary(recent->data, recent->len));
    scoped_buffer struct buffer head = {0};
    capture_read(capture, 0, END_BYTES, &head);
    int64_t blob = blobs_add(blobs, (struct blob){.fd = capture->spill_fd, .size = capture->kept});
    return value_pack("{sIsososIsI}", "size", (json_int_t)capture->size, "head", value_binary(head.data, head.len),
                      "tail", value_binary(recent->data + recent->len - END_BYTES, END_BYTES), "blob", (json_int_t)blob,
                      "kept", (json_int_t)capture->kept);
}
