#include "worker/egress/connection.h"

#include <sys/param.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "common/wire/channel.h"
#include "worker/egress/addresses.h"
#include "worker/egress/outbound.h"
#include "worker/sandbox/channel.h"

#define CONNECT_MS 30000
#define SILENCE_MS 900000
#define CLOSING_SILENCE_MS 30000 /* Once one side has ended. */
/* Passing on each packet of a fast download would cost more than the bytes do. So once a burst is under way, the socket
 * is read only when it holds a batch, until none has come for a moment. */
#define BURST_BYTES (256 * KIB)
#define BATCH_BYTES (128 * KIB)
#define BATCH_WAIT_MS 2

struct connection {
    struct connections *all;
    struct channel *channel;
    struct relay relay;
    struct lookup *lookup;
    struct duplex *server;
    struct buffer unsent; /* Bytes for the client that wait for more credit. */
    size_t credit, ungranted, burst_bytes;
    bool has_socket; /* It counts towards the worker's limit. */
    bool client_ended, ended;
    bool cut; /* The server broke off, so the client gets what came and then a reset. */
    uv_timer_t timer;
    struct connection *prev, *next;
};

static void leave_server(struct connection *connection) {
    lookup_cancel(connection->lookup);
    duplex_close(connection->server);
    if (connection->has_socket)
        share_give_back(&connection->all->sockets, 1);
    connection->lookup = NULL;
    connection->server = NULL;
    connection->has_socket = false;
}

static void free_connection(uv_handle_t *timer) {
    free(timer->data);
}

/* Unless the channel has been ended, the guest resets the client's socket, so what is cut short does not look whole. */
static void close_connection(struct connection *connection) {
    leave_server(connection);
    channel_close(connection->channel);
    relay_free(&connection->relay);
    buffer_free(&connection->unsent);
    DL_DELETE(connection->all->first, connection);
    connection->all->count--;
    uv_close((uv_handle_t *)&connection->timer, free_connection);
}

static void report(struct connection *connection, const char *outcome, const struct host *host, const char *reason) {
    char text[HOST_TEXT_SIZE];
    host_format(text, host);
    connection->all->report(connection->all, outcome, text, reason);
    if (strcmp(outcome, "failed") != 0)
        channel_tell(connection->channel, "channel_host", value_pack("{ss}", outcome, text));
}

static size_t write_to_client(struct connection *connection, const char *bytes, size_t len) {
    len = MIN(len, connection->credit);
    if (len)
        channel_write(connection->channel, bytes, len);
    connection->credit -= len;
    return len;
}

static void to_client(void *arg, const char *bytes, size_t len) {
    struct connection *connection = arg;
    size_t written = connection->unsent.len ? 0 : write_to_client(connection, bytes, len);
    if (written < len)
        buffer_append(&connection->unsent, bytes + written, len - written);
}

static void to_server(void *arg, const char *bytes, size_t len) {
    duplex_write(((struct connection *)arg)->server, bytes, len);
}

static void on_refused(void *arg, const struct host *host, const char *reason) {
    report(arg, "refused", host, reason);
}

static bool is_spent(const struct connections *all) {
    return all->settings->egress.mb && all->spent_bytes >= all->settings->egress.mb * (int64_t)MIB;
}

static void refuse_as_spent(struct connection *connection) {
    relay_refuse(&connection->relay, &connection->relay.destination.host,
                 "this sandbox has used the %lld MB of --egress-mb", (long long)connection->all->settings->egress.mb);
}

/* False if that has closed the connection. */
static bool spend(struct connection *connection, size_t len) {
    struct connections *all = connection->all;
    if (connection->server && is_spent(all)) {
        refuse_as_spent(connection);
        close_connection(connection);
        return false;
    }
    all->spent_bytes += (int64_t)len;
    *all->total_bytes += len;
    return true;
}

static bool is_in_burst(const struct connection *connection) {
    return connection->server && connection->burst_bytes >= BURST_BYTES;
}

