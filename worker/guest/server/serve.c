#include "worker/guest/server/serve.h"

#include <signal.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/guest/channels/channels.h"
#include "worker/guest/channels/egress.h"
#include "worker/guest/checkpoint/transfer.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/io.h"
#include "worker/guest/job/children.h"
#include "worker/guest/job/concurrent.h"
#include "worker/guest/job/dispatch.h"
#include "worker/guest/job/installs.h"
#include "worker/guest/process/gvisor.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/limiter.h"
#include "worker/guest/process/starvation.h"
#include "worker/guest/server/admission.h"
#include "worker/guest/server/inbox.h"
#include "worker/guest/server/journal.h"
#include "worker/guest/server/preparation.h"
#include "worker/guest/server/stop_signal.h"

#define MAX_CONNECTIONS 16
#define EPHEMERAL_MS 1000
#define PAUSED_MAX_MS 300000 /* Longer than a snapshot may take. */
#define LONGEST_LINGER_MS ((int64_t)1 << 42)

struct server {
    struct config config;
    struct sandbox sandbox;
    struct kernels kernels;
    struct programs programs;
    struct job job;
    struct concurrent concurrent;
    struct channels channels;
    struct transfer transfer;
    struct journal journal;
    int listen_fd, children_fd, stop_fd;
    int warming_fd; /* Gets the answer to `warm` once Python has started. */
    struct connection connections[MAX_CONNECTIONS], *owner;
    bool welcomed[MAX_CONNECTIONS]; /* As the owner, or as an observer. */
    bool proxies[MAX_CONNECTIONS];  /* Its hello offered to take the connections to the proxy. */
    int64_t era, epoch, linger_ms, active_ms, orphaned_ms;
    bool ephemeral, stopping, dismissed;
    bool paused; /* No message has come since `pause`, so the workers' silence is expected. */
};

static void send_new(struct connection *connection, json_t *frame) {
    connection_send(connection, frame);
    json_decref(frame);
}

static void end_connection(struct server *server, struct connection *connection) {
    connection->ending = true;
    concurrent_detach(&server->concurrent, connection);
    channels_drop(&server->channels, connection);
    if (connection != server->owner)
        return;
    server->owner = NULL;
    server->orphaned_ms = clock_steady_ms();
    dispatch_detach(&server->job);
    transfer_abandon(&server->transfer);
}

static void refuse(struct server *server, struct connection *connection, const char *reason, const char *message) {
    send_new(connection, value_pack("{sssssssI}", "type", "refused", "reason", reason, "message", message, "epoch",
                                    (json_int_t)server->epoch));
    end_connection(server, connection);
}

static bool take_epoch(struct server *server, struct connection *connection, int64_t epoch) {
    if (epoch < server->epoch) {
        refuse(server, connection, "stale", "a later owner has taken the sandbox");
        return false;
    }
    server->epoch = epoch;
    return true;
}

/* Whether the frame may depend on a write that Redis has lost. Workers of release 0.1 send no era. */
static bool is_from_earlier_era(const struct server *server, const json_t *frame) {
    return value_get_int(frame, "era", server->era) < server->era;
}

static bool take_claim(struct server *server, struct connection *connection, const json_t *run) {
    if (!is_from_earlier_era(server, run))
        return take_epoch(server, connection, value_get_int(run, "epoch", server->epoch));
    refuse(server, connection, "stale", "the claim is from before Redis failed over");
    return false;
}

static void take_recall(struct server *server, struct connection *connection, const json_t *recall) {
    int64_t era = value_get_int(recall, "era", 0);
    server->era = era > server->era ? era : server->era;
    send_new(connection, journal_to_frame(&server->journal, &server->job, value_get_int(recall, "after", 0)));
}

static void welcome(struct server *server, struct connection *connection, const json_t *hello) {
    server->welcomed[connection - server->connections] = true;
    server->proxies[connection - server->connections] = value_get(hello, "egress");
    send_new(connection, value_pack("{sssisIsIsbso*}", "type", "welcome", "version", GUEST_PROTOCOL_VERSION, "epoch",
                                    (json_int_t)server->epoch, "count", (json_int_t)server->job.count, "running",
                                    server->job.state == JOB_RUNNING, "journal",
                                    value_get_flag(hello, "journal") ? json_true() : NULL));
    if (server->stopping)
        send_new(connection, value_pack("{ss}", "type", "stopping"));
}

