/* The embedded stack's redis-server. It listens only on a Unix socket in the scratch directory, saves nothing, and
 * dies with the thread that started it. */
#pragma once

#include <sys/types.h>

#include "common/base/error.h"

struct embedded_redis {
    pid_t pid;  /* 0 until started. */
    int output; /* Readable when it has logged or ended: call embedded_redis_check(). */
    char socket[108];
    char last_line[256];
};

int embedded_redis_start(struct embedded_redis *redis, const char *directory, struct error *err);
int embedded_redis_await(struct embedded_redis *redis, struct error *err); /* Blocks until it listens. */
int embedded_redis_check(struct embedded_redis *redis, struct error *err); /* Fails once it has ended. */
void embedded_redis_stop(struct embedded_redis *redis);
