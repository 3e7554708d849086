#include "worker/guest/job/command.h"

#include <fcntl.h>

#include "common/base/memory.h"
#include "worker/guest/files/places.h"

enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

enum progress command_check(struct job *job) {
    const json_t *argv = value_get(job->body, "argv");
    bool valid = json_array_size(argv);
    for (size_t i = 0; i < json_array_size(argv); i++)
        valid &= value_is_text(json_array_get(argv, i));
    if (!valid)
        return failure_set(&job->failure, "rejected", "InvalidJob", "argv: must be a list of texts");
    if (job_check_unguarded(job, value_get_text(job->body, "op")) < 0)
        return STEP_FAILED;
    const char *run_as = value_get_text(job->body, "run_as");
    struct user user;
    return run_as && sandbox_find_user(job->sandbox, run_as, &user, &job->failure) < 0 ? STEP_FAILED : STEP_OVER;
}

static char *find_folder(struct job *job, const json_t *path) {
    struct actor actor;
    struct place place;
    if (actor_find(job->sandbox, job->body, &actor, &job->failure) < 0)
        return NULL;
    sandbox_act_as(job->sandbox, &actor.user);
    scoped_fd int fd = -1;
    if (place_find(job->sandbox, &actor, path, true, &place, &job->failure) == 0 &&
        (fd = workspace_open(workspace_top(), place.plain, O_PATH | O_DIRECTORY)) < 0)
        failure_from_errno(&job->failure, json_string_value(path));
    sandbox_act_as_own_user(job->sandbox);
    return fd < 0 ? NULL : text_format("/%s", place.plain);
}

int command_find_cwd(struct job *job, char **cwd) {
    if (value_get(job->body, "cwd") && !(*cwd = find_folder(job, value_get(job->body, "cwd"))))
        return error_wrap(&job->failure.error, "cwd");
    return 0;
}

int command_describe(struct job *job, struct spawn *spawn, char **cwd) {
    if (command_find_cwd(job, cwd) < 0)
        return -1;
    *spawn = (struct spawn){.argv = value_get(job->body, "argv"),
                            .env = value_get(job->body, "env"),
                            .cwd = *cwd,
                            .run_as = value_get_text(job->body, "run_as")};
    return 0;
}

enum progress command_fail(struct job *job, const struct error *err) {
    if (err->kind == ERROR_INVALID)
        return failure_set(&job->failure, "rejected", "InvalidPath", "%s", err->message);
    json_object_set_new(job->result.frame, "exit_code",
                        json_integer(err->kind == ERROR_GONE ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN));
    return failure_set(&job->failure, "error", "CommandNotFound", "%s", err->message);
}
