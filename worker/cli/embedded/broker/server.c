#include "worker/cli/embedded/broker/server.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/clock.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded/broker/fields.h"
#include "worker/cli/embedded/broker/requests.h"

#define MAX_CONNECTIONS 256
#define MESSAGE_MAX_BYTES (64 * MIB)
#define IDLE_BUFFER_BYTES (256 * KIB)
#define FETCH_MAX_WAIT_MS 5000
#define ACCEPT_PAUSE_US 100000
#define LOSS_MESSAGE_INTERVAL_MS 10000
#define LENGTH_BYTES 4
#define HOST "127.0.0.1"

static struct {
    int listener, port, inner_port;
    struct logs *logs;
    atomic_int connections;
} server;

struct connection {
    int fd, inner_fd;
    struct buffer request, answer; /* Each begins with its length. */
};

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void send_at_once(int fd) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

int broker_server_dial(int port) {
    struct sockaddr_in address = loopback(port);
    scoped_fd int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) < 0)
        return -1;
    send_at_once(fd);
    return take_fd(&fd);
}

static bool receive_bytes(int fd, size_t len, struct buffer *into) {
    while (len > 0) {
        ssize_t count = recv(fd, buffer_reserve(into, len), len, MSG_WAITALL);
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return false;
        buffer_commit(into, (size_t)count);
        len -= (size_t)count;
    }
    return true;
}

static bool receive_message(int fd, struct buffer *message) {
    message->len = 0;
    if (!receive_bytes(fd, LENGTH_BYTES, message))
        return false;
    int64_t len = field_load(message->data, LENGTH_BYTES);
    return len > 0 && len <= (int64_t)MESSAGE_MAX_BYTES && receive_bytes(fd, (size_t)len, message);
}

static bool send_message(int fd, struct buffer *message) {
    field_store(message->data, LENGTH_BYTES, (int64_t)message->len - LENGTH_BYTES);
    for (size_t sent = 0; sent < message->len;) {
        ssize_t count = send(fd, message->data + sent, message->len - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        sent += count > 0 ? (size_t)count : 0;
    }
    return true;
}

/* In every version of every answer that names a broker, its port follows its host. */
static void advertise_own_port(struct buffer *answer) {
    char inner[sizeof HOST - 1 + 4] = HOST;
    field_store(inner + strlen(HOST), 4, server.inner_port);
    for (char *at = answer->data; (at = memmem(at, (size_t)(answer->data + answer->len - at), inner, sizeof inner));)
        field_store(at + strlen(HOST), 4, server.port);
}

static bool ask_inner_broker(struct connection *connection) {
    if (connection->inner_fd < 0)
        connection->inner_fd = broker_server_dial(server.inner_port);
    if (!send_message(connection->inner_fd, &connection->request) ||
        !receive_message(connection->inner_fd, &connection->answer))
        return false;
    advertise_own_port(&connection->answer);
    return true;
}

/* False if the connection is to be closed, which is also how Kafka answers a request that it cannot read. */
static bool serve_request(struct connection *connection) {
    struct buffer *request = &connection->request, *answer = &connection->answer;
    if (!receive_message(connection->fd, request))
        return false;
    answer->len = 0;
    fields_put_integer(answer, LENGTH_BYTES, 0);
    switch (request_answer(server.logs, connection, request->data + LENGTH_BYTES, request->len - LENGTH_BYTES,
                           FETCH_MAX_WAIT_MS, answer)) {
    case REQUEST_ANSWERED:
        return send_message(connection->fd, answer);
    case REQUEST_WANTS_NO_ANSWER:
        return true;
    case REQUEST_OF_ANOTHER_KIND:
        return ask_inner_broker(connection) && send_message(connection->fd, answer);
    case REQUEST_MALFORMED:
        command_say("the embedded stack's broker closed a connection, because a request was malformed or of a version "
                    "that it does not offer");
    }
    return false;
}

static void report_losses(void) {
    static _Atomic int64_t next_message_ms;
    if (clock_steady_ms() < next_message_ms || !logs_have_lost_records(server.logs))
        return;
    next_message_ms = clock_steady_ms() + LOSS_MESSAGE_INTERVAL_MS;
    command_say("the embedded stack's broker has dropped jobs or replies, because over %zu MiB were waiting to be read",
                LOGS_MAX_BYTES / MIB);
}

static void free_buffers(struct connection *connection) {
    buffer_free(&connection->request);
    buffer_free(&connection->answer);
}

static void connection_close(struct connection *connection) {
    logs_forget_reader(server.logs, connection);
    close_fd(&connection->fd);
    close_fd(&connection->inner_fd);
    free_buffers(connection);
    free(connection);
    server.connections--;
}

static void *serve_connection(void *arg) {
    struct connection *connection = arg;
    send_at_once(connection->fd);
    while (serve_request(connection)) {
        report_losses();
        if (connection->request.capacity + connection->answer.capacity > IDLE_BUFFER_BYTES)
            free_buffers(connection);
    }
    connection_close(connection);
    return NULL;
}

/* With every signal blocked, so that the worker's loop gets them. */
static bool start_thread(void *(*work)(void *), void *arg) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, work, arg) == 0 && pthread_detach(thread) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static void *accept_connections(void *unused) {
    for (bool refusing = false;;) {
        int fd = accept4(server.listener, NULL, NULL, SOCK_CLOEXEC); /* That of admission.c. */
        if (fd < 0) {
            usleep(errno == ECONNABORTED ? 0 : ACCEPT_PAUSE_US);
            continue;
        }
        struct connection *connection = memory_zeroed(sizeof *connection);
        *connection = (struct connection){.fd = fd, .inner_fd = -1};
        bool served = ++server.connections <= MAX_CONNECTIONS && start_thread(serve_connection, connection);
        if (!served)
            connection_close(connection);
        if (!served && !refusing)
            command_say("the embedded stack's broker refuses connections: it takes %d, with a thread for each",
                        MAX_CONNECTIONS);
        refusing = !served;
    }
    return NULL;
}

int broker_server_start(struct logs *logs, int inner_port, struct error *err) {
    struct sockaddr_in address = loopback(0);
    struct sockaddr *name = (struct sockaddr *)&address;
    server.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (server.listener < 0 || bind(server.listener, name, sizeof address) < 0 ||
        listen(server.listener, SOMAXCONN) < 0 || getsockname(server.listener, name, &(socklen_t){sizeof address}) < 0)
        return error_errno(err, "its broker cannot listen on " HOST);
    server.port = ntohs(address.sin_port);
    server.inner_port = inner_port;
    server.logs = logs;
    return start_thread(accept_connections, NULL) ? server.port : error_set(err, ERROR_SYSTEM, "cannot start a thread");
}
