#include "worker/sandbox/gvisor/inbox.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/sandbox/run_dir.h"

#define RETRY_US 2000
#define ANSWER_MAX_BYTES (4 * KIB)

int inbox_bind(const char *folder, struct error *err) {
    return run_folder_bind(folder, SOCK_DGRAM, err);
}

/* Uses flock() on the folder, so the lock is released if the worker dies. */
static int try_lock(const char *folder, int kind, struct error *err) {
    scoped_fd int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT)
        return error_set(err, ERROR_GONE, "the sandbox has exited");
    if (fd < 0 || flock(fd, kind | LOCK_NB) < 0)
        return error_set(err, errno == EWOULDBLOCK ? ERROR_FULL : ERROR_TRANSIENT, "lock the sandbox's inbox: %s",
                         strerror(errno));
    return take_fd(&fd);
}

int inbox_lock(const char *folder, int64_t timeout_ms, struct error *err) {
    int64_t deadline_ms = clock_steady_ms() + timeout_ms;
    struct error why;
    int fd;
    while ((fd = try_lock(folder, LOCK_EX, &why)) < 0 && why.kind == ERROR_FULL && clock_steady_ms() < deadline_ms)
        usleep(RETRY_US);
    if (fd < 0)
        *err = why;
    return fd;
}

/* Closing is not enough while another thread's child has a copy of the descriptor. */
void inbox_unlock(int *lock_fd) {
    if (*lock_fd >= 0)
        flock(*lock_fd, LOCK_UN);
    close_fd(lock_fd);
}

int inbox_send(const char *folder, const json_t *message, bool locked, struct error *err) {
    __attribute__((cleanup(inbox_unlock))) int lock_fd = locked ? -1 : try_lock(folder, LOCK_SH, err);
    scoped_buffer struct buffer bytes = {0};
    if ((!locked && lock_fd < 0) || frame_encode(message, &bytes, err) < 0)
        return -1;
    if (bytes.len > GUEST_INBOX_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "a message for the guest is over %zu bytes", GUEST_INBOX_MAX_BYTES);
    scoped_fd int inbox = run_folder_dial(folder, err);
    if (inbox < 0)
        return -1;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return error_set(err, ERROR_TRANSIENT, "make a socket pair: %s", strerror(errno));
    scoped_fd int ours = ends[0], theirs = ends[1];
    if (descriptors_send(inbox, bytes.data, bytes.len, &theirs, 1) < 0)
        return error_set(err, errno == EAGAIN ? ERROR_FULL : ERROR_TRANSIENT, "send to the sandbox: %s",
                         strerror(errno));
    return take_fd(&ours);
}

static int read_to_end(int fd, int64_t deadline_ms, struct buffer *bytes, struct error *err) {
    for (ssize_t len = 1; len != 0 && bytes->len < ANSWER_MAX_BYTES;) {
        int64_t left_ms = deadline_ms - clock_steady_ms();
        if (left_ms <= 0)
            return error_set(err, ERROR_TRANSIENT, "the guest did not answer in time");
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)left_ms);
        len = read(fd, buffer_reserve(bytes, ANSWER_MAX_BYTES), ANSWER_MAX_BYTES);
        if (len < 0 && errno != EAGAIN && errno != EINTR)
            break;
        buffer_commit(bytes, len < 0 ? 0 : (size_t)len);
    }
    return 0;
}

int inbox_await(int fd, int64_t timeout_ms, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    scoped_json json_t *answer = NULL;
    if (read_to_end(fd, clock_steady_ms() + timeout_ms, &bytes, err) < 0)
        return -1;
    if (frame_decode(&bytes, &answer, &(struct error){0}) <= 0)
        return error_set(err, ERROR_SYSTEM, "the guest gave no answer");
    const char *refusal = value_get_text(answer, "error");
    return refusal ? error_set(err, ERROR_SYSTEM, "the guest says: %.200s", refusal) : 0;
}

int inbox_ask(const char *folder, const json_t *message, int64_t timeout_ms, struct error *err) {
    int64_t deadline_ms = clock_steady_ms() + timeout_ms;
    struct error why;
    scoped_fd int fd = -1;
    while ((fd = inbox_send(folder, message, true, &why)) < 0 && why.kind == ERROR_FULL &&
           clock_steady_ms() < deadline_ms)
        usleep(RETRY_US);
    if (fd >= 0)
        return inbox_await(fd, deadline_ms - clock_steady_ms(), err);
    *err = why;
    return -1;
}
