/* The worker's end of a channel: a byte stream on a link, to or from a TCP socket on the sandbox's loopback. It holds
 * the guest to the windows of common/wire/channel.h, and keeps no bytes itself. Loop thread only. */
#pragma once

#include "worker/sandbox/link.h"

struct channel;

/* None runs inside a call to this module, nor after channel_close(), which any may call. None says that the link has
 * broken: its own hooks do. */
struct channel_hooks {
    void (*opened)(void *arg);
    void (*data)(void *arg, const char *bytes, size_t len); /* Call channel_grant() once they have been passed on. */
    void (*credit)(void *arg, size_t len);                  /* So much more may be written. */
    void (*ended)(void *arg);                               /* No more data will come. Writing may go on. */
    /* The last. ERROR_GONE: nothing accepts connections on the port. ERROR_FULL: the sandbox has no room for another
     * channel. Otherwise the connection broke. The message has none of the guest's words. */
    void (*failed)(void *arg, const struct error *err);
};

/* On a ready observer link, which must outlive the channel. Borrows hooks. */
struct channel *channel_open(struct link *link, int port, const struct channel_hooks *hooks, void *arg);
/* One that the guest has opened, so `opened` never runs. */
struct channel *channel_accept(struct link *link, int64_t route, const struct channel_hooks *hooks, void *arg);
void channel_tell(const struct channel *channel, const char *type, json_t *fields); /* Takes fields, or NULL. */
/* These two return false, and do nothing, if the channel is not open or len is more than its window allows. */
bool channel_write(struct channel *channel, const void *bytes, size_t len);
bool channel_grant(struct channel *channel, size_t len);
void channel_end(struct channel *channel);   /* The server sees the end of its input, after all that was written. */
void channel_close(struct channel *channel); /* Takes channel, or NULL. What the server has not taken is dropped. */