static void set_burst(struct connection *connection, size_t bytes) {
    bool was_in_burst = is_in_burst(connection);
    connection->burst_bytes = MIN(bytes, BURST_BYTES);
    if (was_in_burst != is_in_burst(connection))
        duplex_wait_for(connection->server, was_in_burst ? 1 : BATCH_BYTES);
}

static void begin_connecting(struct connection *connection);
static void on_timeout(uv_timer_t *timer);

/* Follows every event, and does what has become due. It may close the connection. */
static void advance(struct connection *connection) {
    struct relay *relay = &connection->relay;
    if (relay->stage == RELAY_CONNECTING && !connection->has_socket)
        begin_connecting(connection);
    if (relay->stage == RELAY_CONNECTING)
        return;
    if (relay->stage == RELAY_OVER) {
        leave_server(connection);
        buffer_free(&relay->held);
    }
    if (connection->ungranted && !relay->held.len && !(connection->server && duplex_unsent_bytes(connection->server))) {
        channel_grant(connection->channel, connection->ungranted);
        connection->ungranted = 0;
    }
    if (connection->server)
        duplex_pause(connection->server, connection->unsent.len || !connection->credit);
    if (connection->client_ended && relay->stage == RELAY_RAW)
        duplex_end(connection->server);
    if (relay->stage == RELAY_OVER && !connection->unsent.len && !connection->ended) {
        channel_tell(connection->channel, "channel_end", value_pack("{sb}", "cut", connection->cut));
        connection->ended = true;
    }
    bool delivered = connection->ended && connection->credit == EGRESS_DOWN_WINDOW_BYTES;
    if ((delivered && connection->cut) || (connection->client_ended && (delivered || relay_needs_client(relay))))
        close_connection(connection);
    else if (is_in_burst(connection))
        uv_timer_start(&connection->timer, on_timeout, BATCH_WAIT_MS, 0);
    else
        uv_timer_start(&connection->timer, on_timeout,
                       connection->client_ended || delivered ? CLOSING_SILENCE_MS : SILENCE_MS, 0);
}

/* `detail` is for the log alone, since it may name an upstream's host or the operator's proxy. */
static void fail_to_connect(struct connection *connection, int status, const char *problem, const char *detail) {
    const struct host *host = &connection->relay.destination.host;
    report(connection, "failed", host, detail);
    relay_fail(&connection->relay, status, "%s:%d %s", host->name, host->port, problem);
}

static void on_timeout(uv_timer_t *timer) {
    struct connection *connection = timer->data;
    if (is_in_burst(connection)) {
        set_burst(connection, 0);
    } else if (connection->relay.stage == RELAY_CONNECTING) {
        fail_to_connect(connection, 504, "was not reached in time", "resolving and connecting took too long");
    } else {
        close_connection(connection);
        return;
    }
    advance(connection);
}

static void on_connected(void *arg) {
    struct connection *connection = arg;
    report(connection, "reached", &connection->relay.destination.host, NULL);
    relay_connected(&connection->relay);
    advance(connection);
}

static void on_server_data(void *arg, const char *bytes, size_t len) {
    struct connection *connection = arg;
    if (!spend(connection, len))
        return;
    set_burst(connection, connection->burst_bytes + len);
    relay_from_server(&connection->relay, bytes, len);
    advance(connection);
}

static void on_server_drained(void *arg) {
    advance(arg);
}

static void on_server_ended(void *arg, const struct error *err) {
    struct connection *connection = arg;
    if (connection->relay.stage == RELAY_CONNECTING)
        fail_to_connect(connection, 502, "could not be reached; the worker's log says why", err->message);
    connection->cut = connection->relay.answered && !duplex_ended_cleanly(connection->server);
    relay_server_ended(&connection->relay);
    advance(connection);
}

