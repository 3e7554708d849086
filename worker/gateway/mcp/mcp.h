/* The Model Context Protocol server, apart from its transports: http.c here, and stdio in `sandfleet mcp`. It
 * answers JSON-RPC messages and turns tool calls into jobs. It remembers nothing but the calls under way, so it
 * serves both the revisions that begin with `initialize` and those in which every request states its revision. Loop
 * thread only. */
#pragma once

#include "worker/gateway/dispatcher.h"

#define MCP_REVISION "2026-07-28"
#define MCP_MESSAGE_MAX_BYTES 2097152 /* Also of a whole batch. */
#define MCP_BATCH_MAX_MESSAGES 100

enum mcp_error {
    MCP_PARSE_ERROR = -32700,
    MCP_INVALID_REQUEST = -32600,
    MCP_METHOD_NOT_FOUND = -32601,
    MCP_INVALID_PARAMS = -32602,
    MCP_INTERNAL_ERROR = -32603,
    MCP_HEADER_MISMATCH = -32020,
    MCP_UNSUPPORTED_REVISION = -32022,
};

/* The transport sets the dispatcher, and leaves the rest zero. */
struct mcp {
    struct dispatcher *dispatcher;
    struct mcp_call *calls;
    size_t batched_bytes; /* Of the responses that wait for the rest of their batches. */
};

struct mcp_peer {
    const struct identity *identity;
    const char *channel; /* Within which a request's id is unique. Without one, no notification can cancel it. */
    const char *default_session;
    const char *trace;    /* A traceparent for its jobs, or NULL. Read only during mcp_receive(). */
    const char *revision; /* The one in use, or NULL if that is not known. Likewise. */
    bool takes_progress;
    /* Lends any notifications, and then once, with `last`, the response, a batch's array of them, or NULL. */
    void (*send)(void *arg, const json_t *message, bool last);
    void *arg;
};

/* Takes one message or a batch, and copies the peer. Its identity must outlive the server. Its arg must last until its
 * last message, which may come before this returns, or until mcp_disconnect(). */
void mcp_receive(struct mcp *mcp, const struct mcp_peer *peer, json_t *message);
/* The peer with that arg has gone, and is sent nothing more. In the current revision, that cancels its call. In the
 * earlier ones its calls go on, and a notification can still cancel them. */
void mcp_disconnect(struct mcp *mcp, const void *arg);
/* Each is for a server that is stopping. */
void mcp_abandon_disconnected(struct mcp *mcp); /* Stops following the calls that nobody awaits. Their jobs go on. */
void mcp_cancel_all(struct mcp *mcp);           /* Cancels every call, and answers none. */

const char *mcp_stated_revision(const json_t *message);    /* NULL in the revisions that have `initialize`. */
const char *mcp_agreed_revision(const json_t *initialize); /* The one that answers that request. A constant. */
bool mcp_speaks(const char *revision);
/* Each is a response to `message`, which may be NULL. */
PRINTF(3) json_t *mcp_error(const json_t *message, enum mcp_error code, const char *format, ...);
json_t *mcp_unsupported(const json_t *message, const char *revision);
