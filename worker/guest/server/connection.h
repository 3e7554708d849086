/* One worker's connection to the guest. A connection buffers frames in both
 * directions, and stops reading while the worker is not taking what it is sent. */
#pragma once

#include "common/wire/secure.h"
#include "worker/guest/job/events.h"
#include "worker/guest/watches.h"

struct connection {
    int fd; /* -1 for a free one, and for one that is paused. */
    struct buffer in, out;
    struct secure *secure; /* If not NULL, `in` has been decrypted and `out` is encrypted. */
    bool at_end;           /* Nothing more will come, though `in` may still hold frames. */
    bool ending;           /* It closes once `out` has gone. */
    bool in_bulk;          /* Its last frame was a channel's data, so `in` stays large. */
    int64_t accepted_ms;
    json_t *token;     /* By which its worker resumes it, if it came through the inbox. */
    int64_t paused_ms; /* When it gave up its socket, or 0. */
};

void connection_watch(const struct connection *connection, struct watches *watches);
void connection_read(struct connection *connection);
bool connection_is_congested(const struct connection *connection);
json_t *connection_next(struct connection *connection); /* NULL also while it is congested, which bounds `out`. */
emit_fn connection_send;
void connection_flush(struct connection *connection);
/* Reads all that has come, and closes the socket. The connection keeps its state, and queues what it is sent. */
void connection_pause(struct connection *connection, int64_t now_ms);
void connection_resume(struct connection *connection, int fd); /* Takes fd. */
void connection_close(struct connection *connection);