static void announce_stop(struct server *server) {
    server->stopping = true;
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        if (server->welcomed[i])
            send_new(&server->connections[i], value_pack("{ss}", "type", "stopping"));
}

/* Applies the session's options. Only the first call has any effect. */
static void take_options(struct server *server, const json_t *frame) {
    if (server->sandbox.options)
        return;
    sandbox_take_options(&server->sandbox, frame);
    server->channels.proxy_fd = egress_open(&server->sandbox, frame);
    installs_open(&server->sandbox);
    if (server->sandbox.writable && value_get_flag(frame, "restoring")) /* A restore would kill the kernel. */
        return;
    struct error ignored; /* The first job that needs Python reports it. */
    kernel_start(kernels_find(&server->kernels, "python"), &server->sandbox, &ignored);
}

static void take_hello(struct server *server, struct connection *connection, const json_t *hello) {
    if (value_get_int(hello, "version", 0) != GUEST_PROTOCOL_VERSION) {
        refuse(server, connection, "version", "the guest speaks another version of the protocol");
        return;
    }
    if (value_get_flag(hello, "observer")) {
        welcome(server, connection, hello);
        return;
    }
    if (!take_epoch(server, connection, value_get_int(hello, "epoch", 0)))
        return;
    if (server->owner && server->owner != connection) {
        send_new(server->owner, value_pack("{sssI}", "type", "replaced", "epoch", (json_int_t)server->epoch));
        end_connection(server, server->owner);
    }
    server->owner = connection;
    int64_t linger_ms = value_get_int(hello, "linger_ms", server->linger_ms);
    server->linger_ms = linger_ms < 0 || linger_ms > LONGEST_LINGER_MS ? LONGEST_LINGER_MS : linger_ms;
    server->ephemeral = value_get_flag(hello, "ephemeral");
    welcome(server, connection, hello);
    connection_flush(connection);
    take_options(server, hello);
}

static void take_exit(struct server *server, struct connection *connection) {
    server->dismissed = true;
    send_new(connection, value_pack("{ss}", "type", "exiting"));
}

static void pass_on_frame(struct server *server, struct connection *connection, const json_t *frame) {
    transfer_take_frame(&server->transfer, frame, connection_send, connection);
    if (!is_from_earlier_era(server, frame)) /* After such an `ack`, Redis may still want the result. */
        dispatch_take_frame(&server->job, frame, connection_send, connection);
    journal_take_frame(&server->journal, &server->job, frame);
}

static void take_routed_frame(struct server *server, struct connection *connection, const json_t *frame) {
    if (!channels_take_frame(&server->channels, connection, frame))
        concurrent_take_frame(&server->concurrent, frame, connection_send, connection);
}

static void take_frame(struct server *server, struct connection *connection, const json_t *frame) {
    const bool *welcomed = &server->welcomed[connection - server->connections];
    if (value_has_text(frame, "type", "hello"))
        take_hello(server, connection, frame);
    else if (value_has_text(frame, "type", "recall"))
        take_recall(server, connection, frame);
    else if (value_has_text(frame, "type", "prepare") && !server->sandbox.options)
        send_new(connection, preparation_answer(&server->sandbox, frame));
    else if (value_has_text(frame, "type", "exit"))
        take_exit(server, connection);
    else if (!*welcomed)
        return;
    else if (value_has_text(frame, "type", "ping"))
        send_new(connection, value_pack("{sssO*}", "type", "pong", "nonce", value_get(frame, "nonce")));
    else if (value_get(frame, "route"))
        take_routed_frame(server, connection, frame);
    else if (connection == server->owner &&
             (!value_has_text(frame, "type", "run") || take_claim(server, connection, frame)))
        pass_on_frame(server, connection, frame);
    /* A worker that only reads the journal is not using the sandbox. */
    if (connection == server->owner || value_get(frame, "route") || value_has_text(frame, "type", "ping"))
        server->active_ms = clock_steady_ms();
}

