#include "worker/guest/job/installs.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/codec.h"
#include "worker/guest/io.h"
#include "worker/guest/job/calls.h"

#define MAX_WHEELS 256
#define MAX_WAITING_CLIENTS 64

static int listen_fd = -1;

static struct {
    int fd;
    enum { CLIENT_ASKING, CLIENT_WAITING, CLIENT_ANSWERED } state;
    struct channel channel;
    struct buffer unsent;
} client = {.fd = -1};

void installs_open(struct sandbox *sandbox) {
    char id[17];
    random_hex(id, sizeof id - 1); /* A sandbox with a network may share these names with others. */
    sandbox->install_socket = text_format("installs-%s", id);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t len = strlen(sandbox->install_socket);
    memcpy(address.sun_path + 1, sandbox->install_socket, len);
    listen_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    io_refuse_descriptors(listen_fd);
    if (bind(listen_fd, (struct sockaddr *)&address, (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + len)) <
            0 ||
        listen(listen_fd, MAX_WAITING_CLIENTS) < 0)
        close_fd(&listen_fd);
}

static void drop_client(struct job *job) {
    close_fd(&client.fd);
    buffer_free(&client.unsent);
    buffer_free(&client.channel.in);
    client.channel.part_left = 0;
    if (job->wheels.fd >= 0)
        tree_empty(job->wheels.fd); /* What an interrupted install left. */
    close_fd(&job->wheels.fd);
    free((char *)job->wheels.path);
    job->wheels.path = NULL;
}

static void flush(struct job *job) {
    if (io_send(client.fd, &client.unsent) < 0)
        drop_client(job);
}

/* Takes message. */
static void tell_client(struct job *job, json_t *message) {
    codec_encode(ENCODING_JSON, message, &client.unsent);
    buffer_append(&client.unsent, "\n", 1);
    json_decref(message);
    flush(job);
}

/* Takes answer. */
static void answer_client(struct job *job, json_t *answer) {
    client.state = CLIENT_ANSWERED;
    tell_client(job, answer);
}

static void refuse_client(struct job *job, const char *why) {
    tell_client(job, value_pack("{s{ssss}}", "error", "name", "InstallError", "message", why));
    drop_client(job);
}

static void accept_client(struct job *job) {
    scoped_fd int fd = accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    struct ucred peer;
    socklen_t peer_len = sizeof peer;
    /* A process outside the sandbox's PID namespace has no number here. */
    if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_len) < 0 || !peer.pid)
        return;
    client.fd = take_fd(&fd);
    client.state = CLIENT_ASKING;
    if (job->state != JOB_RUNNING || !job->kernel || !job->kernel->result) {
        refuse_client(job, "packages can be installed only while a job runs code; use a cell, a command or the "
                           "install op");
        return;
    }
    if (!job->sandbox->writable) /* `pip` runs from the driver's files, which a template's fork does without. */
        language_write_driver(&languages[0], job->sandbox, &(struct error){0});
    tell_client(job, must(json_object()));
}

/* The frame is made here, so that a client chooses none of its other fields. */
static void take_request(struct job *job, const json_t *request) {
    if (job_is_install(job) && value_get_int(request, "count", -1) != job->count) {
        refuse_client(job, "another install is under way");
        return;
    }
    /* An install op uses the job's own package list, because a refusal from the worker becomes that job's result. */
    json_t *packages = value_get(job_is_install(job) ? job->body : request, "packages");
    scoped_json json_t *frame =
        value_pack("{sssosO*sO*}", "type", "resolve", "call", json_sprintf("install-%lld", (long long)++job->installs),
                   "packages", packages, "python", value_get(request, "python"));
    if (!calls_fit(frame)) {
        refuse_client(job, "the request may take at most 512 KiB, 199900 items and 90 levels");
        return;
    }
    client.state = CLIENT_WAITING;
    job->resolving = json_incref(frame);
    job_emit(job, frame);
}

