#include "worker/guest/job/events.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define BATCH_MS 50
#define LINE_END_MS 20
#define HEARTBEAT_MS 5000
#define EVENT_MAX_BYTES (32 * KIB)
#define STREAM_MAX_BYTES ((int64_t)(2 * MIB))

static void emit(struct events *events, const char *name, json_t *text, int64_t now_ms) {
    scoped_json json_t *frame =
        value_pack("{sssssIso*}", "type", "event", "event", name, "seq", (json_int_t)++events->seq, "text", text);
    events->any_ms = now_ms;
    events->emit(events->arg, frame);
}

void events_start(struct events *events, int64_t now_ms) {
    events->output_ms = now_ms - BATCH_MS;
    emit(events, "started", NULL, now_ms);
}

int64_t events_due_ms(const struct events *events, const struct capture output[2]) {
    for (size_t i = 0; i < 2; i++)
        if (!events->cut[i] && output[i].size > events->seen[i])
            return events->output_ms + BATCH_MS;
    return events->any_ms + HEARTBEAT_MS;
}

static void flush_stream(struct events *events, size_t i, const struct capture *capture, int64_t now_ms, bool last) {
    static const char marker[] = "\n[... the rest is not streamed: see the result ...]\n";
    const char *name = i ? "stderr" : "stdout";
    int64_t end = capture->kept < STREAM_MAX_BYTES ? capture->kept : STREAM_MAX_BYTES;
    events->seen[i] = capture->size;
    while (events->sent[i] < end) {
        scoped_buffer struct buffer text = {0};
        size_t left = (size_t)(end - events->sent[i]);
        capture_read(capture, events->sent[i], left < EVENT_MAX_BYTES ? left : EVENT_MAX_BYTES, &text);
        if (!last || events->sent[i] + (int64_t)text.len < capture->size)
            text.len -= utf8_unfinished_suffix(text.data, text.len);
        if (!text.len)
            break;
        events->sent[i] += (int64_t)text.len;
        events->output_ms = now_ms;
        emit(events, name, value_text(text.data, text.len), now_ms);
    }
    events->cut[i] = capture->size > end;
    if (events->cut[i])
        emit(events, name, value_text(marker, strlen(marker)), now_ms);
}

void events_flush(struct events *events, const struct capture output[2], int64_t now_ms, bool last) {
    events->has_waited = false;
    for (size_t i = 0; i < 2; i++)
        if (!events->cut[i])
            flush_stream(events, i, &output[i], now_ms, last);
    if (!last && now_ms >= events->any_ms + HEARTBEAT_MS)
        emit(events, "heartbeat", NULL, now_ms);
}

static bool has_unfinished_line(const struct events *events, size_t i, const struct capture *capture) {
    scoped_buffer struct buffer end = {0};
    if (!events->cut[i] && capture->size > events->seen[i] && capture->kept == capture->size)
        capture_read(capture, capture->size - 1, 1, &end);
    return end.len && *end.data != '\n';
}

void events_advance(struct events *events, const struct capture output[2], int64_t now_ms) {
    if (now_ms < events_due_ms(events, output))
        return;
    if (events->has_waited ||
        (!has_unfinished_line(events, 0, &output[0]) && !has_unfinished_line(events, 1, &output[1]))) {
        events_flush(events, output, now_ms, false);
        return;
    }
    events->has_waited = true;
    events->output_ms = now_ms + LINE_END_MS - BATCH_MS;
}
