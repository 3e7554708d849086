/* Creates a Docker sandbox in steps: find the image, create the container, check that the engine kept its limits,
 * upload the guest unless it is mounted, and start the container. */
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/docker/alias.h"
#include "worker/sandbox/docker/listener.h"
#include "worker/sandbox/local/cgroup.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/quota.h"

struct creation {
    struct docker_site *docker;
    const struct sandbox_spec *spec;
    struct error err, mount_error; /* mount_error is why the attempt with mounts failed. */
    bool mounted, has_guest;
    char *unchecked_image_id; /* Its /mnt must be looked into before the container starts. */
    created_fn *created;
    void *arg;
};

static void finish(void *arg, const struct error *ignored) {
    struct creation *creation = arg;
    struct sandbox_ref ref = backend_ref(&creation->docker->site, creation->spec->id);
    creation->created(creation->arg, creation->err.kind ? NULL : &ref, creation->err.kind ? &creation->err : NULL);
    free(creation->unchecked_image_id);
    free(creation);
}

static void on_image(void *arg, const struct docker_answer *answer, const struct error *err);

static void begin(void *arg, const struct error *ignored) {
    struct creation *creation = arg;
    docker_find_image(creation->docker, value_get_text(creation->spec->options, "image"), true, on_image, creation);
}

/* The engine may not see the worker's files, or may forbid mounts. Each says so in its own words, so only a second
 * try tells whether the mounts were the cause. */
static bool retries_without_mounts(struct creation *creation, const struct docker_answer *answer,
                                   const struct error *err) {
    if (!err || answer->status < 400 || !creation->mounted || creation->docker->site.context->closing)
        return false;
    creation->mounted = false;
    creation->mount_error = *err;
    docker_remove(creation->docker, creation->spec->id, begin, creation);
    return true;
}

/* A container that never started does not remove itself. An engine that has gone silent leaves it to the sweep. */
static bool gave_up(struct creation *creation, const struct error *err, const char *step) {
    if (!err)
        return false;
    creation->err = *err;
    if (err->kind == ERROR_GONE)
        creation->err.kind = ERROR_TRANSIENT;
    if (step)
        error_wrap(&creation->err, "%s", step);
    if (creation->docker->known)
        docker_remove(creation->docker, creation->spec->id, finish, creation);
    else
        finish(creation, NULL);
    return true;
}

/* The engine does not say under which cgroup it puts containers, but a running one shows it. A worker in another PID or
 * cgroup namespace finds no folder that is named after the container, and does without. */
static void on_running_inspected(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct creation *creation = arg;
    struct site *site = &creation->docker->site;
    const char *id = value_get_text(answer->json, "Id");
    long long pid = value_get_int(value_get(answer->json, "State"), "Pid", 0);
    scoped_text char *process = text_format(PROC_FOLDER "/%lld", pid);
    scoped_text char *membership = small_file_read(process, "cgroup");
    scoped_text char *folder = membership ? cgroup_memory_folder(CGROUP_MOUNT, membership) : NULL;
    const char *name = folder && id ? strrchr(folder, '/') : NULL;
    if (name && strstr(name, id))
        (void)snprintf(site->cgroup, sizeof site->cgroup, "%.*s", (int)(name - folder), folder);
    finish(creation, NULL);
}

static void on_started(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct creation *creation = arg;
    struct docker_site *docker = creation->docker;
    if (retries_without_mounts(creation, answer, err) || gave_up(creation, err, "start the container"))
        return;
    if (creation->mounted)
        docker->may_mount = docker->mounts_worked = true;
    else if (creation->mount_error.kind && !docker->mounts_worked)
        docker_stop_mounting(docker, &creation->mount_error);
    if (docker->site.local && !docker->cgroup_sought) {
        docker->cgroup_sought = true;
        docker_ask(docker, "GET", creation->spec->id, "/json", NULL, on_running_inspected, creation);
    } else {
        finish(creation, NULL);
    }
}

static void start(struct creation *creation) {
    docker_ask(creation->docker, "POST", creation->spec->id, "/start", NULL, on_started, creation);
}

static void on_uploaded(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct creation *creation = arg;
    if (!retries_without_mounts(creation, answer, err) && !gave_up(creation, err, "copy the guest into the container"))
        start(creation);
}

static void upload(struct creation *creation);

