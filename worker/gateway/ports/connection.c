#include "worker/gateway/ports/connection.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/http/duplex.h"
#include "common/net/http/http1.h"
#include "common/net/tunnel.h"
#include "common/wire/channel.h"
#include "worker/gateway/scope.h"

#define MAX_WORKERS 4 /* The most that one connection tries. */
#define DIAL_MS 8000  /* For a worker to prove that it has the ticket. */

struct port_connection {
    struct dispatcher *dispatcher;
    const struct identity *identity;
    char *session;
    int port;
    json_t *tried;      /* The workers' ids. The last is the present one. */
    struct error fault; /* Of the last that failed. */

    /* Of the present attempt. */
    char ticket[TICKET_ID_DIGITS + 1], key[TICKET_KEY_DIGITS + 1];
    char *address;
    struct view_query *query;
    struct duplex *duplex;
    struct http1 upgrade;
    struct tunnel *tunnel;
    uv_timer_t timer;

    bool open;
    struct buffer unsent;
    size_t credit, received; /* `received` counts bytes for which the worker has yet to get credit back. */
    const struct port_connection_hooks *hooks;
    void *arg;
};

static void stop_attempt(struct port_connection *connection) {
    view_abandon(connection->query);
    tunnel_close(connection->tunnel);
    duplex_close(connection->duplex);
    http1_free(&connection->upgrade);
    uv_timer_stop(&connection->timer);
    connection->query = NULL;
    connection->tunnel = NULL;
    connection->duplex = NULL;
    connection->open = false;
}

static void fail(struct port_connection *connection, int status, const char *name, const char *message) {
    stop_attempt(connection);
    connection->hooks->ended(connection->arg, &(struct dispatch_error){status, name, message});
}

static void fail_for_worker(struct port_connection *connection) {
    scoped_text char *message = text_format("no worker could reach the sandbox: %s", connection->fault.message);
    fail(connection, 503, "WorkerUnreachable", message);
}

static void ask_for_ticket(struct port_connection *connection);

/* The detail may name addresses, so only the log has it. */
static void give_up_worker(struct port_connection *connection, const char *reason, const char *detail) {
    log_warn("forward_failed", "{sOssso}", "worker",
             json_array_get(connection->tried, json_array_size(connection->tried) - 1), "address", connection->address,
             "error", value_text(detail, strlen(detail)));
    error_set(&connection->fault, ERROR_TRANSIENT, "%s", reason);
    if (connection->open) {
        fail(connection, 502, "ConnectionLost", "the connection to the worker broke; the server may have the request");
    } else if (json_array_size(connection->tried) == MAX_WORKERS) {
        fail_for_worker(connection);
    } else {
        stop_attempt(connection);
        ask_for_ticket(connection);
    }
}

static void on_broken(void *arg, const struct error *err) {
    give_up_worker(arg, "the worker does not answer at its --advertise address", err->message);
}

static void on_dial_timeout(uv_timer_t *timer) {
    on_broken(timer->data, &(struct error){ERROR_TRANSIENT, "no answer in time"});
}

static void send_unsent(struct port_connection *connection) {
    size_t len = connection->open ? MIN(connection->credit, connection->unsent.len) : 0;
    if (!len)
        return;
    tunnel_send(connection->tunnel,
                value_pack("{ssso}", "type", "data", "data", value_binary(connection->unsent.data, len)));
    connection->credit -= len;
    buffer_consume(&connection->unsent, len);
    if (!connection->unsent.len)
        buffer_free(&connection->unsent);
}

static void take_credit(struct port_connection *connection, size_t len) {
    bool waiting = connection->unsent.len;
    connection->credit += len;
    send_unsent(connection);
    if (waiting && !connection->unsent.len)
        connection->hooks->drained(connection->arg);
}

static void take_failure(struct port_connection *connection, const json_t *frame) {
    static const struct dispatch_error final[] = {{502, "PortClosed", NULL},
                                                  {429, "TooManyRequests", NULL},
                                                  {410, "SessionLost", NULL},
                                                  {409, "SandboxTooOld", NULL}};
    const char *message = value_get_text(frame, "message");
    message = message ? message : "";
    size_t i = 0;
    while (i < COUNT_OF(final) && !value_has_text(frame, "name", final[i].name))
        i++;
    if (connection->open)
        fail(connection, 502, "ConnectionLost", message);
    else if (i < COUNT_OF(final))
        fail(connection, final[i].status, final[i].name, message);
    else
        give_up_worker(connection, message, message);
}

static void on_frame(void *arg, const json_t *frame) {
    struct port_connection *connection = arg;
    size_t len;
    const char *bytes = value_bytes(value_get(frame, "data"), &len);
    uint64_t credit = (uint64_t)value_get_int(frame, "bytes", 0);
    if (value_has_text(frame, "type", "failed")) {
        take_failure(connection, frame);
    } else if (!connection->open && value_has_text(frame, "type", "opened")) {
        connection->open = true;
        take_credit(connection, CHANNEL_DOWN_WINDOW_BYTES);
    } else if (!connection->open || len > CHANNEL_UP_WINDOW_BYTES - connection->received ||
               credit > CHANNEL_DOWN_WINDOW_BYTES - connection->credit) {
        on_broken(connection, &(struct error){ERROR_INVALID, "it broke the protocol of tunnels"});
    } else if (value_has_text(frame, "type", "data")) {
        connection->received += len;
        connection->hooks->data(connection->arg, bytes, len);
    } else if (value_has_text(frame, "type", "credit")) {
        take_credit(connection, credit);
    } else if (value_has_text(frame, "type", "end")) {
        stop_attempt(connection);
        connection->hooks->ended(connection->arg, NULL);
    }
}

