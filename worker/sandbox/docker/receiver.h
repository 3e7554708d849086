/* A receiver lets a worker on the engine's machine talk to a guest directly, and not through the engine. It is a
 * Unix socket with a secret name, in the folder that mounts.h puts in each container. The relay in the container
 * sends its connection to the guest there, with a second secret as proof, and exits. Each stream has its own
 * receiver. */
#pragma once

#include <uv.h>

struct docker_receiver;

/* NULL if the socket cannot be made. `readable` runs when docker_receiver_take() may have something. */
struct docker_receiver *docker_receiver_open(uv_loop_t *loop, const char *folder, void (*readable)(void *arg),
                                             void *arg);
const char *docker_receiver_variable(const struct docker_receiver *receiver); /* For the relay's environment. */
int docker_receiver_take(struct docker_receiver *receiver);   /* The guest's socket, or -1. Takes NULL too. */
void docker_receiver_close(struct docker_receiver *receiver); /* Takes receiver, or NULL. */
