#include "worker/guest/channels/channels.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/channel.h"
#include "common/wire/channel_data.h"
#include "worker/guest/channels/egress.h"
#include "worker/guest/io.h"

#define CONNECT_MS 10000     /* On loopback, only a full backlog makes a connection wait. */
#define WORKER_WAIT_MS 30000 /* For a connection to the proxy: long enough for another worker to adopt the job. */
#define ACCEPT_PAUSE_MS 100
#define SOCKET_BUFFER_BYTES (128 * 1024)

struct loopback_channel {
    struct connection *connection; /* NULL while one for the proxy waits for a worker. */
    int64_t route;
    bool proxied;
    char *host; /* The host that a proxied channel has reached, or NULL. */
    int fd, family;
    uint16_t port;
    int64_t connect_by_ms; /* 0 once it is open. */
    size_t credit;         /* For sending to the worker. */
    size_t ungranted;      /* Bytes written to the socket for which the worker has yet to get credit. */
    struct buffer unsent;  /* For the socket. */
    bool worker_ended, socket_ended;
    bool cut;  /* The worker's stream was cut short, so the socket must be reset. */
    int watch; /* Its place in this turn's watches, or -1. */
    struct loopback_channel *prev, *next;
};

/* Takes fields, or NULL. */
static void send_frame(struct connection *connection, int64_t route, const char *type, json_t *fields) {
    scoped_json json_t *frame = value_pack("{sssI}", "type", type, "route", (json_int_t)route);
    if (fields)
        json_object_update_new(frame, fields);
    connection_send(connection, frame);
}

