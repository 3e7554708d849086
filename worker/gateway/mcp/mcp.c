#include "worker/gateway/mcp/mcp.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "worker/gateway/mcp/content.h"
#include "worker/gateway/mcp/reply.h"
#include "worker/gateway/mcp/tools.h"
#include "worker/gateway/scope.h"

#define META "io.modelcontextprotocol/"
#define CACHE_MS 3600000
#define LAST_REVISION_WITH_BATCHES "2025-03-26"

static const char *const revisions[] = {MCP_REVISION, "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"};

static const char instructions[] =
    "Runs code and commands in an isolated sandbox. Variables, files, processes and installed packages last from call "
    "to call within a session_id. Print what you need to see; plots come back as images.";

struct mcp_call {
    struct mcp *mcp;
    struct mcp_reply *reply; /* Valid at least until this call's response has been added to it. */
    json_t *request;         /* Its id and _meta, without the arguments. */
    json_t *job;             /* Only what the answer needs of it. */
    json_t *result;          /* While its images are being fetched. */
    json_t *image;           /* The artifact that is being fetched. */
    struct submission *submission;
    struct store_download *download;
    struct mcp_call *prev, *next;
};

static json_t *meta_of(const json_t *message) {
    return value_get(value_get(message, "params"), "_meta");
}

const char *mcp_stated_revision(const json_t *message) {
    return value_get_text(meta_of(message), META "protocolVersion");
}

bool mcp_speaks(const char *revision) {
    for (size_t i = 0; i < COUNT_OF(revisions); i++)
        if (strcmp(revisions[i], revision) == 0)
            return true;
    return false;
}

static json_t *list_revisions(void) {
    json_t *list = must(json_array());
    for (size_t i = 0; i < COUNT_OF(revisions); i++)
        json_array_append_new(list, json_string(revisions[i]));
    return list;
}

static bool is_id(const json_t *id) {
    return value_is_text(id) || json_is_integer(id);
}

json_t *mcp_error(const json_t *message, enum mcp_error code, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    json_t *id = value_get(message, "id");
    return value_pack("{sssO?s{siso}}", "jsonrpc", "2.0", "id", is_id(id) ? id : NULL, "error", "code", code, "message",
                      value_text(text, strlen(text)));
}

json_t *mcp_unsupported(const json_t *message, const char *revision) {
    json_t *response = mcp_error(message, MCP_UNSUPPORTED_REVISION, "Unsupported protocol version");
    json_object_set_new(
        value_get(response, "error"), "data",
        value_pack("{soso}", "supported", list_revisions(), "requested", value_text(revision, strnlen(revision, 64))));
    return response;
}

static json_t *server_info(void) {
    return value_pack("{ssss}", "name", "sandfleet", "version", SANDFLEET_VERSION);
}

/* Takes the result. */
static json_t *response_to(const json_t *request, json_t *result) {
    if (mcp_stated_revision(request))
        json_object_update_new(
            result, value_pack("{sss{so}}", "resultType", "complete", "_meta", META "serverInfo", server_info()));
    return value_pack("{sssOso}", "jsonrpc", "2.0", "id", value_get(request, "id"), "result", result);
}

static json_t *cacheable(const json_t *request, json_t *result) {
    if (mcp_stated_revision(request))
        json_object_update_new(result, value_pack("{siss}", "ttlMs", CACHE_MS, "cacheScope", "public"));
    return response_to(request, result);
}

/* Takes the result, which is NULL for a call that gets no response. A job that is still being followed is cancelled. */
static void call_end(struct mcp_call *call, json_t *result) {
    DL_DELETE(call->mcp->calls, call);
    submission_cancel(&call->submission);
    if (call->download)
        store_download_close(call->download);
    mcp_reply_add(call->reply, result ? response_to(call->request, result) : NULL);
    json_decref(call->request);
    json_decref(call->job);
    json_decref(call->result);
    free(call);
}

static chunk_fn on_image;

static void fetch_images(struct mcp_call *call) {
    if (!mcp_reply_is_awaited(call->reply) || !(call->image = mcp_content_missing_image(call->result))) {
        call_end(call, mcp_content_of(call->job, call->result));
        return;
    }
    const struct identity *identity = call->reply->peer.identity;
    scoped_text char *uri = must(scope_verify_uri(identity, value_get_text(call->image, "uri")));
    call->download = store_download_open(call->mcp->dispatcher->store, identity->namespace, uri, 0);
    store_download_next(call->download, MCP_IMAGES_MAX_BYTES, on_image, call);
}

