#include "worker/cli/embedded/admission.h"

#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded/peer.h"

#define MESSAGE_INTERVAL_MS 1000

static struct {
    bool restricted;
    bool excludes_sandboxes; /* Bubblewrap sandboxes share our loopback if they have a network, and run as our user. */
    _Atomic int64_t next_message_ms;
} admission;

static int check_peer(int fd, struct error *err) {
    struct peer_socket peer;
    if (peer_socket_find(fd, &peer, err) < 0)
        return -1;
    if (peer.uid != geteuid())
        return error_set(err, ERROR_INVALID, "it is from the user %u", peer.uid);
    if (admission.excludes_sandboxes && !peer_socket_is_in_our_namespace(&peer))
        return error_set(err, ERROR_INVALID, "it is from a sandbox, or from a process that cannot be told from one");
    return 0;
}

static bool admits(int fd) {
    int family;
    struct error err;
    if ((getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family}) == 0 && family == AF_UNIX) ||
        check_peer(fd, &err) == 0)
        return true;
    if (err.kind != ERROR_GONE && clock_steady_ms() >= admission.next_message_ms) {
        admission.next_message_ms = clock_steady_ms() + MESSAGE_INTERVAL_MS;
        command_say("refused a connection to the embedded stack: %s", err.message);
    }
    return false;
}

/* To its caller, a refused connection looks like one that the client gave up before it was accepted. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int accept4(int listener, struct sockaddr *restrict address, socklen_t *restrict len, int flags) {
    int fd = (int)syscall(SYS_accept4, listener, address, len, flags);
    if (fd < 0 || !admission.restricted || admits(fd))
        return fd;
    close(fd);
    errno = ECONNABORTED;
    return -1;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int accept(int listener, struct sockaddr *restrict address, socklen_t *restrict len) {
    return accept4(listener, address, len, admission.restricted ? SOCK_CLOEXEC : 0);
}

/* Whether the name, as a shared library would look it up, leads into this program and not into the C library. */
static bool is_ours(const char *function) {
    Dl_info found, program;
    return dladdr(dlsym(RTLD_DEFAULT, function), &found) && dladdr(&admission, &program) &&
           found.dli_fbase == program.dli_fbase;
}

/* Otherwise a machine that hides its sockets would refuse the owner too, and the command would wait in vain. */
static int try_own_connection(struct error *err) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&address;
    scoped_fd int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    scoped_fd int client = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0 || client < 0 || bind(listener, name, sizeof address) < 0 || listen(listener, SOMAXCONN) < 0 ||
        getsockname(listener, name, &(socklen_t){sizeof address}) < 0 || connect(client, name, sizeof address) < 0)
        return error_errno(err, "connect to 127.0.0.1");
    scoped_fd int accepted = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (accepted < 0)
        return error_errno(err, "accept on 127.0.0.1");
    return check_peer(accepted, err) < 0 ? error_wrap(err, "our own connection would be refused") : 0;
}

int admission_restrict(const struct settings *settings, struct error *err) {
    admission.excludes_sandboxes = settings->caps.network || settings->defaults.network;
    if (!is_ours("accept") || !is_ours("accept4"))
        return error_set(err, ERROR_SYSTEM, "this build does not export accept(), so it cannot keep other users out");
    if (try_own_connection(err) < 0)
        return error_wrap(err, "keep other users out");
    admission.restricted = true;
    return 0;
}
