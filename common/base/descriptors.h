/* Sends and receives messages on a Unix socket together with file descriptors, or with the sender's pid. The worker and
 * the guest use it to pass pipes and sockets between processes. No call blocks. */
#pragma once

#include <sys/types.h>

#define DESCRIPTORS_MAX 32

int descriptors_send(int socket, const void *bytes, size_t len, const int *fds, size_t count); /* Borrows fds. */
/* As recv(). *fd is the one descriptor that came with the message, or -1. */
ssize_t descriptors_receive_one(int socket, void *bytes, size_t room, int *fd);
/* As recv(), on a socket with SO_PASSCRED. *sender is 0 if it is not known. Descriptors that were sent are closed. */
ssize_t descriptors_receive_from(int socket, void *bytes, size_t room, pid_t *sender);