static void on_image(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct mcp_call *call = arg;
    if (err)
        json_object_del(call->image, "uri");
    else
        json_object_set_new(call->image, "data", value_binary(chunk->bytes, chunk->len));
    store_download_close(call->download);
    call->download = NULL;
    fetch_images(call);
}

static json_t *progress_token(const struct mcp_call *call) {
    json_t *token = value_get(meta_of(call->request), "progressToken");
    return call->reply->peer.takes_progress && is_id(token) ? token : NULL;
}

static void report_progress(struct mcp_call *call, const json_t *event) {
    json_int_t seq = value_get_int(event, "seq", 0);
    if (!progress_token(call) || seq <= value_get_int(call->job, "seq", -1))
        return;
    json_object_set_new(call->job, "seq", json_integer(seq));
    scoped_json json_t *text = value_has_text(event, "type", "pulling") ? json_string("The image is being pulled.")
                                                                        : json_incref(value_get(event, "text"));
    scoped_json json_t *message =
        value_pack("{sssss{sOsIsO*}}", "jsonrpc", "2.0", "method", "notifications/progress", "params", "progressToken",
                   progress_token(call), "progress", seq, "message", text);
    mcp_reply_notify(call->reply, message);
}

static void on_update(void *arg, const struct job_update *update) {
    struct mcp_call *call = arg;
    if (update->error) {
        call_end(call, mcp_content_of_error(update->error));
    } else if (update->reply && update->reply->is_result) {
        call->result = json_incref(update->reply->body);
        fetch_images(call);
    } else if (update->reply) {
        report_progress(call, update->reply->body);
    }
}

/* NULL if the answer is on its way. */
static json_t *call_tool(struct mcp_reply *reply, json_t *request) {
    struct mcp *mcp = reply->mcp;
    const struct mcp_peer *peer = &reply->peer;
    json_t *params = value_get(request, "params"), *arguments = value_get(params, "arguments");
    const char *name = value_get_text(params, "name");
    if (!name || (arguments && !json_is_object(arguments)))
        return mcp_error(request, MCP_INVALID_PARAMS, "tools/call takes a name and an object of arguments");
    struct error err;
    scoped_json json_t *job = mcp_tools_job(name, arguments, peer->default_session, &err);
    if (!job && err.kind == ERROR_GONE)
        return mcp_error(request, MCP_INVALID_PARAMS, "%s", err.message);
    if (!job) /* A tool's error, so that the model sees it. */
        return response_to(request,
                           mcp_content_of_error(&(struct dispatch_error){400, "InvalidArguments", err.message}));
    struct mcp_call *call = memory_zeroed(sizeof *call);
    *call = (struct mcp_call){
        .mcp = mcp,
        .reply = reply,
        .request = value_pack("{sOs{sO*}}", "id", value_get(request, "id"), "params", "_meta", meta_of(request)),
        .job = value_pack("{sssO*sO*}", "tool", name, "offset", value_get(job, "offset"), "length",
                          value_get(job, "length"))};
    DL_APPEND(mcp->calls, call);
    if (progress_token(call) && (value_has_text(job, "op", "execute") || value_has_text(job, "op", "command")))
        json_object_set_new(job, "stream", json_true());
    dispatcher_submit(mcp->dispatcher, peer->identity, peer->trace, job, ENCODING_MSGPACK, &call->submission, on_update,
                      call);
    return NULL;
}

static bool is_same_client(const struct mcp_peer *a, const struct mcp_peer *b) {
    return a->identity == b->identity && a->channel && b->channel && strcmp(a->channel, b->channel) == 0;
}

static void cancel(struct mcp *mcp, const struct mcp_peer *peer, const json_t *id) {
    struct mcp_call *call = mcp->calls;
    while (call && !(is_same_client(&call->reply->peer, peer) && json_equal(value_get(call->request, "id"), id)))
        call = call->next;
    if (call)
        call_end(call, NULL);
}

void mcp_disconnect(struct mcp *mcp, const void *arg) {
    struct mcp_call *call, *next;
    DL_FOREACH_SAFE (mcp->calls, call, next) {
        if (call->reply->peer.arg != arg)
            continue;
        mcp_reply_disconnect(call->reply);
        const char *revision = mcp_stated_revision(call->request);
        if (revision && strcmp(revision, MCP_REVISION) == 0)
            call_end(call, NULL);
    }
}

void mcp_abandon_disconnected(struct mcp *mcp) {
    struct mcp_call *call, *next;
    DL_FOREACH_SAFE (mcp->calls, call, next) {
        if (mcp_reply_is_awaited(call->reply))
            continue;
        submission_abandon(&call->submission);
        call_end(call, NULL);
    }
}

