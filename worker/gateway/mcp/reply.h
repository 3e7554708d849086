/* What the MCP server owes a peer for one thing that it sent: the response to a single message, or an array of the
 * responses to a batch. mcp.c hands in each response as it becomes ready, and the reply goes out with the last one. A
 * reply can outlive its peer's connection, and then sends nothing. Loop thread only. */
#pragma once

#include "worker/gateway/mcp/mcp.h"

struct mcp_reply {
    struct mcp *mcp;
    struct mcp_peer peer; /* Its `send` and `arg` are NULL once it has disconnected. */
    char *channel;        /* The copy that peer.channel points to. */
    size_t awaited;       /* Calls of mcp_reply_add() that are still to come. */
    json_t *responses;    /* Of a batch so far. NULL for a single message. */
    size_t response_bytes;
};

/* Copies the peer. The reply frees itself in the last of `count` calls of mcp_reply_add(). */
struct mcp_reply *mcp_reply_open(struct mcp *mcp, const struct mcp_peer *peer, bool is_batch, size_t count);
void mcp_reply_add(struct mcp_reply *reply, json_t *response); /* Takes it. NULL for a message that gets none. */
void mcp_reply_notify(const struct mcp_reply *reply, const json_t *notification);
void mcp_reply_disconnect(struct mcp_reply *reply);
bool mcp_reply_is_awaited(const struct mcp_reply *reply); /* Whether its peer is still connected. */
