#include "worker/gateway/mcp/reply.h"

#include <assert.h>

#include "common/base/memory.h"

#define BATCHED_MAX_BYTES (32 * MIB) /* Of the responses that wait for the rest of their batches, over all peers. */

struct mcp_reply *mcp_reply_open(struct mcp *mcp, const struct mcp_peer *peer, bool is_batch, size_t count) {
    assert(peer->send && (is_batch ? count > 0 : count == 1));
    struct mcp_reply *reply = memory_zeroed(sizeof *reply);
    *reply = (struct mcp_reply){mcp, *peer, .awaited = count, .responses = is_batch ? must(json_array()) : NULL};
    text_replace(&reply->channel, peer->channel);
    reply->peer.channel = reply->channel;
    return reply;
}

bool mcp_reply_is_awaited(const struct mcp_reply *reply) {
    return reply->peer.send != NULL;
}

static void drop_responses(struct mcp_reply *reply) {
    assert(reply->mcp->batched_bytes >= reply->response_bytes);
    reply->mcp->batched_bytes -= reply->response_bytes;
    reply->response_bytes = 0;
    json_array_clear(reply->responses);
}

static void keep_response(struct mcp_reply *reply, json_t *response) {
    scoped_buffer struct buffer encoded = {0};
    codec_encode(ENCODING_JSON, response, &encoded);
    if (reply->mcp->batched_bytes + encoded.len > BATCHED_MAX_BYTES) {
        json_array_append_new(reply->responses,
                              mcp_error(response, MCP_INTERNAL_ERROR,
                                        "the request has been carried out, but its response was dropped: batches "
                                        "under way hold %zu MiB of responses, which is the limit",
                                        BATCHED_MAX_BYTES / MIB));
        return;
    }
    reply->mcp->batched_bytes += encoded.len;
    reply->response_bytes += encoded.len;
    json_array_append(reply->responses, response);
}

void mcp_reply_add(struct mcp_reply *reply, json_t *response) {
    scoped_json json_t *taken = response;
    assert(reply->awaited > 0);
    if (taken && reply->responses && mcp_reply_is_awaited(reply))
        keep_response(reply, taken);
    if (--reply->awaited)
        return;
    /* JSON-RPC forbids an empty array: a batch of notifications gets nothing. */
    const json_t *message = !reply->responses ? taken : json_array_size(reply->responses) ? reply->responses : NULL;
    if (mcp_reply_is_awaited(reply))
        reply->peer.send(reply->peer.arg, message, true);
    drop_responses(reply);
    json_decref(reply->responses);
    free(reply->channel);
    free(reply);
}

void mcp_reply_notify(const struct mcp_reply *reply, const json_t *notification) {
    if (mcp_reply_is_awaited(reply))
        reply->peer.send(reply->peer.arg, notification, false);
}

void mcp_reply_disconnect(struct mcp_reply *reply) {
    reply->peer.send = NULL;
    reply->peer.arg = NULL;
    drop_responses(reply);
}
