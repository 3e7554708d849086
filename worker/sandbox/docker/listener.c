#include "worker/sandbox/docker/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "worker/offload/files.h"

#define FOLDER "docker.listeners"
#define OFFER_SUFFIX ".offer"
#define OFFER_MS 120000
#define STALE_AFTER_S 300

struct offer {
    uv_poll_t poll;
    int fd, listener_fd;
    struct backend_wait *wait;
};

/* A socket's path ends at 108 bytes, so the folder is named through a descriptor. */
static int open_socket(const char *run_dir, const char *name, bool listening) {
    scoped_text char *folder = text_format("%s/" FOLDER, run_dir);
    scoped_fd int folder_fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int fd = folder_fd < 0 ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder_fd, name);
    if (!listening)
        return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -1 : take_fd(&fd);
    unlinkat(folder_fd, name, 0);
    return bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || listen(fd, SOMAXCONN) < 0 ? -1 : take_fd(&fd);
}

static void free_offer(uv_handle_t *poll) {
    free(poll->data);
}

/* The file stays as long as the container, since `docker cp` fails if the source of a mount is missing. */
static void withdraw(void *arg, const struct error *ignored) {
    struct offer *offer = arg;
    uv_close((uv_handle_t *)&offer->poll, free_offer);
    close(offer->fd);
    close(offer->listener_fd);
}

/* Nothing is ever read from a container here. */
static void on_guest(uv_poll_t *poll, int status, int events) {
    struct offer *offer = poll->data;
    scoped_fd int guest = accept4(offer->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (guest >= 0)
        descriptors_send(guest, "", 1, &offer->listener_fd, 1);
    backend_wait_cancel(offer->wait);
    withdraw(offer, NULL);
}

char *docker_listener_offer(struct backend_context *context, const char *id) {
    const char *run_dir = context->settings->run_dir;
    scoped_text char *folder = text_format("%s/" FOLDER, run_dir), *name = text_format("%s" OFFER_SUFFIX, id);
    mkdir(folder, 0700);
    scoped_text char *absolute = realpath(folder, NULL);
    if (!absolute || context->closing)
        return NULL;
    scoped_text char *path = text_format("%s/%s", absolute, name);
    scoped_fd int listener_fd = open_socket(run_dir, id, true), fd = open_socket(run_dir, name, true);
    /* The container's root may be another user of this machine. */
    if (listener_fd < 0 || fd < 0 || chmod(path, 0666) < 0)
        return NULL;
    struct offer *offer = memory_zeroed(sizeof *offer);
    if (uv_poll_init_socket(context->loop, &offer->poll, fd) < 0) {
        free(offer);
        return NULL;
    }
    offer->poll.data = offer;
    offer->fd = take_fd(&fd);
    offer->listener_fd = take_fd(&listener_fd);
    offer->wait = backend_after(context, OFFER_MS, withdraw, offer);
    uv_poll_start(&offer->poll, UV_READABLE, on_guest);
    return text_copy(path);
}

int docker_listener_dial(const char *run_dir, const char *id) {
    return open_socket(run_dir, id, false);
}

void docker_listener_remove(const char *run_dir, const char *id) {
    scoped_text char *path = text_format("%s/" FOLDER "/%s", run_dir, id);
    scoped_text char *offer_path = text_format("%s" OFFER_SUFFIX, path);
    unlink(offer_path);
    unlink(path);
}

void docker_listener_sweep(const char *run_dir, const struct sandbox_ref *listed, size_t count) {
    scoped_text char *path = text_format("%s/" FOLDER, run_dir);
    scoped_folder DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        size_t i = 0;
        while (i < count && strcmp(listed[i].id, entry->d_name) != 0)
            i++;
        struct stat info;
        if (i < count || !backend_id_is_valid(entry->d_name) ||
            fstatat(dirfd(folder), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) < 0 ||
            clock_wall_ms() / 1000 - info.st_mtime < STALE_AFTER_S)
            continue;
        scoped_fd int fd = open_socket(run_dir, entry->d_name, false);
        if (fd < 0 && errno == ECONNREFUSED)
            docker_listener_remove(run_dir, entry->d_name);
    }
}
