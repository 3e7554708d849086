/* The sandbox as the guest sees it from inside: its folders, its user, the session's options, the environment that
 * processes inherit, and its memory counters. There is one, which jobs, kernels and checkpoints share. */
#pragma once

#include "worker/guest/config.h"
#include "worker/guest/files/changes.h"
#include "worker/guest/process/user.h"

struct sandbox {
    const struct config *config;
    bool writable;        /* The whole image can be changed, and code may be root. */
    const char *image_id; /* From --image-id or the `prepare` frame, or NULL. */
    /* Code runs as this user, and the guest touches files as this user, unless a job has `run_as`. */
    struct user user;
    /* A writable sandbox has the next four only from the first hello on. */
    struct workspace workspace; /* The folder that `reset` empties. If writable, the same as `workdir`. */
    struct workspace workdir;   /* Where jobs start, relative paths begin, and artifacts are looked for. */
    struct changes *changes;    /* Of `workdir`. sandbox_restore_workdir() may replace it. */
    char *home;                 /* What `~` means. */
    json_t *options, *preload;  /* NULL until the first hello. */
    json_t *env;                /* The session's variables that the guest's own environment does not hold, or NULL. */
    char *install_socket;       /* The abstract socket of job/installs.h. */
    char *bwrap;                /* With --bwrap, its path, if the image has it. */
    bool may_signal_others;     /* Root keeps CAP_KILL. */
    struct failure unusable;    /* Why no job can run, if the image's user does not exist. */
    int oom_fd, load_fd;
};

/* Makes the folders, and puts the guest out of the kernels' reach. sandbox must not move afterwards. */
int sandbox_open(struct sandbox *sandbox, const struct config *config, struct error *err);
void sandbox_take_options(struct sandbox *sandbox, const json_t *hello);
/* Code can remove or replace a workdir that is not a mount. This makes it if it is missing, and opens it again under
 * the same descriptor. For a sandbox's own /workspace it makes no system call. */
int sandbox_restore_workdir(struct sandbox *sandbox, struct failure *failure);
/* The path of a folder in the state folder, which is made if it is missing. The caller frees it. */
char *sandbox_folder(const struct sandbox *sandbox, const char *name);
int sandbox_empty(struct sandbox *sandbox, struct failure *failure); /* Removes every file that jobs left. */

/* The user that a job's `run_as` names, or the sandbox's own if that is NULL. An unknown one is `rejected`. */
int sandbox_find_user(const struct sandbox *sandbox, const char *run_as, struct user *user, struct failure *failure);
/* The same for the name in another field of a job. */
int sandbox_find_named_user(const struct sandbox *sandbox, const char *name, const char *field, struct user *user,
                            struct failure *failure);
/* The guest touches files as this user until sandbox_act_as_own_user(), which must come before the loop goes on. A
 * zeroed user is root. Neither does anything in a sandbox that is not writable. */
void sandbox_act_as(const struct sandbox *sandbox, const struct user *user);
void sandbox_act_as_own_user(const struct sandbox *sandbox);

int64_t sandbox_memory_mb(const struct sandbox *sandbox);
int64_t sandbox_oom_kills(const struct sandbox *sandbox);
