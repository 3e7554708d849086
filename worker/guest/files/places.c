#include "worker/guest/files/places.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"

#define WORKSPACE_ALIAS "/mnt/data"

int actor_find(const struct sandbox *sandbox, const json_t *body, struct actor *actor, struct failure *failure) {
    const char *run_as = value_get_text(body, "run_as"), *owner_name = value_get_text(body, "owner");
    struct user owner;
    if (sandbox_find_user(sandbox, run_as, &actor->user, failure) < 0 ||
        (owner_name && sandbox_find_named_user(sandbox, owner_name, "owner", &owner, failure) < 0))
        return -1;
    const struct user *resident = owner_name ? &owner : &actor->user;
    actor->has_owner = owner_name;
    actor->owner_uid = resident->uid;
    actor->owner_gid = resident->gid;
    (void)snprintf(actor->home, sizeof actor->home, "%s", run_as || owner_name ? resident->home : "");
    return 0;
}

int actor_give(const struct actor *actor, int fd, const char *name) {
    return actor->has_owner
               ? fchownat(fd, name, actor->owner_uid, actor->owner_gid, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)
               : 0;
}

/* A folder that a path begins in, and the rest of that path. */
struct start {
    const char *folder, *rest;
};

/* Whether the workdir has an entry named `~`, as os.makedirs("~/out") creates. Results then have paths that begin with
 * `~`, and a job must be able to send those paths back. */
static bool workdir_has_tilde(const struct sandbox *sandbox) {
    return !sandbox->writable && faccessat(sandbox->workdir.fd, "~", F_OK, AT_SYMLINK_NOFOLLOW) == 0;
}

static struct start start_of(const struct sandbox *sandbox, const struct actor *actor, const char *path) {
    if (path_below("~", path) && !workdir_has_tilde(sandbox))
        return (struct start){*actor->home ? actor->home : sandbox->home, path_below("~", path)};
    if (*path != '/')
        return (struct start){sandbox->workdir.path, path};
    if (sandbox->writable)
        return (struct start){"/", path + 1};
    if (path_below(WORKSPACE_ALIAS, path))
        return (struct start){sandbox->workspace.path, path_below(WORKSPACE_ALIAS, path)};
    const char *const folders[] = {sandbox->workspace.path, "/tmp", sandbox->workdir.path};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (path_below(folders[i], path))
            return (struct start){folders[i], path_below(folders[i], path)};
    return (struct start){0};
}

static int follow_anywhere(struct start start, bool follow_last, struct place *place) {
    scoped_text char *path = text_format("%s/%s", start.folder, start.rest);
    int followed = workspace_follow(workspace_top(), path, follow_last, place->plain);
    place->is_root = !*place->plain;
    return followed;
}

/* Follows links in the path to the start folder, since those come from the image. The home folder is the exception,
 * because code could change its path. */
static int follow_inside(const struct sandbox *sandbox, struct start start, bool follow_last, struct place *place) {
    char path[PATH_MAX + 1] = "/", inner[PATH_MAX];
    if (start.folder == sandbox->home)
        (void)snprintf(path, sizeof path, "%s", sandbox->home);
    else if (workspace_follow(workspace_top(), start.folder, true, path + 1) < 0)
        return -1;
    scoped_fd int fd = workspace_open(workspace_top(), path + 1, O_PATH | O_DIRECTORY);
    if ((fd < 0 && errno != ENOENT) ||
        workspace_follow(&(struct workspace){path, fd}, start.rest, follow_last, inner) < 0)
        return -1;
    place->is_root = !*inner;
    int len = snprintf(place->plain, PATH_MAX, "%s%s%s", path + 1, path[1] && *inner ? "/" : "", inner);
    return len < PATH_MAX ? 0 : (errno = ENAMETOOLONG, -1);
}

const char *place_in_workdir(const struct sandbox *sandbox, const char *plain) {
    char workdir[PATH_MAX];
    if (workspace_follow(workspace_top(), sandbox->workdir.path, true, workdir) < 0)
        return NULL;
    return *workdir ? path_below(workdir, plain) : plain;
}

int place_find(const struct sandbox *sandbox, const struct actor *actor, const json_t *path, bool follow_last,
               struct place *place, struct failure *failure) {
    const char *text = value_is_text(path) ? json_string_value(path) : NULL;
    if (!text || strlen(text) != json_string_length(path))
        return failure_set(failure, "rejected", "InvalidPath", "path must be text with no NUL in it");
    struct start start = start_of(sandbox, actor, text);
    if (!start.folder)
        return failure_set(failure, "rejected", "InvalidPath",
                           "path '%.300s' is outside %s, /tmp and ~, and sandbox.writable is false", text,
                           sandbox->workspace.path);
    if ((sandbox->writable ? follow_anywhere(start, follow_last, place)
                           : follow_inside(sandbox, start, follow_last, place)) < 0)
        return errno == EXDEV ? failure_set(failure, "rejected", "InvalidPath", "path '%.300s' leads out of %s", text,
                                            start.folder)
                              : failure_from_errno(failure, text);
    /* The result never shows an absolute path that came from a link, since a caller may save a file under that path. */
    bool by_workdir = start.rest == text || (!sandbox->writable && start.folder == sandbox->workspace.path);
    const char *relative = by_workdir ? place_in_workdir(sandbox, place->plain) : NULL;
    (void)snprintf(place->shown, sizeof place->shown, "%s", relative ? relative : text);
    return 0;
}

int place_open_stdin(const struct sandbox *sandbox, const json_t *body, struct failure *failure) {
    const json_t *path = value_get(body, "stdin_path");
    struct actor actor;
    struct place place;
    if (actor_find(sandbox, body, &actor, failure) < 0)
        return -1;
    sandbox_act_as(sandbox, &actor.user);
    int fd = -1;
    if (place_find(sandbox, &actor, path, true, &place, failure) == 0 &&
        (fd = workspace_open_file(workspace_top(), place.plain, &(struct stat){0})) < 0)
        failure_from_errno(failure, json_string_value(path));
    sandbox_act_as_own_user(sandbox);
    return fd;
}
