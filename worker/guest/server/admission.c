#include "worker/guest/server/admission.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "common/base/address.h"
#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "worker/guest/process/root.h"

#define MAX_CANDIDATES 32
#define MAX_EVENTS 16
#define HANDOVER_WAIT_MS 20000
#define UPKEEP_EVERY_S 2

struct candidate {
    struct connection connection;
    uint64_t arrival;
};

static struct {
    int listen_fd, handed_fd, upkeep_fd;
    int epoll_fd; /* With keys, watches the three descriptors above and the candidates. */
    struct candidate candidates[MAX_CANDIDATES];
    uint64_t arrivals;
} admission;

static int listen_on_tcp(const struct config *config, struct error *err) {
    struct address address;
    if (address_parse(&address, config->tcp_address, config->tcp_port, err) < 0)
        return error_wrap(err, "--tcp-address");
    scoped_fd int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, &address.any, address.len) < 0 || listen(fd, SOMAXCONN) < 0)
        return error_errno(err, "listen on port %lld of %s", (long long)config->tcp_port, config->tcp_address);
    return take_fd(&fd);
}

static int listen_as_told(const struct config *config, struct error *err) {
    if (config->tcp_address)
        return listen_on_tcp(config, err);
    if (!config->socket) {
        int fd = (int)config->listen_fd;
        return fcntl(fd, F_SETFL, O_NONBLOCK) < 0 ? error_errno(err, "--listen-fd") : fd;
    }
    struct sockaddr_un address;
    socklen_t address_len = config_address(config, &address);
    scoped_fd int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, address_len) < 0 || listen(fd, SOMAXCONN) < 0)
        return error_errno(err, "listen on %s", config->socket);
    return take_fd(&fd);
}

/* -1 if the worker that made the sandbox has gone. Later ones then come through the relay. */
static int fetch_listener(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    scoped_fd int worker = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int listener = -1;
    char byte;
    if (worker >= 0 && connect(worker, (struct sockaddr *)&address, sizeof address) == 0 &&
        poll(&(struct pollfd){.fd = worker, .events = POLLIN}, 1, HANDOVER_WAIT_MS) > 0)
        descriptors_receive_one(worker, &byte, 1, &listener);
    if (listener >= 0 && fcntl(listener, F_SETFL, O_NONBLOCK) < 0)
        close_fd(&listener);
    return listener;
}

static int watch(int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    return fd < 0 ? 0 : epoll_ctl(admission.epoll_fd, EPOLL_CTL_ADD, fd, &event);
}

int admission_open(const struct config *config, struct error *err) {
    admission.listen_fd = listen_as_told(config, err);
    if (admission.listen_fd < 0 || !config->has_keys)
        return admission.listen_fd;
    for (size_t i = 0; i < MAX_CANDIDATES; i++)
        admission.candidates[i].connection.fd = -1;
    admission.handed_fd = config->listener_from ? fetch_listener(config->listener_from) : -1;
    bool has_upkeep = config->writable && config->attach_uid;
    admission.upkeep_fd = has_upkeep ? timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC) : -1;
    struct itimerspec period = {.it_value.tv_sec = UPKEEP_EVERY_S, .it_interval.tv_sec = UPKEEP_EVERY_S};
    admission.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (admission.epoll_fd < 0 || (has_upkeep && timerfd_settime(admission.upkeep_fd, 0, &period, NULL) < 0) ||
        watch(admission.listen_fd) < 0 || watch(admission.handed_fd) < 0 || watch(admission.upkeep_fd) < 0)
        return error_errno(err, "watch for workers");
    return admission.epoll_fd;
}

/* With keys, the handshake decides, so this only turns away peers that are known to be the sandbox's code. The
 * operating system may not know the peer, or may report the guest itself, as gVisor does. */
