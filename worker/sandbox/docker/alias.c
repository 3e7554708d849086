#include "worker/sandbox/docker/alias.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/sandbox/quota.h"

#define MAX_KNOWN_IMAGES 4096
#define EMPTY_TAR_MAX_BYTES (4 * DOCKER_TAR_BLOCK_BYTES) /* mnt/, mnt/data/ and the two blocks that end it. */

struct check {
    struct docker_site *docker;
    struct docker_call *call;
    char *image_id;
    struct buffer tar;
    done_fn *done;
    void *arg;
};

bool docker_alias_add(const struct docker_site *docker, json_t *container_config) {
    const char *image_id = value_get_text(container_config, "Image"), *path;
    const json_t *mnt_is_empty = image_id ? value_get(docker->mnt_is_empty, image_id) : json_false();
    json_t *mounts = value_get(value_get(container_config, "HostConfig"), "Tmpfs"), *unused;
    if (!mounts || json_is_false(mnt_is_empty))
        return false;
    json_object_foreach (mounts, path, unused)
        if (strcmp(path, "/mnt") == 0 || text_after(path, "/mnt/"))
            return false;
    json_object_set_new(mounts, "/mnt", json_sprintf("size=4k,nr_inodes=2,uid=%d,gid=%d", SANDBOX_UID, SANDBOX_UID));
    scoped_json json_t *arguments = value_pack("[ss]", "--alias", "/mnt/data");
    json_array_extend(value_get(container_config, "Entrypoint"), arguments);
    return !mnt_is_empty;
}

static void finish(struct check *check, const struct error *err) {
    check->done(check->arg, err);
    buffer_free(&check->tar);
    free(check->image_id);
    free(check);
}

static void conclude(struct check *check, bool empty) {
    json_t **known = &check->docker->mnt_is_empty;
    if (!*known || json_object_size(*known) >= MAX_KNOWN_IMAGES) {
        json_decref(*known);
        *known = must(json_object());
    }
    json_object_set_new(*known, check->image_id, json_boolean(empty));
    finish(check, empty ? NULL : &(struct error){ERROR_STALE, "the image has files in /mnt"});
}

/* The files in /mnt may be gigabytes, so the answer is cut short. */
static void on_tar(void *arg, const char *bytes, size_t len) {
    struct check *check = arg;
    if (check->tar.len + len <= EMPTY_TAR_MAX_BYTES) {
        buffer_append(&check->tar, bytes, len);
        return;
    }
    docker_cancel(check->call);
    conclude(check, false);
}

/* A tar file's header begins with the name, and only a folder's ends in a slash. */
static void on_tar_ended(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct check *check = arg;
    if (err && answer->status != 404) {
        finish(check, err);
        return;
    }
    bool empty = true;
    for (size_t at = 0; at < check->tar.len; at += DOCKER_TAR_BLOCK_BYTES) {
        const char *name = check->tar.data + at;
        empty &= !*name || strcmp(name, "mnt/") == 0 || strcmp(name, "mnt/data/") == 0;
    }
    conclude(check, empty);
}

void docker_alias_check(struct docker_site *docker, const char *id, const char *image_id, done_fn *done, void *arg) {
    struct check *check = memory_zeroed(sizeof *check);
    *check = (struct check){.docker = docker, .image_id = text_copy(image_id), .done = done, .arg = arg};
    scoped_text char *path = text_format("/containers/%s/archive?path=/mnt", id);
    check->call = docker_send(docker, &(struct docker_request){.path = path, .data = on_tar}, on_tar_ended, check);
}
