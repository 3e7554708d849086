/* Finds out who is at the other end of a loopback TCP connection, by asking the kernel about the peer's socket. TCP has
 * no SO_PEERCRED, and admission.c needs the same facts. Linux only; needs no privilege. Any thread. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "common/base/error.h"

struct peer_socket {
    uid_t uid; /* Of the process that created it. */
    ino_t inode;
};

/* fd is an accepted connection. ERROR_GONE if the peer has closed its socket, since nobody owns that any more. */
int peer_socket_find(int fd, struct peer_socket *peer, struct error *err);
/* Whether a process in our own user namespace can be seen to hold the socket. A sandbox's process never is in it. */
bool peer_socket_is_in_our_namespace(const struct peer_socket *peer);
