/* One connection to the proxy: it joins a guest's channel to a server's socket, as its relay decides. Credit goes back
 * to the guest only once the server's socket has taken the bytes, and that socket is read only while the guest has
 * room, so a connection holds little, and one that stalls holds up nothing else. Loop thread only. */
#pragma once

#include "common/base/share.h"
#include "worker/egress/lookup.h"
#include "worker/egress/relay.h"
#include "worker/sandbox/link.h"

/* What the connections of one link to a sandbox share. */
struct connections {
    uv_loop_t *loop;
    const struct settings *settings;
    struct link *link;
    struct relay_rules rules;
    struct lookups *lookups;
    uint64_t number;       /* New for each link. */
    struct share sockets;  /* Of the worker's limit. */
    int64_t spent_bytes;   /* In both directions, over the sandbox's life. */
    uint64_t *total_bytes; /* The worker's counter. */
    /* `outcome` is reached, refused or failed. The reason is NULL for the first, and may be for the operator alone. */
    void (*report)(struct connections *all, const char *outcome, const char *host, const char *reason);

    struct connection *first;
    size_t count;
};

void connections_accept(struct connections *all, int64_t route); /* Of a channel that the guest has opened. */
void connections_close(struct connections *all);                 /* Ends them all. */
