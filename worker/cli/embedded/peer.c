#include "worker/cli/embedded/peer.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"

/* One end of a connection. An IPv4 address is kept in its IPv6 form, ::ffff:A.B.C.D. */
struct endpoint {
    struct in6_addr address;
    in_port_t port;
};

struct socket_entry {
    struct peer_socket socket;
    unsigned state;
};

static bool read_endpoint(int fd, bool remote, struct endpoint *endpoint) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } name = {.v6 = {0}};
    socklen_t len = sizeof name;
    if ((remote ? getpeername(fd, &name.any, &len) : getsockname(fd, &name.any, &len)) < 0)
        return false;
    if (name.any.sa_family == AF_INET6)
        *endpoint = (struct endpoint){name.v6.sin6_addr, name.v6.sin6_port};
    else
        *endpoint = (struct endpoint){{.s6_addr32 = {0, 0, htonl(0xffff), name.v4.sin_addr.s_addr}}, name.v4.sin_port};
    return true;
}

/* False if the kernel has no such socket, or no sock_diag: its answer does not tell the two apart. */
static bool ask_sock_diag(const struct endpoint *theirs, const struct endpoint *ours, struct socket_entry *entry) {
    bool v4 = IN6_IS_ADDR_V4MAPPED(&theirs->address);
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
                 {.sdiag_family = v4 ? AF_INET : AF_INET6,
                  .sdiag_protocol = IPPROTO_TCP,
                  .idiag_states = ~0U,
                  .id = {theirs->port, ours->port, .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    size_t skipped = v4 ? 12 : 0;
    memcpy(request.body.id.idiag_src, theirs->address.s6_addr + skipped, sizeof theirs->address - skipped);
    memcpy(request.body.id.idiag_dst, ours->address.s6_addr + skipped, sizeof ours->address - skipped);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply;
    scoped_fd int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0 || send(fd, &request, sizeof request, 0) < 0 ||
        recv(fd, &reply, sizeof reply, MSG_DONTWAIT) != (ssize_t)sizeof reply ||
        reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return false;
    *entry = (struct socket_entry){{reply.body.idiag_uid, reply.body.idiag_inode}, reply.body.idiag_state};
    return true;
}

/* As /proc/net/tcp prints it, or /proc/net/tcp6. */
static char *endpoint_text(const struct endpoint *endpoint, bool v6) {
    const uint32_t *words = endpoint->address.s6_addr32;
    return v6 ? text_format("%08X%08X%08X%08X:%04X", words[0], words[1], words[2], words[3], ntohs(endpoint->port))
              : text_format("%08X:%04X", words[3], ntohs(endpoint->port));
}

/* The same facts as sock_diag gives, at the cost of listing every socket. */
static bool search_proc(const struct endpoint *theirs, const struct endpoint *ours, bool v6,
                        struct socket_entry *entry) {
    enum { STATE, UID = 4, INODE = 6, COLUMNS }; /* Counted from the end of the two addresses. */
    FILE *table =
        v6 || IN6_IS_ADDR_V4MAPPED(&theirs->address) ? fopen(v6 ? "/proc/net/tcp6" : "/proc/net/tcp", "re") : NULL;
    if (!table)
        return false;
    scoped_text char *from = endpoint_text(theirs, v6);
    scoped_text char *to = endpoint_text(ours, v6);
    scoped_text char *wanted = text_format(": %s %s ", from, to);
    char line[512], *rest = NULL, *columns[COLUMNS] = {0};
    while (!rest && fgets(line, sizeof line, table))
        rest = strstr(line, wanted);
    (void)fclose(table);
    if (!rest)
        return false;
    rest += strlen(wanted);
    for (size_t i = 0; i < COLUMNS; i++)
        if (!(columns[i] = strtok_r(NULL, " ", &rest)))
            return false;
    *entry = (struct socket_entry){{(uid_t)strtoul(columns[UID], NULL, 10), strtoull(columns[INODE], NULL, 10)},
                                   (unsigned)strtoul(columns[STATE], NULL, 16)};
    return true;
}

int peer_socket_find(int fd, struct peer_socket *peer, struct error *err) {
    struct endpoint ours, theirs;
    struct socket_entry entry;
    if (!read_endpoint(fd, false, &ours) || !read_endpoint(fd, true, &theirs))
        return error_set(err, ERROR_GONE, "it has been reset");
    bool found = ask_sock_diag(&theirs, &ours, &entry) || search_proc(&theirs, &ours, false, &entry) ||
                 search_proc(&theirs, &ours, true, &entry);
    /* If the connection was reset meanwhile, the socket that was found may be a new one on the same port. */
    if (!read_endpoint(fd, true, &theirs))
        return error_set(err, ERROR_GONE, "it has been reset");
    if (!found)
        return error_set(err, ERROR_SYSTEM, "neither sock_diag nor /proc/net/tcp tells whose it is");
    /* A socket that its process has closed has no inode, and the kernel may give its uid as 0. */
    if (!entry.socket.inode ||
        (entry.state != TCP_ESTABLISHED && entry.state != TCP_FIN_WAIT1 && entry.state != TCP_FIN_WAIT2))
        return error_set(err, ERROR_GONE, "it has been closed");
    *peer = entry.socket;
    return 0;
}

static bool holds(int process_fd, const char *wanted) {
    scoped_fd int fd = openat(process_fd, "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return false;
    DIR *descriptors = must(fdopendir(take_fd(&fd)));
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(descriptors));) {
        char target[64] = "";
        found = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 && !strcmp(target, wanted);
    }
    closedir(descriptors);
    return found;
}

/* It looks for a holder outside the sandboxes and not for one inside, because code there could hide its descriptors. */
bool peer_socket_is_in_our_namespace(const struct peer_socket *peer) {
    struct stat ours, theirs;
    if (stat("/proc/self/ns/user", &ours) < 0) /* A kernel with no user namespaces has no other. */
        return errno == ENOENT && access("/proc/self/fd", F_OK) == 0;
    scoped_text char *wanted = text_format("socket:[%ju]", (uintmax_t)peer->inode);
    DIR *processes = opendir("/proc");
    if (!processes)
        return false;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(processes));) {
        if (entry->d_name[0] < '1' || entry->d_name[0] > '9')
            continue;
        scoped_fd int process_fd = openat(dirfd(processes), entry->d_name, O_PATH | O_DIRECTORY | O_CLOEXEC);
        found = process_fd >= 0 && fstatat(process_fd, "ns/user", &theirs, 0) == 0 && theirs.st_dev == ours.st_dev &&
                theirs.st_ino == ours.st_ino && holds(process_fd, wanted);
    }
    closedir(processes);
    return found;
}
