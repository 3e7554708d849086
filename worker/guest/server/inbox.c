#include "worker/guest/server/inbox.h"

#include <fcntl.h>

#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/guest/io.h"

int inbox_open(int fd, struct error *err) {
    scoped_fd int inbox_fd = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    scoped_fd int null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (inbox_fd < 0 || null_fd < 0 || (fd <= STDERR_FILENO ? dup2(null_fd, fd) : close(fd)) < 0)
        return error_errno(err, "--inbox-fd");
    return take_fd(&inbox_fd);
}

json_t *inbox_next(int inbox_fd, int *fd) {
    scoped_buffer struct buffer bytes = {0};
    char *room = buffer_reserve(&bytes, GUEST_INBOX_MAX_BYTES);
    ssize_t len = descriptors_receive_one(inbox_fd, room, GUEST_INBOX_MAX_BYTES, fd);
    buffer_commit(&bytes, len < 0 ? 0 : (size_t)len);
    json_t *message = NULL;
    if (*fd < 0 || fcntl(*fd, F_SETFL, O_NONBLOCK) < 0 || frame_decode(&bytes, &message, &(struct error){0}) <= 0)
        close_fd(fd);
    return message;
}

void inbox_answer(int fd, const char *refusal) {
    scoped_json json_t *answer = value_pack("{ssss*}", "type", "answer", "error", refusal);
    scoped_buffer struct buffer bytes = {0};
    frame_encode(answer, &bytes, &(struct error){0});
    io_send(fd, &bytes);
    close(fd);
}
