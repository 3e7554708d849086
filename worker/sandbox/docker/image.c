/* Finds an image on the engine, and pulls it if it is missing. All sandboxes that wait for the same image share one
 * pull. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <utlist.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/policy.h"
#include "worker/offload/files.h"
#include "worker/sandbox/docker/docker.h"
#include "worker/sandbox/docker/login.h"

#define PULL_TIMEOUT_MS ((int64_t)3600 * 1000)
#define PULL_STALL_MS ((int64_t)300 * 1000)
#define PROGRESS_LINE_MAX_BYTES (64 * KIB)

struct search {
    struct docker_site *docker;
    char *image;
    bool may_pull, pulled;
    unsigned pulls_done; /* The site's, when the engine was last asked. */
    docker_answered_fn *found;
    void *arg;
    struct search *next;
};

struct docker_pull {
    struct search *searches; /* At least one, and all for the same image. */
    struct buffer line;
    struct error err;
    struct error login_error; /* Why a saved login was not used. Its kind is 0 if nothing is wrong. */
    struct docker_pull *next;
};

static void inspect(struct search *search);

static void end_search(struct search *search, const struct docker_answer *answer, const struct error *err) {
    search->found(search->arg, answer, err);
    free(search->image);
    free(search);
}

/* A pull that fails after it has begun still has status 200, and says so in one of its lines of progress. */
static void on_progress(void *arg, const char *bytes, size_t len) {
    struct docker_pull *pull = arg;
    buffer_append(&pull->line, bytes, len);
    for (const char *end; (end = memchr(pull->line.data, '\n', pull->line.len));) {
        size_t line_len = (size_t)(end - pull->line.data) + 1;
        scoped_json json_t *line = json_loadb(pull->line.data, line_len, 0, NULL);
        const char *message = value_get_text(value_get(line, "errorDetail"), "message");
        if (message)
            error_set(&pull->err, ERROR_TRANSIENT, "%s", message);
        buffer_consume(&pull->line, line_len);
    }
    if (pull->line.len > PROGRESS_LINE_MAX_BYTES)
        buffer_free(&pull->line);
}

static void on_pulled(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct docker_pull *pull = arg;
    assert(pull->searches);
    struct error err = failure ? *failure : pull->err;
    LL_DELETE(pull->searches->docker->pulls, pull);
    if (err.kind) {
        err.kind = answer->status / 100 == 4 && answer->status != 429 ? ERROR_INVALID : ERROR_TRANSIENT;
        if (pull->login_error.kind)
            error_wrap(&err, "with no login (%s)", pull->login_error.message);
        error_wrap(&err, "pull the image %s", pull->searches->image);
    } else {
        log_info("pulled", "{ss}", "image", pull->searches->image);
        pull->searches->docker->pulls_done++;
    }
    while (pull->searches) {
        struct search *search = pull->searches;
        pull->searches = search->next;
        search->pulled = true;
        if (err.kind)
            end_search(search, answer, &err);
        else
            inspect(search);
    }
    buffer_free(&pull->line);
    free(pull);
}

/* The header that carries the saved login for the image's registry, to be freed; or NULL, with `why` set if there is
 * a login that cannot be used. */
static char *saved_login(const struct docker_site *docker, const char *image, struct error *why) {
    const char *folder = getenv("DOCKER_CONFIG"), *home = getenv("HOME");
    scoped_text char *path = folder && *folder ? text_format("%s/config.json", folder)
                                               : text_format("%s/.docker/config.json", home ? home : "");
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        if (errno != ENOENT && errno != ENOTDIR)
            error_errno(why, "open Docker's config.json");
        return NULL;
    }
    scoped_buffer struct buffer config = {0};
    if (files_read(fd, 0, LOGIN_CONFIG_MAX_BYTES + 1, &config, why) < 0) {
        error_wrap(why, "Docker's config.json");
        return NULL;
    }
    return docker_login_header(config.data, config.len, image, docker->default_registry, why);
}

static void join_pull(struct search *search) {
    struct docker_pull *pull = search->docker->pulls;
    while (pull && strcmp(pull->searches->image, search->image) != 0)
        pull = pull->next;
    if (pull) {
        LL_APPEND(pull->searches, search);
        return;
    }
    pull = memory_zeroed(sizeof *pull);
    pull->searches = search;
    LL_PREPEND(search->docker->pulls, pull);
    scoped_text char *login = saved_login(search->docker, search->image, &pull->login_error);
    const char *login_error = pull->login_error.kind ? pull->login_error.message : NULL;
    log_write(login_error ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "pulling", "{ssss*}", "image", search->image,
              "login_error", login_error);
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "/images/create?fromImage=");
    http_escape(&path, search->image, NULL);
    const char *slash = strrchr(search->image, '/');
    if (!strchr(slash ? slash : search->image, ':')) /* Without a tag, the engine would pull them all. */
        buffer_printf(&path, "&tag=latest");
    docker_send(search->docker,
                &(struct docker_request){.method = "POST",
                                         .path = path.data,
                                         .header = login,
                                         .timeout_ms = PULL_TIMEOUT_MS,
                                         .stall_ms = PULL_STALL_MS,
                                         .data = on_progress},
                on_pulled, pull);
}

static void on_inspected(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct search *search = arg;
    if (answer->status == 404 && search->may_pull && !search->pulled) {
        if (search->pulls_done == search->docker->pulls_done)
            join_pull(search);
        else /* The answer may be from before a pull that has brought the image. */
            inspect(search);
        return;
    }
    struct error err;
    if (failure) {
        err = *failure;
        err.kind = err.kind == ERROR_GONE ? ERROR_TRANSIENT : err.kind;
        if (answer->status)
            error_wrap(&err, "image %s", search->image);
    }
    end_search(search, answer, failure ? &err : NULL);
}

static void inspect(struct search *search) {
    search->pulls_done = search->docker->pulls_done;
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "/images/");
    http_escape(&path, search->image, "/:@");
    buffer_printf(&path, "/json");
    docker_send(search->docker, &(struct docker_request){.path = path.data}, on_inspected, search);
}

void docker_find_image(struct docker_site *docker, const char *image, bool pull, docker_answered_fn *found, void *arg) {
    if (policy_image_is_path(image)) {
        struct error err;
        error_set(&err, ERROR_INVALID, "image %s: a path is an image for --backend bwrap only", image);
        found(arg, &(struct docker_answer){0}, &err);
        return;
    }
    struct search *search = memory_zeroed(sizeof *search);
    *search =
        (struct search){.docker = docker, .image = text_copy(image), .may_pull = pull, .found = found, .arg = arg};
    inspect(search);
}