static void on_alias_checked(void *arg, const struct error *err) {
    struct creation *creation = arg;
    text_replace(&creation->unchecked_image_id, NULL);
    if (err && err->kind == ERROR_STALE)
        docker_remove(creation->docker, creation->spec->id, begin, creation);
    else if (!gave_up(creation, err, "look into the image's /mnt"))
        upload(creation);
}

static void upload(struct creation *creation) {
    if (creation->unchecked_image_id) {
        docker_alias_check(creation->docker, creation->spec->id, creation->unchecked_image_id, on_alias_checked,
                           creation);
        return;
    }
    if (creation->has_guest) {
        start(creation);
        return;
    }
    scoped_text char *path = text_format("/containers/%s/archive?path=" SANDBOX_GUEST_FOLDER, creation->spec->id);
    docker_send(creation->docker, &(struct docker_request){.method = "PUT", .path = path, .sends_guest = true},
                on_uploaded, creation);
}

static void on_inspected(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct creation *creation = arg;
    if (gave_up(creation, failure, "inspect the container"))
        return;
    __attribute__((cleanup(text_list_free))) struct text_list dropped = {0};
    docker_dropped_limits(answer->json, &dropped);
    for (size_t i = 0; i < dropped.count; i++) {
        if (value_get(creation->spec->stated, dropped.items[i])) {
            struct error err;
            error_set(&err, ERROR_INVALID, "sandbox.%s: cannot be enforced, because the Docker engine lacks that limit",
                      dropped.items[i]);
            gave_up(creation, &err, NULL);
            return;
        }
    }
    for (size_t i = 0; i < dropped.count && !creation->docker->warned; i++)
        log_warn("limit_dropped", "{ssss}", "backend", "docker", "option", dropped.items[i]);
    creation->docker->warned |= dropped.count > 0;
    upload(creation);
}

/* The engine drops a limit that its kernel lacks with only a warning, whose wording changes between versions. */
static void on_made(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct creation *creation = arg;
    if (retries_without_mounts(creation, answer, err) || gave_up(creation, err, "create the container"))
        return;
    if (json_array_size(value_get(answer->json, "Warnings")))
        docker_ask(creation->docker, "GET", creation->spec->id, "/json", NULL, on_inspected, creation);
    else
        upload(creation);
}

static void on_image(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct creation *creation = arg;
    if (err) {
        creation->err = *err;
        finish(creation, NULL);
        return;
    }
    const struct settings *settings = creation->docker->site.context->settings;
    scoped_json json_t *config = docker_container_config(settings, creation->spec, answer->json);
    text_replace(&creation->unchecked_image_id,
                 docker_alias_add(creation->docker, config) ? value_get_text(config, "Image") : NULL);
    if (creation->docker->kills_auto_removed)
        json_object_del(json_object_get(config, "HostConfig"), "AutoRemove");
    if (creation->docker->lacks_swap_limit) /* The nearest thing to a limit on swap. Only cgroup version 1 has it. */
        json_object_set_new(json_object_get(config, "HostConfig"), "MemorySwappiness", json_integer(0));
    const struct docker_mounts *mounts = creation->mount_error.kind ? NULL : docker_find_mounts(creation->docker);
    creation->mounted = mounts;
    creation->has_guest = mounts && mounts->guest;
    if (mounts && value_get_flag(creation->spec->options, "writable")) {
        scoped_text char *offer = docker_listener_offer(creation->docker->site.context, creation->spec->id);
        docker_add_writable_mounts(config, mounts, offer);
    } else if (mounts) {
        docker_add_mounts(config, mounts);
    }
    scoped_text char *path = text_format("/containers/create?name=%s", creation->spec->id);
    docker_send(creation->docker, &(struct docker_request){.method = "POST", .path = path, .json = config}, on_made,
                creation);
}

void docker_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    struct creation *creation = memory_zeroed(sizeof *creation);
    *creation = (struct creation){.docker = (struct docker_site *)site, .spec = spec, .created = created, .arg = arg};
    if (value_get_flag(spec->options, "writable") && site->context->settings->nested_bwrap) {
        error_set(&creation->err, ERROR_INVALID, "sandbox.writable: cannot be had from a worker with --nested-bwrap");
        finish(creation, NULL);
        return;
    }
    begin(creation, NULL);
}
