/* A gVisor guest's inbox is a datagram socket in the sandbox's run folder, which the guest has as its stdin. Standard
 * streams are the only descriptors of the host that a snapshot survives, and code in the sandbox cannot send to this
 * one. A message is a frame with one end of a socket pair, on which the guest answers or serves a connection.
 * docs/internals/guest.md lists the messages.
 *
 * A snapshot fails if the guest holds such a socket. So whoever takes one locks the inbox, and has the guest close them
 * all. Each stream then waits for the lock to go, and resumes where it was on a new socket. */
#pragma once

#include "worker/sandbox/backend.h"

/* Replaces the folder's socket, and returns the descriptor for the guest; or -1. */
int inbox_bind(const char *folder, struct error *err);
/* Does not wait. Returns our end of the pair, which does not block; or -1: ERROR_GONE if the guest has exited, and
 * ERROR_FULL if the inbox is full or locked for now. `locked` says that the caller holds the lock. */
int inbox_send(const char *folder, const json_t *message, bool locked, struct error *err);

/* The next four calls block, so they are for a thread. This one returns a descriptor for inbox_unlock(), or -1. */
int inbox_lock(const char *folder, int64_t timeout_ms, struct error *err);
void inbox_unlock(int *lock_fd); /* Takes -1 too. */
/* Borrows inbox_send()'s descriptor, and waits until the guest has answered and closed its end. An answer with an
 * `error` is a failure. */
int inbox_await(int fd, int64_t timeout_ms, struct error *err);
/* Sends the message, whoever has the lock, and awaits the answer. */
int inbox_ask(const char *folder, const json_t *message, int64_t timeout_ms, struct error *err);

/* For a backend's connect. Copies folder. Loop thread only. */
struct stream *inbox_stream_open(struct backend_context *context, const char *folder, const struct stream_hooks *hooks,
                                 void *arg);