void mcp_cancel_all(struct mcp *mcp) {
    struct mcp_call *call, *next;
    DL_FOREACH_SAFE (mcp->calls, call, next) {
        mcp_reply_disconnect(call->reply);
        call_end(call, NULL);
    }
}

const char *mcp_agreed_revision(const json_t *initialize) {
    for (size_t i = 1; i < COUNT_OF(revisions); i++) /* Skip the current revision, which has no `initialize`. */
        if (value_has_text(value_get(initialize, "params"), "protocolVersion", revisions[i]))
            return revisions[i];
    return revisions[1];
}

static json_t *initialize(const json_t *request) {
    return response_to(request,
                       value_pack("{sss{s{}}soss}", "protocolVersion", mcp_agreed_revision(request), "capabilities",
                                  "tools", "serverInfo", server_info(), "instructions", instructions));
}

static json_t *answer(struct mcp_reply *reply, json_t *request) {
    const char *revision = mcp_stated_revision(request);
    if (reply->responses && (revision || value_has_text(request, "method", "initialize")))
        return mcp_error(request, MCP_INVALID_REQUEST, "%s cannot be part of a batch",
                         revision ? "a request that states its revision" : "initialize");
    if (revision && !mcp_speaks(revision))
        return mcp_unsupported(request, revision);
    if (revision && !json_is_object(value_get(meta_of(request), META "clientCapabilities")))
        return mcp_error(request, MCP_INVALID_PARAMS, "_meta lacks " META "clientCapabilities");
    if (value_has_text(request, "method", "tools/call"))
        return call_tool(reply, request);
    if (value_has_text(request, "method", "tools/list"))
        return cacheable(request, value_pack("{so}", "tools", mcp_tools_list()));
    if (revision && value_has_text(request, "method", "server/discover"))
        return cacheable(request, value_pack("{sos{s{}}ss}", "supportedVersions", list_revisions(), "capabilities",
                                             "tools", "instructions", instructions));
    if (!revision && value_has_text(request, "method", "initialize"))
        return initialize(request);
    if (!revision && value_has_text(request, "method", "ping"))
        return response_to(request, must(json_object()));
    return mcp_error(request, MCP_METHOD_NOT_FOUND, "Method not found: %.100s", value_get_text(request, "method"));
}

/* Adds to the reply exactly once, now or when the message's tool call ends. */
static void receive_one(struct mcp_reply *reply, json_t *message) {
    const json_t *id = json_object_get(message, "id"), *params = json_object_get(message, "params");
    bool is_response =
        !json_object_get(message, "method") && (value_get(message, "result") || value_get(message, "error"));
    json_t *response = NULL;
    if (!value_has_text(message, "jsonrpc", "2.0") ||
        (!is_response &&
         (!value_get_text(message, "method") || (id && !is_id(id)) || (params && !json_is_object(params)))))
        response = mcp_error(message, MCP_INVALID_REQUEST, "expected one JSON-RPC 2.0 request or notification");
    else if (!id && value_has_text(message, "method", "notifications/cancelled"))
        cancel(reply->mcp, &reply->peer, value_get(params, "requestId"));
    else if (id && !is_response && !(response = answer(reply, message)))
        return;
    mcp_reply_add(reply, response);
}

/* The error for a batch that is refused whole, or NULL. Revisions are dates, so they compare as text. */
static json_t *check_batch(const struct mcp_peer *peer, const json_t *batch) {
    if (peer->revision && strcmp(peer->revision, LAST_REVISION_WITH_BATCHES) > 0)
        return mcp_error(NULL, MCP_INVALID_REQUEST, "the revision %s has no batches", peer->revision);
    if (!json_array_size(batch) || json_array_size(batch) > MCP_BATCH_MAX_MESSAGES)
        return mcp_error(NULL, MCP_INVALID_REQUEST, "a batch must have 1 to %d messages", MCP_BATCH_MAX_MESSAGES);
    return NULL;
}

void mcp_receive(struct mcp *mcp, const struct mcp_peer *peer, json_t *message) {
    bool is_batch = json_is_array(message);
    scoped_json json_t *refusal = is_batch ? check_batch(peer, message) : NULL;
    if (refusal) {
        peer->send(peer->arg, refusal, true);
        return;
    }
    size_t count = is_batch ? json_array_size(message) : 1;
    struct mcp_reply *reply = mcp_reply_open(mcp, peer, is_batch, count);
    for (size_t i = 0; i < count; i++)
        receive_one(reply, is_batch ? json_array_get(message, i) : message);
}
