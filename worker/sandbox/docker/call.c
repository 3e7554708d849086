/* Sends one request to the Engine API, and turns the response into JSON or an error. Before the first request, and
 * again after an outage, it asks the engine for its API version and identity. */
#include <string.h>
#include <sys/param.h>
#include <sys/utsname.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/sandbox/docker/docker.h"
#include "worker/sandbox/local/free_memory.h"

#define OLDEST_MINOR_VERSION 40
#define DEFAULT_TIMEOUT_MS 60000
#define UPLOAD_PIECE_BYTES (64 * KIB)

struct docker_call {
    struct docker_site *docker;
    struct docker_request request; /* The call owns the strings in it. */
    char *body;
    struct http_call *http;
    size_t uploaded_bytes;
    docker_answered_fn *answered;
    void *arg;
};

struct http_route docker_route(const struct docker_site *docker) {
    const struct docker_endpoint *at = &docker->endpoint;
    return (struct http_route){.unix_socket = at->unix_socket,
                               .ca_file = at->ca_file,
                               .cert_file = at->cert_file,
                               .key_file = at->key_file,
                               .no_proxy = true};
}

static void call_free(struct docker_call *call) {
    free((char *)call->request.path);
    free((char *)call->request.header);
    free(call->body);
    free(call);
}

void docker_cancel(struct docker_call *call) {
    if (!call)
        return;
    http_cancel(call->http);
    call_free(call);
}

static void finish(struct docker_call *call, int status, json_t *json, const struct error *err) {
    call->answered(call->arg, &(struct docker_answer){.status = status, .json = json}, err);
    call_free(call);
}

/* Returns the body, if it is JSON. err->kind stays 0 on success. */
static json_t *read_response(struct docker_site *docker, const struct http_response *response,
                             const struct error *failure, struct error *err) {
    *err = (struct error){0};
    if (failure) {
        docker->known = false;
        error_set(err, ERROR_TRANSIENT, "the engine at %s: %s", docker->endpoint.name, failure->message);
        return NULL;
    }
    json_t *json = json_loadb(response->body.data, response->body.len, JSON_DECODE_ANY, NULL);
    if (response->status / 100 == 2 || response->status == 304) {
        docker->site.answers++;
        return json;
    }
    const char *message = value_get_text(json, "message");
    if (!message || strstr(message, "API version")) {
        docker->known = false;
        error_set(err, ERROR_TRANSIENT, "the engine at %s answered %d: %.*s", docker->endpoint.name, response->status,
                  (int)MIN(strcspn(response->body.data, "\n"), 200), response->body.data);
    } else if (response->status == 404 && strcasestr(message, "no such")) {
        error_set(err, ERROR_GONE, "%s", message);
    } else {
        error_set(err, response->status == 400 ? ERROR_INVALID : ERROR_TRANSIENT, "%s", message);
    }
    return json;
}

static void on_answered(void *arg, struct http_response *response, const struct error *failure) {
    struct docker_call *call = arg;
    struct error err;
    scoped_json json_t *json = read_response(call->docker, response, failure, &err);
    finish(call, failure ? 0 : response->status, json, err.kind ? &err : NULL);
}

static void on_piece(void *arg, const struct http_response *response, const char *bytes, size_t len) {
    struct docker_call *call = arg;
    call->request.data(call->arg, bytes, len);
}

static size_t tar_bytes(size_t guest_len) {
    return roundup(guest_len, DOCKER_TAR_BLOCK_BYTES) + 3 * DOCKER_TAR_BLOCK_BYTES;
}

/* In pieces, so that many sandboxes being made at once do not each hold a copy. */
static void upload_guest(void *arg) {
    struct docker_call *call = arg;
    char blocks[3 * DOCKER_TAR_BLOCK_BYTES] = {0};
    size_t guest_len;
    const char *guest = backend_guest(&guest_len);
    size_t len = MIN(guest_len - call->uploaded_bytes, UPLOAD_PIECE_BYTES);
    if (call->uploaded_bytes == 0) {
        docker_guest_tar_header(blocks, guest_len);
        http_write(call->http, blocks, DOCKER_TAR_BLOCK_BYTES);
    }
    if (len)
        http_write(call->http, guest + call->uploaded_bytes, len);
    else
        http_write(call->http, blocks, tar_bytes(guest_len) - DOCKER_TAR_BLOCK_BYTES - guest_len);
    call->uploaded_bytes += len;
}

static void transmit(struct docker_call *call, const char *path, struct http_request *request, http_done_fn *done) {
    struct docker_site *docker = call->docker;
    bool versioned = strcmp(path, "/_ping") != 0;
    scoped_text char *url =
        text_format("%s%s%s%s", docker->endpoint.url, versioned ? "/v" : "", versioned ? docker->version : "", path);
    request->url = url;
    request->route = docker_route(docker);
    request->timeout_ms = request->timeout_ms ? request->timeout_ms : DEFAULT_TIMEOUT_MS;
    call->http = http_send(docker->site.context->http, request, done, call);
}

static void send_request(struct docker_call *call) {
    const struct docker_request *wanted = &call->request;
    const char *headers[] = {wanted->sends_guest ? "Content-Type: application/x-tar" : "Content-Type: application/json",
                             wanted->header, NULL};
    size_t guest_len;
    backend_guest(&guest_len);
    transmit(call, wanted->path,
             &(struct http_request){.method = wanted->method,
                                    .headers = headers,
                                    .body = call->body,
                                    .body_len = call->body ? strlen(call->body) : 0,
                                    .writable = wanted->sends_guest ? upload_guest : NULL,
                                    .stream_len = (int64_t)tar_bytes(guest_len),
                                    .data = wanted->data ? on_piece : NULL,
                                    .max_bytes = wanted->data ? HTTP_UNLIMITED : 0,
                                    .timeout_ms = wanted->timeout_ms,
                                    .stall_ms = wanted->stall_ms},
             on_answered);
}

