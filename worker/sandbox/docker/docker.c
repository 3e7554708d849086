#include "worker/sandbox/docker/docker.h"

#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/docker/image_cache.h"
#include "worker/sandbox/docker/listener.h"
#include "worker/sandbox/gvisor_guest.h"
#include "worker/sandbox/proof.h"

void docker_stop_mounting(struct docker_site *docker, const struct error *why) {
    if (docker->may_mount)
        log_info("relayed", "{ssso}", "backend", "docker", "error", value_text(why->message, strlen(why->message)));
    docker->may_mount = false;
}

const struct docker_mounts *docker_find_mounts(struct docker_site *docker) {
    struct error err;
    if (docker->may_mount && docker_mounts_renew(&docker->mounts, docker->site.context->settings->run_dir, &err) < 0)
        docker_stop_mounting(docker, &err);
    return docker->may_mount ? &docker->mounts : NULL;
}

static void docker_close(struct site *site) {
    docker_mounts_free(&((struct docker_site *)site)->mounts);
    json_decref(((struct docker_site *)site)->mnt_is_empty);
    docker_endpoint_free(&((struct docker_site *)site)->endpoint);
    free(site);
}

static struct site *docker_open(struct backend_context *context, const char *address, struct error *err) {
    struct docker_variables variables = {getenv("DOCKER_HOST"), getenv("DOCKER_TLS_VERIFY"), getenv("DOCKER_CERT_PATH"),
                                         getenv("HOME")};
    struct docker_site *docker = memory_zeroed(sizeof *docker);
    *docker = (struct docker_site){.site = {.backend = &docker_backend, .context = context}, .remote = address};
    if (docker_endpoint_read(&docker->endpoint, &variables, address, err) < 0) {
        docker_close(&docker->site);
        return NULL;
    }
    const struct settings *settings = context->settings;
    docker->may_mount = docker->endpoint.unix_socket && settings && settings->docker_direct;
    if (!docker->endpoint.unix_socket)
        (void)snprintf(docker->site.address, sizeof docker->site.address, "%s", docker->endpoint.url);
    return &docker->site;
}

static int check_runtime(const struct settings *settings, const json_t *info, struct error *err) {
    const char *runtime = settings->docker_runtime, *usual = value_get_text(info, "DefaultRuntime");
    /* A name with dots is a containerd shim, which the engine does not list among its runtimes. */
    if (runtime && !strchr(runtime, '.') && !value_get(value_get(info, "Runtimes"), runtime))
        return error_set(err, ERROR_INVALID, "--docker-runtime: the engine has no runtime named %s", runtime);
    /* gVisor must be stated: a sandbox's id says whether it needs proof (proof.h), and is chosen without asking the
     * engine. */
    if (!runtime && gvisor_is_runtime(usual))
        return error_set(err, ERROR_INVALID, "the engine's default runtime is gVisor: say so with --docker-runtime %s",
                         usual);
    if (settings->nested_bwrap && gvisor_is_runtime(runtime))
        return error_set(err, ERROR_INVALID, "--nested-bwrap cannot go with gVisor as the runtime");
    return 0;
}

static void end_call(void *call, const struct docker_answer *answer, const struct error *err) {
    backend_call_end(call, err);
}

static void on_identified(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct backend_call *call = arg;
    struct docker_site *docker = (struct docker_site *)call->site;
    const struct settings *settings = call->site->context->settings;
    struct error err;
    if (failure || docker->remote)
        backend_call_end(call, failure);
    else if (check_runtime(settings, answer->json, &err) < 0)
        backend_call_end(call, &err);
    else if (strcmp(settings->backend, "docker") == 0)
        docker_find_image(docker, settings->image, true, end_call, call);
    else /* It is not the default backend, so its image is pulled when a job needs it. */
        backend_call_end(call, NULL);
}

static void docker_prepare(struct site *site, done_fn *done, void *arg) {
    docker_send((struct docker_site *)site, &(struct docker_request){0}, on_identified,
                backend_call_open(site, done, arg));
}

static void docker_probe(struct site *site, done_fn *done, void *arg) {
    struct docker_request request = {.path = "/_ping", .timeout_ms = HTTP_CONNECT_TIMEOUT_MS};
    docker_send((struct docker_site *)site, &request, end_call, backend_call_open(site, done, arg));
}

struct removal {
    struct backend_call *call;
    struct sandbox_ref ref;
};

static void on_removed(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct removal *removal = arg;
    backend_call_end(removal->call, err && err->kind == ERROR_GONE ? NULL : err);
    free(removal);
}

/* A conflict means that the container is being removed already, by itself or by another worker. */
static void on_deleted(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct removal *removal = arg;
    struct docker_site *docker = (struct docker_site *)removal->call->site;
    if (answer->status == 409)
        docker_ask(docker, "POST", removal->ref.id, "/wait?condition=removed", NULL, on_removed, removal);
    else
        on_removed(removal, answer, err);
}

void docker_remove(struct docker_site *docker, const char *id, done_fn *done, void *arg) {
    struct removal *removal = memory_zeroed(sizeof *removal);
    *removal = (struct removal){backend_call_open(&docker->site, done, arg), backend_ref(&docker->site, id)};
    if (docker->may_mount && proof_is_wanted(id))
        docker_listener_remove(docker->site.context->settings->run_dir, id);
    docker_ask(docker, "DELETE", id, "?force=true&v=true", NULL, on_deleted, removal);
}

static void docker_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    docker_remove((struct docker_site *)site, ref->id, done, arg);
}

struct listing {
    struct docker_site *docker;
    site_listed_fn *listed;
    void *arg;
};

static void on_listed(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct listing *listing = arg;
    struct docker_site *docker = listing->docker;
    size_t count = 0;
    struct sandbox_ref *refs = memory_zeroed((json_array_size(answer->json) + 1) * sizeof *refs);
    for (size_t i = 0; i < json_array_size(answer->json); i++) {
        const char *name = json_string_value(json_array_get(value_get(json_array_get(answer->json, i), "Names"), 0));
        if (name && *name == '/' && backend_id_is_valid(name + 1))
            refs[count++] = backend_ref(&docker->site, name + 1);
    }
    if (!err && docker->may_mount)
        docker_listener_sweep(docker->site.context->settings->run_dir, refs, count);
    listing->listed(listing->arg, refs, count, err);
    free(refs);
    free(listing);
}

static void docker_list(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed,
                        void *arg) {
    json_t *filters =
        value_pack("{s[s+s+]}", "label", DOCKER_LABEL_FLEET "=", fleet, DOCKER_LABEL_NAMESPACE "=", namespace);
    scoped_text char *path = docker_filtered_path("/containers/json?all=true", filters);
    struct listing *listing = memory_zeroed(sizeof *listing);
    *listing = (struct listing){.docker = (struct docker_site *)site, .listed = listed, .arg = arg};
    docker_send(listing->docker, &(struct docker_request){.path = path}, on_listed, listing);
}

const struct backend docker_backend = {
    .name = "docker",
    .open = docker_open,
    .prepare = docker_prepare,
    .create = docker_create,
    .connect = docker_connect,
    .destroy = docker_destroy,
    .list = docker_list,
    .close = docker_close,
    .probe = docker_probe,
    .probe_interval_ms = 1000,
    .may_hang = true,
    .list_images = docker_list_images,
    .is_pulling = docker_is_pulling,
    .check = docker_check,
    .remedy = "check DOCKER_*, --docker-runtime, --nested-bwrap and the limits; the engine's log says more",
};
