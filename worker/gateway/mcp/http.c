/* The route /mcp, which is MCP's Streamable HTTP transport. It checks the headers against the body, passes the
 * message to mcp.c, and sends the answer as JSON or as an event stream. */
#include <string.h>

#include "common/base/base64.h"
#include "common/base/random.h"
#include "worker/gateway/request.h"

#define SESSION_HEADER "Mcp-Session-Id"
#define REVISION_HEADER "MCP-Protocol-Version"

static bool is_current(const struct request *request) {
    const char *revision = exchange_header(request->exchange, REVISION_HEADER);
    return revision && strcmp(revision, MCP_REVISION) == 0;
}

/* In the earlier revisions, 404 would mean that the client's session has ended. */
static int status_of(const struct request *request, const json_t *response) {
    int64_t code = value_get_int(value_get(response, "error"), "code", 0);
    if (code == MCP_METHOD_NOT_FOUND || code == MCP_INVALID_PARAMS)
        return !is_current(request) ? 200 : code == MCP_METHOD_NOT_FOUND ? 404 : 400;
    return code ? 400 : 200;
}

static void send_message(void *arg, const json_t *message, bool last) {
    struct request *request = arg;
    if (!last) {
        if (!exchange_is_behind(request->exchange))
            request_send_event(request, "message", message);
        return;
    }
    request->in_mcp = false;
    uv_timer_stop(&request->timer);
    if (request->streaming) {
        if (message)
            request_send_event(request, "message", message);
        exchange_end(request->exchange, true);
    } else if (message) {
        request_send(request, status_of(request, message), message);
    } else {
        exchange_respond(request->exchange, 202, NULL, "", 0);
    }
}

static bool header_is(const struct request *request, const char *name, const char *expected) {
    const char *value = exchange_header(request->exchange, name);
    if (!value || !expected)
        return false;
    size_t len = strlen(value);
    if (len < 11 || strncmp(value, "=?base64?", 9) != 0 || strcmp(value + len - 2, "?=") != 0)
        return strcmp(value, expected) == 0;
    scoped_buffer struct buffer plain = {0};
    return base64_decode(&plain, value + 9, len - 11) && plain.len == strlen(expected) &&
           (!plain.len || memcmp(plain.data, expected, plain.len) == 0);
}

/* A proxy may have routed by the headers, so they must say what the body does. */
static json_t *check_headers(const struct request *request, const json_t *message) {
    const char *revision = exchange_header(request->exchange, REVISION_HEADER), *wrong = NULL;
    const char *stated = mcp_stated_revision(message), *method = value_get_text(message, "method");
    if (!stated && revision && !mcp_speaks(revision))
        return mcp_unsupported(message, revision);
    if (!method || !value_get(message, "id") || (!stated && !is_current(request)))
        return NULL;
    if (!header_is(request, REVISION_HEADER, stated))
        wrong = REVISION_HEADER;
    else if (!header_is(request, "Mcp-Method", method))
        wrong = "Mcp-Method";
    else if (!strcmp(method, "tools/call") &&
             !header_is(request, "Mcp-Name", value_get_text(value_get(message, "params"), "name")))
        wrong = "Mcp-Name";
    return wrong ? mcp_error(message, MCP_HEADER_MISMATCH, "the header %s is missing, or differs from the body", wrong)
                 : NULL;
}

static void on_body(struct exchange *exchange, const char *bytes, size_t len, bool last) {
    struct request *request = exchange_data(exchange);
    struct error err;
    scoped_json json_t *message = codec_decode(ENCODING_JSON, bytes, len, &err);
    scoped_json json_t *refusal =
        message ? check_headers(request, message) : mcp_error(NULL, MCP_PARSE_ERROR, "%s", err.message);
    if (refusal) {
        request_send(request, 400, refusal);
        return;
    }
    if (value_has_text(message, "method", "initialize")) {
        /* The gateway does not store this session id, so any gateway accepts it. It only keeps different clients'
         * request ids apart. */
        char channel[33];
        random_hex(channel, sizeof channel - 1);
        exchange_add_header(exchange, SESSION_HEADER, channel);
    }
    struct mcp_peer peer = {.identity = request->identity,
                            .channel = exchange_header(exchange, SESSION_HEADER),
                            .default_session = "default",
                            .trace = request->trace,
                            .revision = exchange_header(exchange, REVISION_HEADER),
                            .takes_progress = request_accepts(request, EVENT_STREAM_TYPE),
                            .send = send_message,
                            .arg = request};
    if (peer.takes_progress)
        request_begin_stream_soon(request);
    request->in_mcp = true;
    mcp_receive(&request->gateway->mcp, &peer, message);
}

void route_mcp(struct request *request) {
    exchange_read(request->exchange, MCP_MESSAGE_MAX_BYTES, MCP_MESSAGE_MAX_BYTES + 1, on_body);
}