static void on_secured(void *arg) {
    uv_timer_stop(&((struct port_connection *)arg)->timer);
}

static void on_encrypted(void *arg, const char *bytes, size_t len) {
    duplex_write(((struct port_connection *)arg)->duplex, bytes, len);
}

static void on_bytes(void *arg, const char *bytes, size_t len) {
    static const struct tunnel_hooks hooks = {on_encrypted, on_secured, on_frame, on_broken};
    struct port_connection *connection = arg;
    struct piece input = {bytes, len}, body;
    if (!connection->tunnel) {
        struct error err;
        enum http1_event event = http1_read(&connection->upgrade, &input, &body, &err);
        if (event == HTTP1_WANTS_MORE)
            return;
        if (event != HTTP1_HEAD || connection->upgrade.status != 101) {
            scoped_text char *detail = text_format("it answered with the status %d", connection->upgrade.status);
            give_up_worker(connection, "the worker did not take the connection", detail);
            return;
        }
        connection->tunnel = tunnel_open(connection->dispatcher->loop, false, connection->key, &hooks, connection);
    }
    tunnel_receive(connection->tunnel, input.data, input.len);
}

static void dial(struct port_connection *connection, const json_t *worker) {
    static const struct duplex_hooks hooks = {.data = on_bytes, .ended = on_broken};
    json_array_append(connection->tried, value_get(worker, "id"));
    text_replace(&connection->address, value_get_text(worker, "address"));
    scoped_text char *url = text_format("http://%s/", connection->address);
    scoped_text char *request = text_format("GET " TUNNEL_PATH "%s/%s HTTP/1.1\r\nHost: worker\r\n"
                                            "Connection: Upgrade\r\nUpgrade: " TUNNEL_PROTOCOL "\r\n\r\n",
                                            connection->identity->namespace, connection->ticket);
    connection->duplex =
        duplex_dial(connection->dispatcher->loop, url, &(struct http_route){.no_proxy = true}, &hooks, connection);
    duplex_write(connection->duplex, request, strlen(request));
    uv_timer_start(&connection->timer, on_dial_timeout, DIAL_MS, 0);
}

static void on_ticket(void *arg, json_t *answer, const struct error *err) {
    struct port_connection *connection = arg;
    const json_t *worker = value_get(answer, "worker");
    connection->query = NULL;
    if (err)
        fail(connection, 503, "RedisUnavailable", err->message);
    else if (value_get_text(worker, "id") && value_get_text(worker, "address"))
        dial(connection, worker);
    else if (value_has_text(answer, "state", "absent"))
        fail(connection, 404, "SessionUnknown", "there is no such session");
    else if (value_has_text(answer, "state", "lost"))
        fail(connection, 410, "SessionLost", "the session has lost its sandbox");
    else if (value_has_text(answer, "state", "suspended"))
        fail(connection, 409, "SessionSuspended",
             "the session is suspended, so nothing runs in it. Any job resumes it; then start the server again");
    else if (connection->fault.kind)
        fail_for_worker(connection);
    else if (value_get_flag(answer, "unaddressed"))
        fail(connection, 503, "NoWorkerAddress",
             "no worker that reaches the sandbox has an address: start the workers with --listen");
    else
        fail(connection, 503, "NoWorker", "no live worker reaches the sandbox");
}

static void ask_for_ticket(struct port_connection *connection) {
    random_hex(connection->ticket, TICKET_ID_DIGITS);
    random_hex(connection->key, TICKET_KEY_DIGITS);
    json_t *wanted =
        value_pack("{sssssisssssO}", "name", connection->session, "user", connection->identity->user, "port",
                   connection->port, "ticket", connection->ticket, "key", connection->key, "tried", connection->tried);
    connection->query =
        view_ticket(connection->dispatcher->view, connection->identity->namespace, wanted, on_ticket, connection);
}

struct port_connection *port_connection_open(struct dispatcher *dispatcher, const struct identity *identity,
                                             const char *session, int port, const struct port_connection_hooks *hooks,
                                             void *arg) {
    struct port_connection *connection = memory_zeroed(sizeof *connection);
    *connection = (struct port_connection){.dispatcher = dispatcher,
                                           .identity = identity,
                                           .session = scope_session(identity, session),
                                           .port = port,
                                           .tried = must(json_array()),
                                           .hooks = hooks,
                                           .arg = arg};
    uv_timer_init(dispatcher->loop, &connection->timer);
    connection->timer.data = connection;
    ask_for_ticket(connection);
    return connection;
}

bool port_connection_write(struct port_connection *connection, const void *bytes, size_t len) {
    buffer_append(&connection->unsent, bytes, len);
    send_unsent(connection);
    return !connection->unsent.len;
}

void port_connection_end(struct port_connection *connection) {
    if (connection->open)
        tunnel_send(connection->tunnel, value_pack("{ss}", "type", "end"));
}

void port_connection_resume(struct port_connection *connection) {
    if (connection->open && connection->received)
        tunnel_send(connection->tunnel,
                    value_pack("{sssI}", "type", "credit", "bytes", (json_int_t)connection->received));
    connection->received = 0;
}

static void on_closed(uv_handle_t *timer) {
    struct port_connection *connection = timer->data;
    json_decref(connection->tried);
    buffer_free(&connection->unsent);
    free(connection->session);
    free(connection->address);
    free(connection);
}

void port_connection_close(struct port_connection *connection) {
    if (!connection)
        return;
    stop_attempt(connection);
    uv_close((uv_handle_t *)&connection->timer, on_closed);
}
