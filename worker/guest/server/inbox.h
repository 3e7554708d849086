/* Reads the guest's inbox, a datagram socket to which only the sandbox's host can send. Each message is a frame that
 * comes with a socket. It takes the place of a listening socket where the sandbox can be saved whole, which no open
 * connection survives. */
#pragma once

#include "worker/guest/server/connection.h"

/* Takes fd, and returns the descriptor to watch, which no child inherits. */
int inbox_open(int fd, struct error *err);
/* The next message, or NULL. The caller takes *fd. */
json_t *inbox_next(int inbox_fd, int *fd);
/* Takes fd. `refusal` is NULL if the guest has done what was asked. */
void inbox_answer(int fd, const char *refusal);