static bool may_be_worker(const struct config *config, const struct ucred *peer) {
    bool inside = peer->pid != 0; /* A process of another PID namespace has no number here. */
    if (config->has_keys)
        return !inside || peer->pid == getpid() || (config->attach_uid && peer->uid == config->attach_uid);
    return config->socket ? inside && peer->uid == config->attach_uid : !inside;
}

static int accept_peer(const struct config *config, int listen_fd) {
    scoped_fd int fd = accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    struct ucred peer;
    socklen_t peer_len = sizeof peer;
    if (fd >= 0 && config->tcp_address) { /* Only the proof tells who this is. */
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        return take_fd(&fd);
    }
    if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_len) < 0)
        return -1;
    return may_be_worker(config, &peer) ? take_fd(&fd) : -1;
}

/* Removes the socket from the epoll set explicitly. Closing it would not be enough while a child that has yet to exec
 * holds a copy. */
static struct connection withdraw(struct candidate *candidate) {
    struct connection connection = candidate->connection;
    if (connection.fd >= 0)
        epoll_ctl(admission.epoll_fd, EPOLL_CTL_DEL, connection.fd, NULL);
    *candidate = (struct candidate){.connection.fd = -1};
    return connection;
}

static void dismiss(struct candidate *candidate) {
    struct connection connection = withdraw(candidate);
    connection_close(&connection);
}

/* A new peer takes the place with the lowest rank: a free place, then the oldest candidate that has shown no key, then
 * the oldest that has. */
static uint64_t rank(const struct candidate *candidate) {
    const struct secure *secure = candidate->connection.secure;
    return candidate->arrival | (uint64_t)(secure && secure_has_keys(secure)) << 63;
}

static void add_candidate(const struct config *config, int listen_fd) {
    scoped_fd int fd = accept_peer(config, listen_fd);
    if (fd < 0 || watch(fd) < 0)
        return;
    struct candidate *place = admission.candidates;
    for (struct candidate *each = place; each < admission.candidates + MAX_CANDIDATES; each++)
        place = rank(each) < rank(place) ? each : place;
    dismiss(place);
    *place = (struct candidate){.connection.fd = take_fd(&fd), .arrival = ++admission.arrivals};
    place->connection.secure = secure_open(SECURE_GUEST, &config->keys, &place->connection.out);
}

/* The first record that decrypts is the proof. */
static bool hear_candidate(int fd, struct connection *admitted) {
    struct candidate *candidate = admission.candidates;
    while (candidate < admission.candidates + MAX_CANDIDATES && candidate->connection.fd != fd)
        candidate++;
    if (candidate == admission.candidates + MAX_CANDIDATES)
        return false;
    connection_read(&candidate->connection);
    connection_flush(&candidate->connection);
    if (candidate->connection.in.len) {
        *admitted = withdraw(candidate);
        return true;
    }
    if (candidate->connection.at_end)
        dismiss(candidate);
    return false;
}

static void do_upkeep(const struct sandbox *sandbox) {
    uint64_t periods;
    if (read(admission.upkeep_fd, &periods, sizeof periods) < 0)
        return;
    sandbox_act_as(sandbox, &(struct user){0});
    root_keep_relay_startable();
    sandbox_act_as_own_user(sandbox);
}

bool admission_next(const struct sandbox *sandbox, struct connection *admitted) {
    const struct config *config = sandbox->config;
    if (!config->has_keys) {
        *admitted = (struct connection){.fd = accept_peer(config, admission.listen_fd)};
        if (admitted->fd >= 0)
            connection_read(admitted);
        return admitted->fd >= 0;
    }
    struct epoll_event events[MAX_EVENTS];
    int count = epoll_wait(admission.epoll_fd, events, MAX_EVENTS, 0);
    for (int i = 0; i < count; i++) {
        int fd = events[i].data.fd;
        if (fd == admission.listen_fd || fd == admission.handed_fd)
            add_candidate(config, fd);
        else if (fd == admission.upkeep_fd)
            do_upkeep(sandbox);
        else if (hear_candidate(fd, admitted))
            return true;
    }
    return false;
}
