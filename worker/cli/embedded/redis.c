#include "worker/cli/embedded/redis.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define START_TIMEOUT_MS 30000

static void become_redis(const struct embedded_redis *redis, const char *directory, int output, pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        return;
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    setenv("LC_ALL", "C", 1); /* Redis refuses to start under a locale that is not installed. */
    execlp("redis-server", "redis-server", "--port", "0", "--unixsocket", redis->socket, "--dir", directory, "--save",
           "", "--appendonly", "no", "--loglevel", "warning", (char *)NULL);
    dprintf(output, "%s; install it (on Debian, the package redis-server), or use --brokers", strerror(errno));
}

int embedded_redis_start(struct embedded_redis *redis, const char *directory, struct error *err) {
    (void)snprintf(redis->socket, sizeof redis->socket, "%s/redis.sock", directory);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return error_errno(err, "pipe");
    scoped_fd int reader = ends[0];
    scoped_fd int writer = ends[1];
    pid_t parent = getpid(), pid = fork();
    if (pid < 0)
        return error_errno(err, "fork");
    if (pid == 0) {
        become_redis(redis, directory, writer, parent);
        _exit(EXIT_FAILURE);
    }
    redis->pid = pid;
    redis->output = take_fd(&reader);
    return 0;
}

int embedded_redis_check(struct embedded_redis *redis, struct error *err) {
    char text[4096];
    ssize_t len;
    while ((len = read(redis->output, text, sizeof text - 1)) > 0) {
        text[len - (text[len - 1] == '\n')] = '\0';
        const char *last_break = strrchr(text, '\n');
        (void)snprintf(redis->last_line, sizeof redis->last_line, "%s", last_break ? last_break + 1 : text);
    }
    if (len < 0)
        return 0;
    return error_set(err, ERROR_SYSTEM, "redis-server: %s", *redis->last_line ? redis->last_line : "it has ended");
}

static bool listens(const struct embedded_redis *redis) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, redis->socket, sizeof address.sun_path);
    scoped_fd int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0;
}

int embedded_redis_await(struct embedded_redis *redis, struct error *err) {
    int64_t deadline_ms = clock_steady_ms() + START_TIMEOUT_MS;
    while (!listens(redis)) {
        if (embedded_redis_check(redis, err) < 0)
            return -1;
        if (clock_steady_ms() > deadline_ms)
            return error_set(err, ERROR_SYSTEM, "redis-server did not start in %d s", START_TIMEOUT_MS / 1000);
        poll(&(struct pollfd){.fd = redis->output, .events = POLLIN}, 1, 1);
    }
    *redis->last_line = '\0'; /* Its advice on kernel settings would be mistaken for a cause of death. */
    return 0;
}

void embedded_redis_stop(struct embedded_redis *redis) {
    if (!redis->pid)
        return;
    kill(redis->pid, SIGKILL);
    while (waitpid(redis->pid, NULL, 0) < 0 && errno == EINTR) {
    }
    close_fd(&redis->output);
}
