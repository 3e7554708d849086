/* Reads the guest's command line, which a backend in worker/sandbox writes. docs/internals/guest.md describes each
 * option. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/wire/secure.h"

struct config {
    enum { MODE_SERVE, MODE_ATTACH, MODE_TEMPLATE, MODE_STAGE, MODE_DESCRIBE } mode;
    /* These point into argv, and all but the first two may be NULL. */
    const char *workspace, *state, *socket, *listener_from, *user, *home, *image_id, *alias;
    const char *tcp_address, *unset, *defaults_from, *to, *folders, *volumes;
    int64_t listen_fd, inbox_fd, oom_fd, kernel_fd; /* -1 if not given. */
    int64_t tcp_port, attach_uid, hello_ms, wait_ms;
    int64_t memory_mb, cpus, max_processes; /* 0 if not given. */
    bool rlimits, bwrap, own_tmp, writable, announce_stop, gvisor, no_redirect_dir;
    bool has_keys; /* Workers must then prove themselves. */
    struct secure_keys keys;
};

/* Also takes the keys out of the environment, where children would inherit them. */
int config_read(struct config *config, int argc, char **argv, struct error *err);
int config_set_keys(struct config *config, const char *hex, struct error *err);
socklen_t config_address(const struct config *config, struct sockaddr_un *address);