/* A socket or a loopback port may lead to a virtual machine or through a tunnel, so the engine must also describe this
 * machine's kernel and memory. */
static void note_machine(struct docker_site *docker, const json_t *info) {
    const char *host = strstr(docker->endpoint.url, "//") + 2;
    bool near = docker->endpoint.unix_socket || text_after(host, "127.") || text_after(host, "localhost:") ||
                text_after(host, "[::1]");
    struct utsname system;
    docker->site.total_mb = MAX(value_get_int(info, "MemTotal", 0), 0) >> 20;
    docker->site.local = near && uname(&system) == 0 && value_has_text(info, "KernelVersion", system.release) &&
                         docker->site.total_mb == free_memory_total_mb(PROC_FOLDER);
    docker->cgroup_sought = false;
}

/* The ID alone will not do: before version 23, all engines of a machine, and of its clones, share one. */
static void on_described(void *arg, struct http_response *response, const struct error *failure) {
    struct docker_call *call = arg;
    struct error err;
    scoped_json json_t *info = read_response(call->docker, response, failure, &err);
    if (!err.kind && !value_get_text(info, "ID"))
        error_set(&err, ERROR_TRANSIENT, "the engine at %s does not say who it is", call->docker->endpoint.name);
    if (err.kind) {
        err.kind = ERROR_TRANSIENT;
        finish(call, 0, NULL, &err);
        return;
    }
    scoped_json json_t *parts =
        value_pack("[OO?O?]", value_get(info, "ID"), value_get(info, "Name"), value_get(info, "DockerRootDir"));
    scoped_text char *identity = must(json_dumps(parts, JSON_COMPACT));
    backend_name_site(&call->docker->site, identity);
    const char *release = value_get_text(info, "ServerVersion");
    call->docker->kills_auto_removed =
        value_get_flag(info, "LiveRestoreEnabled") && release && strtol(release, NULL, 10) < 25;
    call->docker->lacks_swap_limit = json_is_false(value_get(info, "SwapLimit"));
    if (call->docker->may_mount)
        call->docker->may_mount = docker_may_mount(call->docker->site.context->settings, info);
    const char *registry = value_get_text(info, "IndexServerAddress");
    (void)snprintf(call->docker->default_registry, sizeof call->docker->default_registry, "%s",
                   registry ? registry : "");
    note_machine(call->docker, info);
    call->docker->known = true;
    if (call->request.path)
        send_request(call);
    else
        finish(call, response->status, info, NULL);
}

/* Podman imitates the API, but gives a new ID in each /info, so no worker would recognise another's site. At start
 * (no path) that stops the worker. Later it must not look as if a job were at fault. */
static void refuse_podman(const struct docker_call *call, struct error *err) {
    error_set(err, call->request.path ? ERROR_SYSTEM : ERROR_INVALID,
              "the engine at %s is Podman, which is not supported: it has no lasting identity, so no worker could "
              "adopt another's sessions. Use Docker Engine, or --backend bwrap",
              call->docker->endpoint.name);
}

/* No one version suits every engine, so speak the engine's own. The fields used here are the same in all. */
static void on_pinged(void *arg, struct http_response *response, const struct error *failure) {
    struct docker_call *call = arg;
    struct docker_site *docker = call->docker;
    struct error err;
    json_decref(read_response(docker, response, failure, &err));
    const char *version = http_header(response, "API-Version");
    if (err.kind)
        err.kind = ERROR_TRANSIENT;
    else if (http_header(response, "Libpod-API-Version") || http_header(response, "Libpod-Buildah-Version"))
        refuse_podman(call, &err);
    else if (!version || strlen(version) >= sizeof docker->version || version[strspn(version, "0123456789.")])
        error_set(&err, ERROR_SYSTEM, "what answers at %s is not a Docker engine", docker->endpoint.name);
    else if (strncmp(version, "1.", 2) == 0 && strtol(version + 2, NULL, 10) < OLDEST_MINOR_VERSION)
        error_set(&err, ERROR_SYSTEM, "the engine at %s has API %s; the oldest that works is 1.%d",
                  docker->endpoint.name, version, OLDEST_MINOR_VERSION);
    if (err.kind) {
        finish(call, 0, NULL, &err);
        return;
    }
    memcpy(docker->version, version, strlen(version) + 1);
    transmit(call, "/info", &(struct http_request){0}, on_described);
}

struct docker_call *docker_send(struct docker_site *docker, const struct docker_request *request,
                                docker_answered_fn *answered, void *arg) {
    struct docker_call *call = memory_zeroed(sizeof *call);
    *call = (struct docker_call){.docker = docker, .request = *request, .answered = answered, .arg = arg};
    call->request.path = request->path ? text_copy(request->path) : NULL;
    call->request.header = request->header ? text_copy(request->header) : NULL;
    call->body = request->json ? must(json_dumps(request->json, JSON_COMPACT)) : NULL;
    if (docker->known && request->path)
        send_request(call);
    else
        transmit(call, "/_ping", &(struct http_request){.timeout_ms = HTTP_CONNECT_TIMEOUT_MS}, on_pinged);
    return call;
}

struct docker_call *docker_ask(struct docker_site *docker, const char *method, const char *id, const char *action,
                               const json_t *json, docker_answered_fn *answered, void *arg) {
    scoped_text char *path = text_format("/containers/%s%s", id, action);
    return docker_send(docker, &(struct docker_request){.method = method, .path = path, .json = json}, answered, arg);
}