/* A free slot; or else that of the oldest connection without a hello; or else that of the oldest observer. */
static size_t choose_slot(const struct server *server) {
    size_t chosen = server->owner == server->connections;
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        bool older = server->connections[i].accepted_ms < server->connections[chosen].accepted_ms;
        if (&server->connections[i] != server->owner &&
            (server->welcomed[i] == server->welcomed[chosen] ? older : !server->welcomed[i]))
            chosen = i;
    }
    return chosen;
}

static void close_connection(struct server *server, struct connection *connection) {
    end_connection(server, connection);
    connection_close(connection);
    server->welcomed[connection - server->connections] = false;
}

static void add_connection(struct server *server, const struct connection *admitted) {
    struct connection *place = &server->connections[choose_slot(server)];
    close_connection(server, place);
    *place = *admitted;
    place->accepted_ms = clock_steady_ms();
}

static void take_connect(struct server *server, const json_t *message, int fd) {
    struct connection admitted = {.fd = fd, .token = json_incref(value_get(message, "token"))};
    if (server->config.has_keys)
        admitted.secure = secure_open(SECURE_GUEST, &server->config.keys, &admitted.out);
    connection_read(&admitted);
    add_connection(server, &admitted);
}

static void take_resume(struct server *server, const json_t *message, int fd) {
    for (struct connection *each = server->connections; each < server->connections + MAX_CONNECTIONS; each++) {
        if (each->paused_ms && json_equal(each->token, value_get(message, "token"))) {
            connection_resume(each, fd);
            return;
        }
    }
    close(fd);
}

/* No frame is taken from a paused connection, so the count stays as it is until one resumes. */
static const char *take_pause(struct server *server, const json_t *message) {
    if (server->job.state == JOB_RUNNING || value_get_int(message, "count", -1) != server->job.count)
        return "another job has started";
    if (server->transfer.state != TRANSFER_NONE || server->transfer.variables.kernel)
        return "a checkpoint is being written";
    server->active_ms = clock_steady_ms();
    server->paused = true;
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        if (server->connections[i].fd >= 0)
            connection_pause(&server->connections[i], server->active_ms);
    return NULL;
}

/* Gives a sandbox that was restored from a snapshot a new identity. It must keep nothing that would let a worker
 * mistake it for the original. */
static const char *take_renew(struct server *server, const json_t *message) {
    const char *keys = value_get_text(message, "keys");
    if (server->job.state == JOB_RUNNING || (keys != NULL) != server->config.has_keys ||
        (keys && config_set_keys(&server->config, keys, &(struct error){0}) < 0)) {
        server->dismissed = true;
        return "it cannot take that identity";
    }
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        close_connection(server, &server->connections[i]);
    dispatch_forget(&server->job);
    journal_clear(&server->journal);
    server->job.count = server->era = server->epoch = 0;
    server->ephemeral = false;
    server->linger_ms = server->config.hello_ms;
    server->active_ms = clock_steady_ms();
    struct kernel *python = kernels_find(&server->kernels, "python");
    scoped_json json_t *reseed = value_pack("{sssb}", "type", "reseed", "all", value_get_flag(message, "reseed"));
    for (struct kernel *each = server->kernels.items; each < server->kernels.items + server->kernels.count; each++)
        if (each->language == python->language && each->state != KERNEL_DOWN)
            kernel_send(each, reseed, &(struct error){0});
    return NULL;
}

static void end_warming(struct server *server) {
    enum kernel_state state = kernels_find(&server->kernels, "python")->state;
    if (server->warming_fd >= 0 && state != KERNEL_STARTING)
        inbox_answer(take_fd(&server->warming_fd), state == KERNEL_READY ? NULL : "Python did not start");
}

