#include "common/wire/connect.h"

#include "common/wire/codec.h"

#define HEAD_BYTES 5
#define FLAG_CLOSING 2

void connect_frame_write(struct buffer *out, const json_t *message, bool closing) {
    size_t head_at = out->len;
    buffer_append(out, (const char[HEAD_BYTES]){closing ? FLAG_CLOSING : 0}, HEAD_BYTES);
    codec_encode(ENCODING_JSON, message, out);
    size_t len = out->len - head_at - HEAD_BYTES;
    for (size_t i = 1; i < HEAD_BYTES; i++)
        out->data[head_at + i] = (char)(len >> 8 * (HEAD_BYTES - 1 - i));
}

int connect_frame_read(struct connect_frame *frame, const char *bytes, size_t len, size_t max_bytes,
                       struct error *err) {
    *frame = (struct connect_frame){0};
    if (len < HEAD_BYTES)
        return 0;
    const unsigned char *head = (const unsigned char *)bytes;
    size_t size = (size_t)head[1] << 24 | (size_t)head[2] << 16 | (size_t)head[3] << 8 | head[4];
    if (head[0] != 0 && head[0] != FLAG_CLOSING)
        return error_set(err, ERROR_INVALID, "a frame has the unknown flags 0x%02x", head[0]);
    if (size > max_bytes)
        return error_set(err, ERROR_INVALID, "a frame of %zu bytes is above the limit of %zu", size, max_bytes);
    if (len - HEAD_BYTES < size)
        return 0;
    scoped_json json_t *message = codec_decode(ENCODING_JSON, bytes + HEAD_BYTES, size, err);
    if (!json_is_object(message))
        return error_set(err, ERROR_INVALID, "a frame is not a JSON object");
    *frame = (struct connect_frame){json_incref(message), HEAD_BYTES + size, head[0] == FLAG_CLOSING};
    return 1;
}