/* Resets a proxy client's socket if it has not had all its data. Otherwise a truncated download could look complete. */
static void remove_channel(struct channels *channels, struct loopback_channel *channel) {
    DL_DELETE(channels->first, channel);
    channels->count--;
    channels->proxied_count -= channel->proxied;
    if (channel->proxied && channel->connection && (!channel->worker_ended || channel->cut || channel->unsent.len))
        setsockopt(channel->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    free(channel->host);
    close_fd(&channel->fd);
    buffer_free(&channel->unsent);
    free(channel);
}

static void fail(struct channels *channels, struct loopback_channel *channel, const char *reason) {
    send_frame(channel->connection, channel->route, "channel_close", value_pack("{ss}", "reason", reason));
    remove_channel(channels, channel);
}

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static void tune_socket(int fd) {
    /* Linux would let each buffer grow to megabytes, which count as the sandbox's memory. */
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BUFFER_BYTES}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BUFFER_BYTES}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* Returns 0 if the connection is under way, and otherwise errno. */
static int dial(struct loopback_channel *channel, int family) {
    union address to = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(channel->port), .sin6_addr.s6_addr[15] = 1}};
    if (family == AF_INET)
        to.v4 = (struct sockaddr_in){
            .sin_family = AF_INET, .sin_port = htons(channel->port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    close_fd(&channel->fd);
    channel->family = family;
    channel->fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (channel->fd < 0)
        return errno;
    tune_socket(channel->fd);
    return connect(channel->fd, &to.any, sizeof to) == 0 || errno == EINPROGRESS ? 0 : errno;
}

/* A server that binds `localhost` may have only the IPv6 address. */
static void dial_next(struct channels *channels, struct loopback_channel *channel) {
    int code = channel->family ? ECONNREFUSED : dial(channel, AF_INET);
    bool short_of_room = code == EMFILE || code == ENFILE || code == ENOMEM || code == ENOBUFS;
    if (short_of_room)
        fail(channels, channel, "full");
    else if (code && (channel->family == AF_INET6 || dial(channel, AF_INET6)))
        fail(channels, channel, "refused");
}

static bool is_connected(const struct loopback_channel *channel) {
    union address own = {0}, peer;
    if (getpeername(channel->fd, &peer.any, &(socklen_t){sizeof peer}) < 0 ||
        getsockname(channel->fd, &own.any, &(socklen_t){sizeof own}) < 0)
        return false;
    /* Where nothing listens, a socket that happens to be given that very port connects to itself. */
    return ntohs(channel->family == AF_INET ? own.v4.sin_port : own.v6.sin6_port) != channel->port;
}

static struct loopback_channel *add_channel(struct channels *channels, int fd, int64_t wait_ms) {
    struct loopback_channel *channel = memory_zeroed(sizeof *channel);
    *channel = (struct loopback_channel){
        .fd = fd, .connect_by_ms = clock_steady_ms() + wait_ms, .credit = CHANNEL_UP_WINDOW_BYTES, .watch = -1};
    DL_APPEND(channels->first, channel);
    channels->count++;
    return channel;
}

static void open_channel(struct channels *channels, struct connection *connection, int64_t route, int64_t port) {
    bool full = channels->count - channels->proxied_count == CHANNELS_MAX;
    if (port < 1 || port > UINT16_MAX || full) {
        send_frame(connection, route, "channel_close", value_pack("{ss}", "reason", full ? "full" : "refused"));
        return;
    }
    struct loopback_channel *channel = add_channel(channels, -1, CONNECT_MS);
    channel->connection = connection;
    channel->route = route;
    channel->port = (uint16_t)port;
    dial_next(channels, channel);
}

static void turn_away(int fd, int status, const char *reason) {
    scoped_buffer struct buffer answer = {0};
    buffer_printf(&answer,
                  "HTTP/1.1 %d sandfleet: %s\r\nContent-Length: %zu\r\nConnection: close\r\n\r\nsandfleet: %s\n",
                  status, reason, strlen(reason) + strlen("sandfleet: \n"), reason);
    io_send(fd, &answer);
    shutdown(fd, SHUT_WR);
}

static void accept_proxied(struct channels *channels, int64_t now_ms) {
    scoped_fd int fd = accept4(channels->proxy_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        /* The guest lacks descriptors or memory. Pause, or the loop would spin. */
        if (errno != EAGAIN && errno != ECONNABORTED)
            channels->accept_at_ms = now_ms + ACCEPT_PAUSE_MS;
    } else if (channels->proxied_count == EGRESS_CHANNELS_MAX) {
        scoped_text char *reason = text_format("a sandbox may have %d connections at once", EGRESS_CHANNELS_MAX);
        turn_away(fd, 429, reason);
    } else {
        tune_socket(fd);
        add_channel(channels, take_fd(&fd), WORKER_WAIT_MS)->proxied = true;
        channels->proxied_count++;
    }
}

static void offer_to_worker(struct channels *channels, struct loopback_channel *channel, int64_t now_ms) {
    if (channels->proxy) {
        channel->connection = channels->proxy;
        channel->route = --channels->last_route;
        channel->connect_by_ms = 0;
        send_frame(channel->connection, channel->route, "channel_open",
                   value_pack("{sI}", "spent", (json_int_t)channels->proxied_bytes));
    } else if (now_ms >= channel->connect_by_ms) {
        turn_away(channel->fd, 503, "no worker is connected to this sandbox");
        remove_channel(channels, channel);
    }
}

/* Notes the host on all traffic, so that a connection which outlasts a job is also reported by each later job that uses
 * it. */
static void note_traffic(struct channels *channels, const struct loopback_channel *channel, size_t len) {
    channels->proxied_bytes += channel->proxied ? (int64_t)len : 0;
    if (channel->host)
        egress_note_reached(channel->host);
}

/* Returns credit to the worker. A download's credit is returned in large steps, because each frame wakes the worker. */
static void grant(struct loopback_channel *channel, size_t len) {
    bool may_wait = channel->proxied && !channel->worker_ended;
    if ((channel->ungranted += len) < (may_wait ? EGRESS_DOWN_WINDOW_BYTES / 4 : 1))
        return;
    send_frame(channel->connection, channel->route, "channel_credit",
               value_pack("{sI}", "bytes", (json_int_t)channel->ungranted));
    channel->ungranted = 0;
}

/* Writes the unsent bytes. If a server has stopped reading, they are dropped and the channel stays open, since its
 * answer may still be readable. Returns false if a client of the proxy has gone, so that its download stops. */
static bool write_socket(struct loopback_channel *channel) {
    size_t before = channel->unsent.len;
    bool broken = before && io_send(channel->fd, &channel->unsent) < 0;
    if (broken && channel->proxied)
        return false;
    if (broken || !channel->unsent.len)
        buffer_free(&channel->unsent);
    grant(channel, before - channel->unsent.len);
    if (channel->worker_ended && !channel->cut && !channel->unsent.len)
        shutdown(channel->fd, SHUT_WR);
    return true;
}

/* These two return why the channel must close, or NULL. */
static const char *take_data(struct channels *channels, struct loopback_channel *channel, const char *bytes,
                             size_t len) {
    size_t window = channel->proxied ? EGRESS_DOWN_WINDOW_BYTES : CHANNEL_DOWN_WINDOW_BYTES;
    if (channel->connect_by_ms || channel->worker_ended || channel->unsent.len + len > window)
        return "protocol";
    note_traffic(channels, channel, len);
    ssize_t count = channel->unsent.len ? 0 : send(channel->fd, bytes, len, MSG_NOSIGNAL);
    size_t sent = count > 0 ? (size_t)count : 0;
    grant(channel, sent);
    if (sent < len) /* The next poll reports a socket that is broken. */
        buffer_append(&channel->unsent, bytes + sent, len - sent);
    return NULL;
}

static const char *take_own_frame(struct channels *channels, struct loopback_channel *channel, const json_t *frame) {
    if (channel->connect_by_ms || value_has_text(frame, "type", "channel_open"))
        return "protocol";
    if (value_has_text(frame, "type", "channel_data")) {
        size_t len;
        const char *bytes = value_bytes(value_get(frame, "data"), &len);
        return take_data(channels, channel, bytes, len);
    }
    if (value_has_text(frame, "type", "channel_credit")) {
        uint64_t bytes = (uint64_t)value_get_int(frame, "bytes", -1);
        if (bytes > CHANNEL_UP_WINDOW_BYTES - channel->credit)
            return "protocol";
        channel->credit += bytes;
    } else if (value_has_text(frame, "type", "channel_end")) {
        channel->worker_ended = true;
        channel->cut = value_get_flag(frame, "cut");
        return write_socket(channel) ? NULL : "reset";
    } else if (value_has_text(frame, "type", "channel_host")) {
        text_replace(&channel->host, value_get_text(frame, "reached"));
        note_traffic(channels, channel, 0);
        if (value_get_text(frame, "refused"))
            egress_note_refused(value_get_text(frame, "refused"));
    }
    return NULL;
}

static struct loopback_channel *find(const struct channels *channels, const struct connection *connection,
                                     int64_t route) {
    struct loopback_channel *channel = channels->first;
    while (channel && (channel->connection != connection || channel->route != route))
        channel = channel->next;
    return channel;
}

bool channels_take_data(struct channels *channels, struct connection *connection) {
    struct buffer *in = &connection->in;
    size_t at = 0, len;
    int64_t route;
    while (at < in->len && !connection->ending && (len = channel_data_read_head(in->data + at, in->len - at, &route))) {
        struct loopback_channel *channel = find(channels, connection, route);
        const char *reason =
            channel ? take_data(channels, channel, in->data + at + CHANNEL_DATA_HEAD_BYTES, len) : NULL;
        if (reason)
            fail(channels, channel, reason);
        at += CHANNEL_DATA_HEAD_BYTES + len;
    }
    buffer_consume(in, at);
    connection->in_bulk |= at > 0;
    return at > 0;
}

bool channels_take_frame(struct channels *channels, struct connection *connection, const json_t *frame) {
    if (strncmp(value_get_text(frame, "type"), "channel_", strlen("channel_")) != 0)
        return false;
    int64_t route = value_get_int(frame, "route", 0);
    const char *reason;
    struct loopback_channel *channel = find(channels, connection, route);
    if (!channel && value_has_text(frame, "type", "channel_open"))
        open_channel(channels, connection, route, value_get_int(frame, "port", 0));
    else if (channel && value_has_text(frame, "type", "channel_close"))
        remove_channel(channels, channel);
    else if (channel && (reason = take_own_frame(channels, channel, frame)))
        fail(channels, channel, reason);
    return true;
}

static bool may_read(const struct loopback_channel *channel) {
    return channel->credit && !channel->socket_ended && !connection_is_congested(channel->connection);
}

void channels_watch(struct channels *channels, struct connection *proxy, struct watches *watches) {
    struct loopback_channel *channel;
    channels->proxy = proxy;
    if (channels->accept_at_ms)
        watches_wake_at(watches, channels->accept_at_ms);
    else
        watches_add(watches, channels->proxy_fd, POLLIN);
    DL_FOREACH (channels->first, channel) {
        if (!channel->connection) {
            watches_wake_at(watches, proxy ? 0 : channel->connect_by_ms);
            continue;
        }
        int events =
            channel->connect_by_ms ? POLLOUT : (may_read(channel) ? POLLIN : 0) | (channel->unsent.len ? POLLOUT : 0);
        channel->watch = events ? (int)watches->count : -1;
        if (events) /* poll() reports a hang-up whatever is asked for. */
            watches_add(watches, channel->fd, (short)events);
        if (channel->connect_by_ms)
            watches_wake_at(watches, channel->connect_by_ms);
    }
}

static void read_socket(struct channels *channels, struct loopback_channel *channel) {
    static char bytes[IO_CHUNK_BYTES];
    ssize_t len = read(channel->fd, bytes, MIN(sizeof bytes, channel->credit));
    if (len > 0) {
        channel->credit -= (size_t)len;
        note_traffic(channels, channel, (size_t)len);
        send_frame(channel->connection, channel->route, "channel_data",
                   value_pack("{so}", "data", value_binary(bytes, (size_t)len)));
        DL_DELETE(channels->first, channel);
        DL_APPEND(channels->first, channel);
    } else if (len == 0) {
        channel->socket_ended = true;
        send_frame(channel->connection, channel->route, "channel_end", NULL);
    } else if (errno != EAGAIN) {
        fail(channels, channel, "reset");
    }
}

static void pump(struct channels *channels, struct loopback_channel *channel, int events, int64_t now_ms) {
    if (!channel->connection) {
        offer_to_worker(channels, channel, now_ms);
    } else if (!channel->connect_by_ms) {
        if (events && channel->unsent.len && !write_socket(channel))
            fail(channels, channel, "reset");
        else if (events & ~POLLOUT && may_read(channel))
            read_socket(channels, channel);
    } else if (events && is_connected(channel)) {
        channel->connect_by_ms = 0;
        send_frame(channel->connection, channel->route, "channel_opened", NULL);
    } else if (events) {
        dial_next(channels, channel);
    } else if (now_ms >= channel->connect_by_ms) {
        fail(channels, channel, "timeout");
    }
}

void channels_pump(struct channels *channels, const struct watches *watches, int64_t now_ms) {
    if (now_ms >= channels->accept_at_ms)
        channels->accept_at_ms = 0;
    if (channels->proxy_fd >= 0 && watches_readable(watches, channels->proxy_fd))
        accept_proxied(channels, now_ms);
    struct loopback_channel *channel = channels->first;
    for (size_t left = channels->count; left; left--) { /* Counted, because one that sends moves to the end. */
        struct loopback_channel *next = channel->next;
        int events = channel->watch < 0 ? 0 : watches->fds[channel->watch].revents;
        channel->watch = -1;
        pump(channels, channel, events, now_ms);
        channel = next;
    }
}

void channels_drop(struct channels *channels, const struct connection *connection) {
    struct loopback_channel *channel, *next;
    DL_FOREACH_SAFE (channels->first, channel, next)
        if (channel->connection == connection)
            remove_channel(channels, channel);
}
