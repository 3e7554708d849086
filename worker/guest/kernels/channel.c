#include "worker/guest/kernels/channel.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/guest/process/headroom.h"

#define LINE_MAX_BYTES MIB
#define SHORT_LINE_BYTES (40 * KIB) /* Always decoded, so that a job can end when memory is short. */

static void take_part_bytes(struct channel *channel, struct result *result) {
    size_t len = (int64_t)channel->in.len < channel->part_left ? channel->in.len : (size_t)channel->part_left;
    channel->part_left -= (int64_t)len;
    if (result)
        result_continue_part(result, channel->in.data, len);
    if (result && !channel->part_left)
        result_end_part(result);
    buffer_consume(&channel->in, len);
}

/* Decodes one message. If a tool call cannot be decoded, as when its arguments exceed the codec's limits, it is
 * returned without them so that the guest can refuse it. */
static json_t *read_line(const char *line, size_t len, struct error *err) {
    static const char *const envelope[] = {"type", "count", "call", NULL};
    scoped_json json_t *message = codec_decode(ENCODING_JSON, line, len, err);
    if (message && !value_get_text(message, "type"))
        error_set(err, ERROR_INVALID, "a message has no type");
    if (message)
        return value_get_text(message, "type") ? json_incref(message) : NULL;
    message = codec_salvage(ENCODING_JSON, line, len, envelope);
    return value_has_text(message, "type", "tool_call") ? json_incref(message) : NULL;
}

int channel_next(struct channel *channel, struct result *result, int64_t count, json_t **message, struct error *err) {
    while (channel->in.len) {
        if (channel->part_left) {
            take_part_bytes(channel, result);
            continue;
        }
        const char *end = memchr(channel->in.data, '\n', channel->in.len);
        size_t len = end ? (size_t)(end - channel->in.data) : channel->in.len;
        if (len > LINE_MAX_BYTES)
            return error_set(err, ERROR_INVALID, "a message is over %zu bytes", LINE_MAX_BYTES);
        if (!end)
            return 0;
        if (len > SHORT_LINE_BYTES && !headroom_take(result_decoded_bytes(channel->in.data, len)))
            return error_set(err, ERROR_FULL, "there is no memory for a message of %zu bytes", len);
        scoped_json json_t *line = read_line(channel->in.data, len, err);
        if (!line)
            return -1;
        buffer_consume(&channel->in, len + 1);
        if (!value_has_text(line, "type", "part")) {
            *message = json_incref(line);
            return 1;
        }
        if (value_get_int(line, "size", -1) < 0)
            return error_set(err, ERROR_INVALID, "a part has no size");
        channel->part_left = value_get_int(line, "size", 0);
        if (result && value_get_int(line, "count", -1) == count)
            result_begin_part(result, line);
        take_part_bytes(channel, result);
    }
    if (channel->in.capacity > 4 * KIB && !channel->part_left)
        buffer_free(&channel->in);
    return 0;
}