static void dial(struct connection *connection, const struct address *addresses, size_t count) {
    static const struct duplex_hooks hooks = {on_server_data, on_server_ended, on_connected, on_server_drained};
    const struct connections *all = connection->all;
    connection->server =
        outbound_dial(all->loop, all->settings, &connection->relay.destination, addresses, count, &hooks, connection);
}

/* The refusal does not give the address, which would let code map the operator's network. */
static void on_looked_up(void *arg, const struct address *addresses, size_t count, const char *problem) {
    struct connection *connection = arg;
    struct address permitted[LOOKUP_MAX_ADDRESSES];
    size_t kept = 0;
    connection->lookup = NULL;
    for (size_t i = 0; i < count; i++)
        if (connection->relay.destination.upstream ||
            address_is_permitted(&addresses[i], connection->all->rules.allowed))
            permitted[kept++] = addresses[i];
    if (kept)
        dial(connection, permitted, kept);
    else if (count)
        relay_refuse(&connection->relay, &connection->relay.destination.host,
                     "its address is not public, and --allowed-hosts does not list that address");
    else
        fail_to_connect(connection, 502, "could not be resolved", problem);
    advance(connection);
}

static void begin_connecting(struct connection *connection) {
    struct connections *all = connection->all;
    const struct destination *destination = &connection->relay.destination;
    if (is_spent(all)) {
        refuse_as_spent(connection);
        return;
    }
    if (!share_has_room(&all->sockets, 1)) {
        fail_to_connect(connection, 429, "must wait: the worker has too many connections",
                        "the sandbox has its share of the worker's connections");
        return;
    }
    share_take(&all->sockets, 1);
    connection->has_socket = true;
    uv_timer_start(&connection->timer, on_timeout, CONNECT_MS, 0);
    const struct host *host = outbound_host_to_resolve(all->settings, destination);
    if (host)
        connection->lookup = lookup_start(all->lookups, all->number, host, on_looked_up, connection);
    else
        dial(connection, NULL, 0);
}

static void on_client_data(void *arg, const char *bytes, size_t len) {
    struct connection *connection = arg;
    if (!spend(connection, len))
        return;
    set_burst(connection, 0); /* Stop batching reads, since the server's answer to these bytes may be short. */
    connection->ungranted += len;
    relay_from_client(&connection->relay, bytes, len);
    advance(connection);
}

static void on_client_credit(void *arg, size_t len) {
    struct connection *connection = arg;
    struct buffer *unsent = &connection->unsent;
    connection->credit += len;
    if (unsent->len)
        buffer_consume(unsent, write_to_client(connection, unsent->data, unsent->len));
    if (!unsent->len)
        buffer_free(unsent);
    advance(connection);
}

static void on_client_ended(void *arg) {
    struct connection *connection = arg;
    connection->client_ended = true;
    advance(connection);
}

static void on_client_failed(void *arg, const struct error *err) {
    close_connection(arg);
}

void connections_accept(struct connections *all, int64_t route) {
    static const struct channel_hooks hooks = {
        .data = on_client_data, .credit = on_client_credit, .ended = on_client_ended, .failed = on_client_failed};
    static const struct relay_hooks relay_hooks = {to_client, to_server, on_refused};
    if (all->count == EGRESS_CHANNELS_MAX) { /* Only a faulty or hostile guest asks for more. */
        channel_close(channel_accept(all->link, route, &hooks, NULL));
        return;
    }
    struct connection *connection = memory_zeroed(sizeof *connection);
    *connection = (struct connection){.all = all,
                                      .channel = channel_accept(all->link, route, &hooks, connection),
                                      .relay = {.rules = &all->rules, .hooks = &relay_hooks, .arg = connection},
                                      .credit = EGRESS_DOWN_WINDOW_BYTES};
    uv_timer_init(all->loop, &connection->timer);
    connection->timer.data = connection;
    DL_APPEND(all->first, connection);
    all->count++;
    advance(connection);
}

void connections_close(struct connections *all) {
    struct connection *connection, *next;
    DL_FOREACH_SAFE (all->first, connection, next)
        close_connection(connection);
}
