#include "common/base/descriptors.h"

#include <assert.h>
#include <string.h>
#include <sys/socket.h>

int descriptors_send(int socket, const void *bytes, size_t len, const int *fds, size_t count) {
    assert(count <= DESCRIPTORS_MAX);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(DESCRIPTORS_MAX * sizeof(int))];
    } control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, len}, .msg_iovlen = 1};
    if (count) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(count * sizeof *fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), fds, count * sizeof *fds);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(count * sizeof *fds);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)len ? 0 : -1;
}

/* The control buffer has room for only the wanted item, so Linux closes any other descriptor that was sent. */
static ssize_t receive(int socket, void *bytes, size_t room, int type, void *item, size_t item_size) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct ucred))];
    } control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, room},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(item_size)};
    ssize_t len = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (len >= 0 && control.header.cmsg_type == type)
        memcpy(item, control.bytes + CMSG_LEN(0), item_size);
    return len;
}

ssize_t descriptors_receive_one(int socket, void *bytes, size_t room, int *fd) {
    *fd = -1;
    return receive(socket, bytes, room, SCM_RIGHTS, fd, sizeof *fd);
}

ssize_t descriptors_receive_from(int socket, void *bytes, size_t room, pid_t *sender) {
    struct ucred credentials = {0};
    ssize_t len = receive(socket, bytes, room, SCM_CREDENTIALS, &credentials, sizeof credentials);
    *sender = len > 0 ? credentials.pid : 0;
    return len;
}
