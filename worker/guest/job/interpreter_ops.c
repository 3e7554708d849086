#include "worker/guest/job/interpreter_ops.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/job/command.h"
#include "worker/guest/job/running.h"

static json_t *describe(const struct job *job, const struct kernel *kernel) {
    const char *name = kernel_name(kernel), *cwd = kernel->cwd ? kernel->cwd : job->sandbox->workdir.path;
    return value_pack("{sosssosb}", "interpreter", value_text(name, strlen(name)), "language", kernel->language->name,
                      "cwd", value_text(cwd, strlen(cwd)), "running", kernel->state != KERNEL_DOWN && !kernel->exited);
}

static int check_name(struct job *job) {
    if (!value_get_text(job->body, "interpreter"))
        return failure_set(&job->failure, "rejected", "InvalidJob", "interpreter: must be text");
    return 0;
}

static int add(struct job *job) {
    const char *name = value_get_text(job->body, "interpreter"), *stated = value_get_text(job->body, "language");
    const struct language *language = language_find(stated ? stated : "python");
    scoped_text char *cwd = NULL;
    if (check_name(job) < 0)
        return -1;
    if (!language)
        return failure_set(&job->failure, "rejected", "LanguageUnavailable", "language: %.50s is not known", stated);
    if (kernels_find(job->kernels, name))
        return failure_set(&job->failure, "rejected", "InterpreterExists", "interpreter: the name '%.200s' is taken",
                           name);
    if (command_find_cwd(job, &cwd) < 0)
        return -1;
    if (cwd && faccessat(AT_FDCWD, cwd, X_OK, AT_EACCESS) < 0)
        return failure_set(&job->failure, "rejected", "InvalidPath", "cwd: cannot enter '%.300s': %s", cwd,
                           strerror(errno));
    if (!kernels_add(job->kernels, name, language, cwd))
        return failure_set(&job->failure, "rejected", "TooManyInterpreters",
                           "the session has %d named interpreters, which is the limit: stop one first",
                           KERNELS_MAX_NAMED);
    return 0;
}

/* A cancel does not stop it, since the start is bounded and a half-made interpreter would be left. */
static enum progress await_start(struct job *job) {
    job->stoppable = true;
    enum progress progress = running_await_kernel(job);
    if (progress == STEP_OVER) {
        job->took_effect = true;
        json_object_set_new(job->result.frame, "value", describe(job, job->kernel));
    }
    return progress;
}

enum progress interpreter_ops_start(struct job *job) {
    if (job->entering && add(job) < 0)
        return STEP_FAILED;
    enum progress progress = await_start(job);
    if (progress == STEP_FAILED)
        kernels_remove(job->kernels, kernels_find(job->kernels, value_get_text(job->body, "interpreter")));
    return progress;
}

enum progress interpreter_ops_restart(struct job *job) {
    if (job->entering) {
        struct kernel *kernel = check_name(job) < 0 ? NULL : running_find_kernel(job);
        if (!kernel)
            return STEP_FAILED;
        job->took_effect = kernel->state != KERNEL_DOWN;
        kernels_stop(job->kernels, kernel);
    }
    return await_start(job);
}

enum progress interpreter_ops_stop(struct job *job) {
    struct kernel *kernel = check_name(job) < 0 ? NULL : running_find_kernel(job);
    if (!kernel)
        return STEP_FAILED;
    job->took_effect = true;
    kernels_remove(job->kernels, kernel);
    return STEP_OVER;
}

static bool is_available(const struct kernel *kernel) {
    if (kernel->name || kernel->state != KERNEL_DOWN)
        return true;
    scoped_text char *program = language_find_program(kernel->language, &(struct error){0});
    return program;
}

enum progress interpreter_ops_list(struct job *job) {
    scoped_json json_t *list = must(json_array());
    for (const struct kernel *kernel = job->kernels->items; kernel < job->kernels->items + job->kernels->count;
         kernel++)
        if (kernel->language && is_available(kernel))
            json_array_append_new(list, describe(job, kernel));
    result_set_value(&job->result, list);
    return STEP_OVER;
}
