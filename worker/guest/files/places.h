/* Finds what a job's path means in the sandbox. A path is relative to the workdir, absolute, or begins with `~`.
 *
 * In a writable sandbox it may lead anywhere. In any other it must stay inside the folder that it names: the workdir,
 * the workspace (also called /mnt/data), /tmp or the home folder. */
#pragma once

#include "worker/guest/process/sandbox.h"

struct place {
    char plain[PATH_MAX]; /* Below workspace_top(). */
    char shown[PATH_MAX]; /* What a result calls it. Empty for the workdir. */
    bool is_root;         /* It is the folder that the path may not leave. */
};

/* Whom a job touches files as, and who gets those that it makes. */
struct actor {
    struct user user;
    bool has_owner; /* The job has an `owner`. Otherwise a file belongs to whoever makes it. */
    uid_t owner_uid;
    gid_t owner_gid;
    char home[PATH_MAX]; /* What `~` means: the owner's, or else the `run_as` user's. Empty for the sandbox's own. */
};

int actor_find(const struct sandbox *sandbox, const json_t *body, struct actor *actor, struct failure *failure);
/* Gives something to the owner, if there is one. An empty name means fd itself. Fails with errno. */
int actor_give(const struct actor *actor, int fd, const char *name);

/* Call it while acting as the actor's user. The path need not exist. Without follow_last, a link at its end is itself
 * what is meant. */
int place_find(const struct sandbox *sandbox, const struct actor *actor, const json_t *path, bool follow_last,
               struct place *place, struct failure *failure);
/* The place's plain path below the workdir, or NULL if it is elsewhere. It points into plain. */
const char *place_in_workdir(const struct sandbox *sandbox, const char *plain);

/* Opens the regular file that a job's `stdin_path` names, for reading, as its `run_as`. */
int place_open_stdin(const struct sandbox *sandbox, const json_t *body, struct failure *failure);
