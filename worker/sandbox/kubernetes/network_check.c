#include "worker/sandbox/kubernetes/network_check.h"

#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/address.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/policy.h"
#include "worker/sandbox/proof.h"

#define VALID_MS 3600000
#define WAIT_MS 600       /* How long a guest tries to connect. Each pod with no network starts that much later. */
#define PATIENCE_MS 10000 /* A policy may let the pod through only some time after it starts. */

struct waiter {
    done_fn *done;
    void *arg;
    struct waiter *next;
};

struct network_check {
    struct kube_site *kube;
    uv_poll_t poll;
    int fd, port; /* -1 and 0 until it listens. */
    char host[INET6_ADDRSTRLEN], target[INET6_ADDRSTRLEN + 20];
    int64_t valid_until_ms;

    /* While the check's pod exists, there is a waiter. */
    struct waiter *waiters;
    struct sandbox_ref ref;
    char secret[33];
    int64_t give_up_at_ms;
    struct error outcome;
};

/* A guest only connects, so there is nothing to read. */
static void on_connection(uv_poll_t *poll, int status, int events) {
    const struct network_check *check = poll->data;
    int fd = accept4(check->fd, NULL, NULL, SOCK_CLOEXEC);
    close_fd(&fd);
}

/* Connecting a datagram socket sends nothing, and chooses the address from which the peer would be reached. */
static int find_own_address(struct network_check *check, struct error *err) {
    struct address peer;
    if (address_parse(&peer, check->ref.handle, KUBE_GUEST_PORT, err) < 0)
        return -1;
    scoped_fd int fd = socket(peer.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, &peer.any, peer.len) < 0 || address_of_socket(fd, check->host) < 0)
        return error_errno(err, "find a route to the pod at %s", check->ref.handle);
    return 0;
}

/* A fixed port is shared, so that `doctor` can run beside a worker. */
static int start_listening(struct network_check *check, struct error *err) {
    const struct backend_context *context = check->kube->site.context;
    int64_t port = context->settings->kubernetes.check_port;
    struct address own;
    if (find_own_address(check, err) < 0 || address_parse(&own, check->host, port, err) < 0)
        return -1;
    scoped_fd int fd = socket(own.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &(int){port != 0}, sizeof(int)) < 0 ||
        bind(fd, &own.any, own.len) < 0 || listen(fd, SOMAXCONN) < 0 ||
        (check->port = address_of_socket(fd, check->host)) < 0 ||
        uv_poll_init_socket(context->loop, &check->poll, fd) < 0)
        return error_errno(err, "listen on --kubernetes-check-port %lld of %s", (long long)port, check->host);
    check->fd = take_fd(&fd);
    check->poll.data = check;
    uv_poll_start(&check->poll, UV_READABLE, on_connection);
    (void)snprintf(check->target, sizeof check->target, "port %d of %s", check->port, check->host);
    return 0;
}

/* Tells the waiters. Whatever is wrong with the check's pod, no job's options are at fault. */
static void report(void *arg, const struct error *undeleted) {
    struct network_check *check = arg;
    struct error err = check->outcome;
    struct waiter *waiter = check->waiters;
    check->waiters = NULL;
    if (err.kind) {
        error_wrap(&err, "check the pods' network");
        err.kind = err.kind == ERROR_INVALID ? ERROR_SYSTEM : err.kind;
    } else {
        check->valid_until_ms = clock_steady_ms() + VALID_MS;
        log_info("network_check_ready", "{sssi}", "address", check->host, "port", check->port);
    }
    for (struct waiter *next; waiter; waiter = next) {
        next = waiter->next;
        waiter->done(waiter->arg, err.kind ? &err : NULL);
        free(waiter);
    }
}

static void conclude(struct network_check *check, const struct error *err) {
    check->outcome = err ? *err : (struct error){0};
    kube_delete_pod(check->kube, check->ref.id, report, check);
}

static void ask_guest(struct network_check *check);

static void on_prepared(void *arg, const json_t *answer, const struct error *failure) {
    struct network_check *check = arg;
    struct error err;
    if (failure || value_get_flag(answer, "reached")) {
        conclude(check, failure);
    } else if (clock_steady_ms() < check->give_up_at_ms) {
        ask_guest(check);
    } else {
        error_set(&err, ERROR_SYSTEM,
                  "a pod with the label " KUBE_LABEL_NETWORK "=" KUBE_CHECK " cannot reach the worker's listener on "
                  "%s, so a sandbox's failure to do so would prove nothing; let it through",
                  check->target);
        conclude(check, &err);
    }
}

static void ask_guest(struct network_check *check) {
    scoped_json json_t *frame = value_pack("{ss}", "type", "prepare");
    network_check_add_target(check, frame);
    kube_prepare_guest(check->kube, &check->ref, check->secret, frame, on_prepared, check);
}

static void on_started(void *arg, const json_t *pod, const struct error *failure) {
    struct network_check *check = arg;
    struct error err;
    if (failure) {
        check->outcome = *failure;
        report(check, NULL);
        return;
    }
    check->ref = kube_ref(check->kube, pod);
    check->give_up_at_ms = clock_steady_ms() + PATIENCE_MS;
    if (check->fd < 0 && start_listening(check, &err) < 0)
        conclude(check, &err);
    else
        ask_guest(check);
}

static void start_pod(struct network_check *check) {
    const struct settings *settings = check->kube->site.context->settings;
    scoped_json json_t *stated = value_pack("{ss}", "backend", kubernetes_backend.name);
    scoped_json json_t *options = policy_options(settings, stated);
    char id[sizeof check->ref.id] = "sandfleet-check-";
    random_hex(id + strlen(id), 16);
    proof_mark_id(id, sizeof id, settings, options);
    random_hex(check->secret, sizeof check->secret - 1);
    struct sandbox_spec spec = {.id = id, .options = options, .secret = check->secret};
    kube_start_pod(check->kube, kube_check_manifest(settings, &spec), on_started, check);
}

struct network_check *network_check_open(struct kube_site *kube) {
    struct network_check *check = memory_zeroed(sizeof *check);
    *check = (struct network_check){.kube = kube, .fd = -1};
    return check;
}

void network_check_await(struct network_check *check, done_fn *done, void *arg) {
    if (clock_steady_ms() < check->valid_until_ms) {
        done(arg, NULL);
        return;
    }
    struct waiter *waiter = memory_zeroed(sizeof *waiter);
    *waiter = (struct waiter){.done = done, .arg = arg};
    LL_APPEND(check->waiters, waiter);
    if (check->waiters == waiter)
        start_pod(check);
}

void network_check_add_target(const struct network_check *check, json_t *frame) {
    json_object_update_new(frame,
                           value_pack("{sssisi}", "address", check->host, "port", check->port, "wait_ms", WAIT_MS));
}

const char *network_check_target(const struct network_check *check) {
    return check->target;
}

static void free_check(uv_handle_t *poll) {
    free(poll->data);
}

void network_check_close(struct network_check *check) {
    if (check->fd < 0) {
        free(check);
        return;
    }
    uv_close((uv_handle_t *)&check->poll, free_check);
    close_fd(&check->fd);
}