static void read_inbox(struct server *server) {
    int fd;
    scoped_json json_t *message = inbox_next(server->listen_fd, &fd);
    if (message && server->paused) {
        server->paused = false;
        server->active_ms = clock_steady_ms();
    }
    if (value_has_text(message, "type", "connect")) {
        take_connect(server, message, fd);
    } else if (value_has_text(message, "type", "resume")) {
        take_resume(server, message, fd);
    } else if (value_has_text(message, "type", "pause")) {
        inbox_answer(fd, take_pause(server, message));
    } else if (value_has_text(message, "type", "renew")) {
        inbox_answer(fd, take_renew(server, message));
    } else if (value_has_text(message, "type", "warm") && server->warming_fd < 0) {
        server->warming_fd = fd;
        take_options(server, message);
    } else if (message) {
        inbox_answer(fd, "it does not know that message");
    }
}

static void accept_connection(struct server *server) {
    struct connection admitted;
    if (server->config.inbox_fd >= 0)
        read_inbox(server);
    else if (admission_next(&server->sandbox, &admitted))
        add_connection(server, &admitted);
}

static json_t *next_frame(struct server *server, struct connection *connection) {
    if (server->welcomed[connection - server->connections] && channels_take_data(&server->channels, connection))
        server->active_ms = clock_steady_ms();
    return connection_next(connection);
}

static void serve_connection(struct server *server, struct connection *connection, const struct watches *watches) {
    if (watches_readable(watches, connection->fd))
        connection_read(connection);
    bool held_back;
    do {
        for (json_t *frame; (frame = next_frame(server, connection)); json_decref(frame))
            take_frame(server, connection, frame);
        held_back = connection_is_congested(connection);
        connection_flush(connection);
    } while (held_back && !connection_is_congested(connection));
    if (connection->ending)
        end_connection(server, connection);
    if (connection->ending && !connection->out.len)
        close_connection(server, connection);
}

static int64_t exit_ms(const struct server *server) {
    int64_t linger_ms = server->linger_ms + (server->paused ? PAUSED_MAX_MS : 0);
    int64_t idle_ms = server->job.state == JOB_RUNNING ? INT64_MAX : server->active_ms + linger_ms;
    int64_t orphan_ms = server->ephemeral && !server->owner ? server->orphaned_ms + EPHEMERAL_MS : INT64_MAX;
    return server->dismissed ? 0 : idle_ms < orphan_ms ? idle_ms : orphan_ms;
}

/* Chooses the connection that serves the proxy: the owner's, or else an observer's, so that spawned programs need not
 * wait for the session's next job. */
static struct connection *choose_proxy(struct server *server) {
    struct connection *chosen = NULL;
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        struct connection *each = &server->connections[i];
        if (server->welcomed[i] && server->proxies[i] && !each->ending && (!chosen || each == server->owner))
            chosen = each;
    }
    return chosen;
}

static struct server the_server;

/* Keeps the links alive during a long turn of the loop. A worker gives up on a silent guest, and the guest reads no
 * pings until the turn is over. */
static void send_unasked_pongs(void) {
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        struct connection *connection = &the_server.connections[i];
        if (!the_server.welcomed[i] || connection->ending)
            continue;
        if (!connection->out.len)
            send_new(connection, value_pack("{sssb}", "type", "pong", "unasked", true));
        connection_flush(connection);
    }
}

