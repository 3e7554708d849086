/* Sends a streamed job's events: its start, its output in batches, and heartbeats. Output is read back from its
 * capture, so none is lost while no worker is connected. */
#pragma once

#include "worker/guest/result/capture.h"

/* The frame is lent, and has no count yet. */
typedef void emit_fn(void *arg, json_t *frame);

struct events {
    emit_fn *emit;
    void *arg;
    int64_t seq;
    int64_t sent[2], output_ms, any_ms; /* How far each stream has gone, and when. */
    int64_t seen[2];                    /* Further than sent, by a character's first bytes. */
    bool cut[2];
    bool has_waited; /* For a line's end, since output was last sent. */
};

void events_start(struct events *events, int64_t now_ms);
/* When events_flush() next has something to send. */
int64_t events_due_ms(const struct events *events, const struct capture output[2]);
/* Calls events_flush() if that is due. An unfinished line waits once, briefly, since `print` writes its end apart. */
void events_advance(struct events *events, const struct capture output[2], int64_t now_ms);
/* Sends the waiting output, or else a heartbeat if one is due. With last, also an unfinished character. */
void events_flush(struct events *events, const struct capture output[2], int64_t now_ms, bool last);
