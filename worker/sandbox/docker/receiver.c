#include "worker/sandbox/docker/receiver.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/quota.h"

#define SECRET_DIGITS 32

struct docker_receiver {
    uv_poll_t poll;
    int fd, folder_fd;
    char name[SECRET_DIGITS + 1], proof[SECRET_DIGITS + 1];
    char *variable;
    void (*readable)(void *arg);
    void *arg;
};

static void on_readable(uv_poll_t *poll, int status, int events) {
    struct docker_receiver *receiver = poll->data;
    receiver->readable(receiver->arg);
}

struct docker_receiver *docker_receiver_open(uv_loop_t *loop, const char *folder, void (*readable)(void *arg),
                                             void *arg) {
    scoped_fd int folder_fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct docker_receiver *receiver = memory_zeroed(sizeof *receiver);
    *receiver = (struct docker_receiver){.poll.data = receiver, .readable = readable, .arg = arg};
    random_hex(receiver->name, SECRET_DIGITS);
    random_hex(receiver->proof, SECRET_DIGITS);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder_fd, receiver->name);
    if (folder_fd < 0 || fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        chmod(address.sun_path, 0666) < 0 || uv_poll_init_socket(loop, &receiver->poll, fd) < 0) {
        unlinkat(folder_fd, receiver->name, 0);
        free(receiver);
        return NULL;
    }
    receiver->fd = take_fd(&fd);
    receiver->folder_fd = take_fd(&folder_fd);
    receiver->variable =
        text_format("SANDFLEET_DOOR=" SANDBOX_RECEIVERS_PATH "/%s %s", receiver->name, receiver->proof);
    uv_poll_start(&receiver->poll, UV_READABLE, on_readable);
    return receiver;
}

const char *docker_receiver_variable(const struct docker_receiver *receiver) {
    return receiver->variable;
}

int docker_receiver_take(struct docker_receiver *receiver) {
    char proof[SECRET_DIGITS + 1];
    scoped_fd int fd = -1;
    if (!receiver || descriptors_receive_one(receiver->fd, proof, sizeof proof, &fd) != SECRET_DIGITS ||
        CRYPTO_memcmp(proof, receiver->proof, SECRET_DIGITS) != 0 || fd < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) < 0)
        return -1;
    return take_fd(&fd);
}

static void free_receiver(uv_handle_t *poll) {
    free(poll->data);
}

void docker_receiver_close(struct docker_receiver *receiver) {
    if (!receiver)
        return;
    uv_close((uv_handle_t *)&receiver->poll, free_receiver);
    unlinkat(receiver->folder_fd, receiver->name, 0);
    close(receiver->folder_fd);
    close(receiver->fd);
    free(receiver->variable);
}