static void turn(struct server *server, int64_t now_ms) {
    struct watches watches;
    watches.count = 0;
    watches.until_ms = exit_ms(server);
    watches_add(&watches, server->listen_fd, POLLIN);
    watches_add(&watches, server->children_fd, POLLIN);
    watches_add(&watches, server->stop_fd, POLLIN);
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        connection_watch(&server->connections[i], &watches);
    kernels_watch(&server->kernels, &watches, now_ms);
    programs_watch(&server->programs, &watches, now_ms);
    channels_watch(&server->channels, choose_proxy(server), &watches);
    dispatch_watch(&server->job, &watches);
    installs_watch(&watches);
    concurrent_watch(&server->concurrent, &watches);
    transfer_watch(&server->transfer, &watches);
    disk_watch(&watches);
    limiter_watch(&watches, server->job.state == JOB_RUNNING);
    int64_t wait_ms = watches.until_ms > now_ms ? watches.until_ms - now_ms : 0;
    starvation_end_work();
    poll(watches.fds, watches.count, wait_ms < INT32_MAX ? (int)wait_ms : INT32_MAX);
    starvation_begin_work(send_unasked_pongs);

    /* Kernels come first, so that what one wrote between jobs is gone before the next begins. */
    now_ms = clock_steady_ms();
    const struct kernel *busy = server->job.kernel ? server->job.kernel : server->transfer.variables.kernel;
    bool child_exited = watches_readable(&watches, server->children_fd);
    if (headroom_enforce(now_ms, child_exited) || child_exited) /* Before anything that takes memory. */
        children_reap(server->children_fd, &server->job);
    limiter_enforce(now_ms);
    if (disk_enforce(now_ms))
        children_reap(server->children_fd, &server->job);
    kernels_pump(&server->kernels, busy, &watches, now_ms);
    programs_pump(&server->programs, &watches, now_ms);
    channels_pump(&server->channels, &watches, now_ms);
    installs_pump(&server->job, &watches);
    /* Concurrent jobs must see a program's end before a job reuses its name. */
    concurrent_advance(&server->concurrent);
    transfer_advance(&server->transfer);
    if (server->job.state == JOB_RUNNING) {
        dispatch_advance(&server->job);
        server->active_ms = clock_steady_ms();
    }
    if (watches_readable(&watches, server->stop_fd) && stop_signal_has_come(server->stop_fd) && !server->stopping)
        announce_stop(server);
    if (watches_readable(&watches, server->listen_fd))
        accept_connection(server);
    end_warming(server);
    for (struct connection *each = server->connections; each < server->connections + MAX_CONNECTIONS; each++) {
        if (each->fd >= 0)
            serve_connection(server, each, &watches);
        else if (each->paused_ms && now_ms - each->paused_ms > PAUSED_MAX_MS)
            close_connection(server, each);
    }
    concurrent_advance(&server->concurrent); /* The current job may have spawned a program, or ended them all. */
}

void serve_report_defect(const char *message) {
    struct connection *owner = the_server.owner;
    if (!owner)
        return;
    send_new(owner, value_pack("{ssso}", "type", "defect", "message", value_text(message, strlen(message))));
    io_write_all(owner->fd, owner->out.data, owner->out.len);
}

/* A sandbox that is restored long after its snapshot wakes up past its exit time. So read the inbox first, where a
 * `renew` may be waiting. */
static bool is_time_up(struct server *server) {
    if (clock_steady_ms() >= exit_ms(server) && server->config.inbox_fd >= 0)
        read_inbox(server);
    return clock_steady_ms() >= exit_ms(server);
}

int serve(const struct config *given, struct error *err) {
    struct server *server = &the_server;
    server->config = *given;
    server->warming_fd = -1;
    const struct config *config = &server->config;
    (void)signal(SIGPIPE, SIG_IGN);
    server->listen_fd = config->inbox_fd >= 0 ? inbox_open((int)config->inbox_fd, err) : admission_open(config, err);
    if (server->listen_fd < 0 || sandbox_open(&server->sandbox, config, err) < 0)
        return -1;
    server->children_fd = children_open(err);
    if (server->children_fd < 0)
        return -1;
    server->stop_fd = config->announce_stop ? stop_signal_open(err) : -1;
    if (config->announce_stop && server->stop_fd < 0)
        return -1;
    gvisor_shield_guest();
    kernels_init(&server->kernels);
    kernels_find(&server->kernels, "python")->forked_fd = (int)config->kernel_fd;
    server->channels.proxy_fd = -1;
    server->programs.sandbox = &server->sandbox;
    job_init(&server->job, &server->sandbox, &server->kernels, &server->programs);
    server->concurrent.current = &server->job;
    transfer_init(&server->transfer, &server->job);
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        server->connections[i].fd = -1;
    server->active_ms = clock_steady_ms();
    server->linger_ms = config->hello_ms;
    while (!is_time_up(server))
        turn(server, clock_steady_ms());
    if (getpid() != 1) /* If the guest is PID 1, its exit kills the other processes anyway. */
        processes_kill_all();
    return 0;
}
