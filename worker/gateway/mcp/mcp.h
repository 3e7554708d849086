/* The Model Context Protocol server, apart from its transports: http.c here, and stdio in `sandfleet mcp`. It
 * answers JSON-RPC messages and turns tool calls into jobs. It remembers nothing but the calls under way, so it
 * serves both the revisions that begin with `initialize` and those in which every request states its revision. Loop
 * thread only. */
#pragma once

#include "worker/gateway/dispatcher.h"

#define MCP_REVISION "2026-07-28"
#define MCP_MESSAGE_MAX_BYTES 2097152

enum mcp_error {
    MCP_PARSE_ERROR = -32700,
    MCP_INVALID_REQUEST = -32600,
    MCP_METHOD_NOT_FOUND = -32601,
    MCP_INVALID_PARAMS = -32602,
    MCP_HEADER_MISMATCH = -32020,
    MCP_UNSUPPORTED_REVISION = -32022,
};

/* The transport sets the dispatcher, and leaves the rest zero. */
struct mcp {
    struct dispatcher *dispatcher;
    struct mcp_call *calls;
};

struct mcp_peer {
    const struct identity *identity;
    const char *channel; /* Within which a request's id is unique. Without one, no notification can cancel it. */
    const char *default_session;
    const char *trace; /* A traceparent for its jobs, or NULL. Read only during mcp_receive(). */
    bool takes_progress;
    /* Lends any notifications, and then once, with `last`, the response, or NULL if there is none to send. */
    void (*send)(void *arg, const json_t *message, bool last);
    void *arg;
};

/* Copies the peer, whose identity and arg must last until its last message, which may come before this returns. */
void mcp_receive(struct mcp *mcp, const struct mcp_peer *peer, json_t *message);
void mcp_forget(struct mcp *mcp, const void *arg); /* Cancels that peer's calls, and sends it nothing more. */

const char *mcp_stated_revision(const json_t *message); /* NULL in the revisions that have `initialize`. */
bool mcp_speaks(const char *revision);
/* Each is a response to `message`, which may be NULL. */
PRINTF(3) json_t *mcp_error(const json_t *message, enum mcp_error code, const char *format, ...);
json_t *mcp_unsupported(const json_t *message, const char *revision);
