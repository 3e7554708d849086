/* `sandfleet mcp` is the stdio transport of the MCP server in worker/gateway/mcp. It reads one message from each
 * line of stdin, and writes one to each line of stdout. */
#include "worker/gateway/mcp/mcp.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded.h"

#define READ_BYTES (64 * KIB)
#define TICK_MS 20
#define CANCEL_WAIT_MS 1500

static int64_t wait_ms;
static const struct setting flags[] = {CALLER_WAIT_FLAG_OF(0, "15s")};

struct server {
    struct mcp mcp;
    struct identity identity;
    struct mcp_peer peer;
    char session[24];
    uv_poll_t input;
    bool pollable, reading, too_long, output_closed;
    uv_timer_t tick;
    struct buffer line;
    int64_t stop_by_ms; /* 0 unless it was told to stop. */
};

static void on_tick(uv_timer_t *tick);

static void stop_reading(struct server *server) {
    if (server->reading && server->pollable)
        uv_close((uv_handle_t *)&server->input, NULL);
    if (server->reading)
        uv_timer_start(&server->tick, on_tick, 0, TICK_MS);
    server->reading = false;
}

static void stop(void *arg) {
    struct server *server = arg;
    stop_reading(server);
    server->stop_by_ms = server->stop_by_ms ? 1 : clock_steady_ms() + CANCEL_WAIT_MS;
}

static void send_message(void *arg, const json_t *message, bool last) {
    struct server *server = arg;
    if (!message || server->output_closed)
        return;
    scoped_buffer struct buffer line = {0};
    codec_encode(ENCODING_JSON, message, &line);
    buffer_append(&line, "\n", 1);
    server->output_closed = command_write(STDOUT_FILENO, line.data, line.len, &(struct error){0}) < 0;
    if (server->output_closed)
        stop(server);
}

static void take_line(struct server *server) {
    scoped_buffer struct buffer line = server->line;
    bool too_long = server->too_long;
    server->line = (struct buffer){0};
    server->too_long = false;
    if (!too_long && (!line.len || strspn(line.data, " \t\r") == line.len))
        return;
    struct error err;
    error_set(&err, ERROR_INVALID, "the message is larger than the limit of %d bytes", MCP_MESSAGE_MAX_BYTES);
    scoped_json json_t *message = too_long ? NULL : codec_decode(ENCODING_JSON, line.data, line.len, &err);
    if (value_has_text(message, "method", "initialize"))
        server->peer.revision = mcp_agreed_revision(message);
    if (message) {
        mcp_receive(&server->mcp, &server->peer, message);
        return;
    }
    /* Recover the request's id for the error if possible. Without it, the client would wait for ever. */
    scoped_json json_t *remains = codec_salvage(ENCODING_JSON, line.data, line.len, (const char *const[]){"id", NULL});
    scoped_json json_t *refusal = mcp_error(remains, MCP_PARSE_ERROR, "%s", err.message);
    send_message(server, refusal, true);
}

static void read_input(struct server *server) {
    char bytes[READ_BYTES];
    ssize_t count = read(STDIN_FILENO, bytes, sizeof bytes);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (count <= 0) {
        take_line(server);
        stop_reading(server);
        return;
    }
    for (const char *at = bytes, *end = bytes + count; at < end && server->reading;) {
        const char *stop_at = memchr(at, '\n', (size_t)(end - at));
        size_t len = (size_t)((stop_at ? stop_at : end) - at);
        server->too_long |= server->line.len + len > MCP_MESSAGE_MAX_BYTES;
        if (!server->too_long)
            buffer_append(&server->line, at, len);
        if (stop_at)
            take_line(server);
        at += len + (stop_at != NULL);
    }
}

static void on_readable(uv_poll_t *input, int status, int events) {
    read_input(input->data);
    if (status < 0)
        stop_reading(input->data);
}

/* At the end of the input, calls under way are still answered. A client that wants no answers sends a signal next. */
static void on_tick(uv_timer_t *tick) {
    struct server *server = tick->data;
    if (server->reading) { /* A file, which cannot be polled. */
        read_input(server);
        return;
    }
    if (server->stop_by_ms)
        mcp_cancel_all(&server->mcp);
    if (server->mcp.calls ||
        (server->mcp.dispatcher->submissions && (!server->stop_by_ms || clock_steady_ms() < server->stop_by_ms)))
        return;
    dispatcher_close(server->mcp.dispatcher);
    uv_close((uv_handle_t *)tick, NULL);
}

static void start(struct server *server, uv_loop_t *loop) {
    /* The default session gets a random name, because other programs may use the same fleet. */
    memcpy(server->session, "mcp-", 4);
    random_hex(server->session + 4, 16);
    server->peer = (struct mcp_peer){.identity = &server->identity,
                                     .channel = "stdio",
                                     .default_session = server->session,
                                     .takes_progress = true,
                                     .send = send_message,
                                     .arg = server};
    uv_timer_init(loop, &server->tick);
    server->pollable = uv_poll_init(loop, &server->input, STDIN_FILENO) == 0;
    server->tick.data = server->input.data = server;
    server->reading = true;
    if (server->pollable)
        uv_poll_start(&server->input, UV_READABLE, on_readable);
    else
        uv_timer_start(&server->tick, on_tick, 0, 1);
    command_on_stop(loop, stop, server);
}

static int run(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    static struct server server;
    int mode = fcntl(STDIN_FILENO, F_GETFL);
    if (embedded_start(settings, err) < 0)
        return -1;
    (void)snprintf(server.identity.namespace, sizeof server.identity.namespace, "%s", settings->namespaces.items[0]);
    server.mcp.dispatcher = dispatcher_open(loop, settings, wait_ms, err);
    bool started =
        server.mcp.dispatcher && dispatcher_add_namespace(server.mcp.dispatcher, server.identity.namespace, err) == 0;
    if (started)
        start(&server, loop);
    else if (server.mcp.dispatcher)
        dispatcher_close(server.mcp.dispatcher);
    uv_run(loop, UV_RUN_DEFAULT);
    fcntl(STDIN_FILENO, F_SETFL, mode); /* Polling made it non-blocking, and a terminal is shared with the shell. */
    buffer_free(&server.line);
    return started ? 0 : -1;
}

struct subcommand mcp_command = {
    .name = "mcp",
    .brief = "Be an MCP server on stdin and stdout",
    .line = {.command = COMMAND_MCP,
             .usage = "sandfleet mcp [options]",
             .summary = "Gives an MCP client tools that run code in sandboxes: on the fleet at --brokers, or without\n"
                        "them on this machine.",
             .own = flags,
             .own_count = COUNT_OF(flags),
             .own_values = &wait_ms},
    .failure_status = 1,
    .run = run,
};
