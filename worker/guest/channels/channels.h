/* The guest's end of channels: each joins a worker's connection to a TCP socket on the sandbox's loopback. A worker
 * opens one to reach a port, and the guest opens one for each connection to the proxy of egress.h. A channel is named
 * by its connection and by the `route` in its frames, and ends with that connection. Nothing here blocks. */
#pragma once

#include "worker/guest/server/connection.h"

/* Set `proxy_fd`, and zero the rest. */
struct channels {
    struct loopback_channel *first; /* Those that have waited longest for a turn to send come first. */
    size_t count, proxied_count;    /* The first includes the second. */
    int proxy_fd;                   /* The proxy's listener, or -1. */
    struct connection *proxy;       /* Where its connections go in this turn, or NULL. */
    int64_t accept_at_ms, last_route, proxied_bytes;
};

/* Takes the frames of channel_data.h from the front of the connection's input. False if there is none. */
bool channels_take_data(struct channels *channels, struct connection *connection);
/* False if it is not a channel's frame. */
bool channels_take_frame(struct channels *channels, struct connection *connection, const json_t *frame);
/* Adds at most one for each channel, and the listener. */
void channels_watch(struct channels *channels, struct connection *proxy, struct watches *watches);
void channels_pump(struct channels *channels, const struct watches *watches, int64_t now_ms);
void channels_drop(struct channels *channels, const struct connection *connection); /* Those of that connection. */
