/* Finds an image on the engine, and pulls it if it is missing. All sandboxes that wait for the same image share one
 * pull, and at most --max-pulls are under way at once. The rest wait in the order in which they were asked for. */
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/docker/image_cache.h"
#include "worker/sandbox/docker/login.h"

#define PULL_STALL_MS ((int64_t)300 * 1000)
#define PROGRESS_LINE_MAX_BYTES (64 * KIB)

struct search {
    struct docker_site *docker;
    char *image;
    bool may_pull, pulled;
    unsigned pulls_done; /* docker->pulls_done when the engine was last asked for the image. */
    docker_answered_fn *found;
    void *arg;
    struct search *next;
};

struct docker_pull {
    struct search *searches; /* At least one, and all for the same image. */
    bool begun;
    int64_t heard_at_ms; /* When it began, or last reported progress. */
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
    pull->heard_at_ms = clock_steady_ms();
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

static void begin_waiting_pulls(struct docker_site *docker);

static void end_pull(struct docker_pull *pull, const struct docker_answer *answer, const struct error *err) {
    assert(pull->searches);
    struct docker_site *docker = pull->searches->docker;
    LL_DELETE(docker->pulls, pull);
    while (pull->searches) {
        struct search *search = pull->searches;
        pull->searches = search->next;
        search->pulled = true;
        if (err)
            end_search(search, answer, err);
        else
            inspect(search);
    }
    buffer_free(&pull->line);
    free(pull);
    begin_waiting_pulls(docker);
}

/* An image without its mark still serves, but is never evicted. */
static void on_marked(void *arg, const struct error *err) {
    struct docker_pull *pull = arg;
    struct docker_site *docker = pull->searches->docker;
    log_write(err ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "pulled", "{ssss*}", "image", pull->searches->image, "mark_error",
              err ? err->message : NULL);
    docker->pulls_done++;
    docker->site.images_changed = true;
    end_pull(pull, NULL, NULL);
}

/* The engine has its own limit on downloads, and says nothing of a pull whose layers wait behind another's. */
static bool stalled_behind_others(const struct docker_pull *pull) {
    int64_t since_ms = clock_steady_ms() - PULL_STALL_MS / 2;
    for (const struct docker_pull *other = pull->searches->docker->pulls; other; other = other->next)
        if (pull->heard_at_ms < since_ms && other->heard_at_ms >= since_ms)
            return true;
    return false;
}

static void on_pulled(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct docker_pull *pull = arg;
    struct docker_site *docker = pull->searches->docker;
    struct error err = failure ? *failure : pull->err;
    if (!err.kind) {
        docker_mark_pulled(docker, pull->searches->image, on_marked, pull);
    } else if (!answer->status && !pull->err.kind && stalled_behind_others(pull)) {
        pull->begun = false;
        buffer_free(&pull->line);
        begin_waiting_pulls(docker);
    } else {
        err.kind = answer->status / 100 == 4 && answer->status != 429 ? ERROR_INVALID : ERROR_TRANSIENT;
        if (pull->login_error.kind)
            error_wrap(&err, "with no login (%s)", pull->login_error.message);
        error_wrap(&err, "pull the image %s", pull->searches->image);
        end_pull(pull, answer, &err);
    }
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

static void begin_pull(struct docker_pull *pull) {
    const struct search *search = pull->searches;
    pull->begun = true;
    pull->heard_at_ms = clock_steady_ms();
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
                                         .timeout_ms = HTTP_UNLIMITED,
                                         .stall_ms = PULL_STALL_MS,
                                         .data = on_progress},
                on_pulled, pull);
}

/* While the worker closes, each pull fails as soon as it begins, so this also empties the queue then. */
static void begin_waiting_pulls(struct docker_site *docker) {
    int64_t under_way = 0;
    for (struct docker_pull *pull = docker->pulls; pull; pull = pull->next)
        under_way += pull->begun;
    for (struct docker_pull *pull = docker->pulls; pull && under_way < docker->site.context->settings->max_pulls;
         pull = pull->next) {
        if (!pull->begun) {
            begin_pull(pull);
            under_way++;
        }
    }
}

static struct docker_pull *find_pull(const struct docker_site *docker, const char *image) {
    struct docker_pull *pull = docker->pulls;
    while (pull && strcmp(pull->searches->image, image) != 0)
        pull = pull->next;
    return pull;
}

bool docker_is_pulling(const struct site *site, const char *image) {
    return find_pull((const struct docker_site *)site, image);
}

static void join_pull(struct search *search) {
    struct docker_pull *pull = find_pull(search->docker, search->image);
    if (!pull) {
        pull = memory_zeroed(sizeof *pull);
        LL_APPEND(search->docker->pulls, pull);
    }
    LL_APPEND(pull->searches, search);
    begin_waiting_pulls(search->docker);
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
    } else if (search->may_pull) {
        docker_mark_used(search->docker, answer->json);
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
    struct error err;
    if (backend_refuse_image_path(image, &err) < 0) {
        found(arg, &(struct docker_answer){0}, &err);
        return;
    }
    struct search *search = memory_zeroed(sizeof *search);
    *search =
        (struct search){.docker = docker, .image = text_copy(image), .may_pull = pull, .found = found, .arg = arg};
    inspect(search);
}
