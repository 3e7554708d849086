#include "worker/guest/server/connection.h"

#include <errno.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/guest/io.h"

#define BACKLOG_MAX_BYTES (256 * KIB)

bool connection_is_congested(const struct connection *connection) {
    return connection->out.len > BACKLOG_MAX_BYTES;
}

void connection_watch(const struct connection *connection, struct watches *watches) {
    bool reading = !connection->ending && !connection->at_end && !connection_is_congested(connection);
    watches_add(watches, connection->fd, (short)((reading ? POLLIN : 0) | (connection->out.len ? POLLOUT : 0)));
}

static void read_records(struct connection *connection) {
    static char bytes[4 * IO_CHUNK_BYTES];
    struct error err;
    ssize_t len = read(connection->fd, bytes, sizeof bytes);
    if (len > 0 && secure_receive(connection->secure, bytes, (size_t)len, &connection->in, &connection->out, &err) < 0)
        len = 0;
    connection->at_end |= len == 0 || (len < 0 && errno != EAGAIN);
}

void connection_read(struct connection *connection) {
    if (connection->secure) {
        read_records(connection);
        return;
    }
    size_t room = connection->in.len || connection->in_bulk ? 4 * IO_CHUNK_BYTES : 4 * KIB - 1;
    ssize_t len = read(connection->fd, buffer_reserve(&connection->in, room), room);
    buffer_commit(&connection->in, len < 0 ? 0 : (size_t)len);
    connection->at_end |= len == 0 || (len < 0 && errno != EAGAIN);
}

json_t *connection_next(struct connection *connection) {
    if (connection->ending || connection_is_congested(connection))
        return NULL;
    json_t *frame = NULL;
    struct error err;
    int found = frame_decode(&connection->in, &frame, &err);
    connection->ending = found < 0 || (!found && connection->at_end);
    connection->in_bulk &= !found;
    if (!connection->in.len && !connection->in_bulk && connection->in.capacity > IO_CHUNK_BYTES)
        buffer_free(&connection->in);
    return frame;
}

void connection_send(void *arg, json_t *frame) {
    struct connection *connection = arg;
    struct error err;
    scoped_buffer struct buffer plain = {0};
    if (!connection->ending && frame_encode(frame, connection->secure ? &plain : &connection->out, &err) < 0)
        connection->ending = true;
    if (plain.len)
        secure_send(connection->secure, plain.data, plain.len, &connection->out);
}

void connection_flush(struct connection *connection) {
    if (!connection->paused_ms && io_send(connection->fd, &connection->out) < 0)
        buffer_free(&connection->out); /* The worker has gone, but the frames that it sent are still processed. */
}

void connection_pause(struct connection *connection, int64_t now_ms) {
    bool was_at_end = connection->at_end;
    connection->at_end |= shutdown(connection->fd, SHUT_RD) < 0;
    while (!connection->at_end)
        connection_read(connection);
    connection->at_end = was_at_end;
    connection->paused_ms = now_ms;
    close_fd(&connection->fd);
}

void connection_resume(struct connection *connection, int fd) {
    connection->fd = fd;
    connection->paused_ms = 0;
    connection->at_end |= send(fd, "", 1, MSG_NOSIGNAL) != 1; /* This byte tells the worker of the resume. */
}

void connection_close(struct connection *connection) {
    json_decref(connection->token);
    close_fd(&connection->fd);
    secure_close(connection->secure);
    buffer_free(&connection->in);
    buffer_free(&connection->out);
    *connection = (struct connection){.fd = -1};
}