/* A client has one request. After the answer, whatever comes from it means that it has finished. */
static void read_client(struct job *job) {
    char chunk[16 * KIB];
    ssize_t len = read(client.fd, chunk, sizeof chunk);
    if (len < 0 && errno == EAGAIN)
        return;
    if (len <= 0 || client.state == CLIENT_ANSWERED) {
        drop_client(job);
        return;
    }
    buffer_append(&client.channel.in, chunk, (size_t)len);
    struct error err;
    scoped_json json_t *request = NULL;
    int found = channel_next(&client.channel, NULL, 0, &request, &err);
    if (found < 0)
        refuse_client(job, err.kind == ERROR_FULL ? "the sandbox has no memory for the request"
                                                  : "the request must be one line of JSON, of at most 1 MiB");
    else if (found && !value_has_text(request, "type", "resolve"))
        refuse_client(job, "the request's type must be resolve");
    else if (found)
        take_request(job, request);
}

/* A client that leaves while it waits keeps its turn, since the worker serves one install at a time. */
void installs_watch(struct watches *watches) {
    if (client.fd < 0)
        watches_add(watches, listen_fd, POLLIN);
    else if (client.state != CLIENT_WAITING)
        watches_add(watches, client.fd, client.unsent.len ? POLLOUT : POLLIN);
}

void installs_pump(struct job *job, const struct watches *watches) {
    if (client.fd < 0) {
        if (watches_readable(watches, listen_fd))
            accept_client(job);
    } else if (client.state != CLIENT_WAITING && client.unsent.len) {
        flush(job);
    } else if (client.state != CLIENT_WAITING && watches_readable(watches, client.fd)) {
        read_client(job);
    }
}

static void set_install_error(struct job *job, json_t *error) {
    json_decref(job->install_error);
    job->install_error = json_incref(error);
}

void installs_end_delivery(struct job *job, const struct failure *failure) {
    json_t *answer = job->installing;
    job->installing = NULL;
    if (failure) {
        json_object_del(answer, "paths");
        json_object_set_new(answer, "error", failure_to_map(failure));
    }
    job->took_effect |= !failure;
    set_install_error(job, value_get(answer, "error"));
    answer_client(job, answer);
}

static int begin_delivery(struct job *job, const json_t *wheels, struct failure *failure) {
    if (json_array_size(wheels) > MAX_WHEELS)
        return failure_set(failure, "error", "TooManyFiles", "an install may bring at most %d wheels", MAX_WHEELS);
    job->wheels.path = sandbox_folder(job->sandbox, "wheels");
    job->wheels.fd = open(job->wheels.path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (job->wheels.fd < 0)
        return failure_from_errno(failure, job->wheels.path);
    scoped_json json_t *files = must(json_array()), *paths = must(json_array());
    for (size_t i = 0; i < json_array_size(wheels); i++) {
        const char *filename = value_get_text(json_array_get(wheels, i), "filename");
        const char *source = value_get_text(json_array_get(wheels, i), "source");
        if (!filename || !source || strchr(filename, '/'))
            return failure_set(failure, "error", "FileError", "a wheel needs a plain filename and a source");
        json_array_append_new(files, value_pack("{ssss}", "path", filename, "uri", source));
        json_array_append_new(paths, json_sprintf("%s/%s", job->wheels.path, filename));
    }
    json_object_set(job->installing, "paths", paths);
    job->delivery = delivery_open(&job->wheels, files, failure);
    return job->delivery ? 0 : -1;
}

void installs_take_answer(struct job *job, const json_t *frame) {
    if (!job->resolving || !json_equal(value_get(job->resolving, "call"), value_get(frame, "call")))
        return;
    json_decref(job->resolving);
    job->resolving = NULL;
    set_install_error(job, value_get(frame, "error"));
    if (job->install_error) {
        answer_client(job, value_pack("{sO}", "error", job->install_error));
        return;
    }
    job->installing = value_pack("{sO*}", "warnings", value_get(frame, "warnings"));
    struct failure failure;
    if (begin_delivery(job, value_get(frame, "wheels"), &failure) < 0)
        installs_end_delivery(job, &failure);
}

void installs_advance(struct job *job) {
    struct failure failure;
    int outcome = job->installing ? job_deliver(job, &failure) : 0;
    if (outcome)
        installs_end_delivery(job, outcome < 0 ? &failure : NULL);
}

void installs_repeat(struct job *job) {
    if (job->resolving)
        job_emit(job, job->resolving);
}

void installs_close(struct job *job) {
    if (job->concurrent) /* The client is the current job's. */
        return;
    json_decref(job->resolving);
    json_decref(job->installing);
    job->resolving = job->installing = NULL;
    set_install_error(job, NULL);
    drop_client(job);
}
