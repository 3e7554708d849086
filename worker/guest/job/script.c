#include "worker/guest/job/script.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/job/running.h"

#define MAX_NAMES 100

/* A fork has its environment already, and cannot take a file as its descriptor 0. */
static bool may_use_fork(const struct job *job, const struct kernel *kernel) {
    return kernel->lacks_files && !json_object_size(job->sandbox->env) &&
           !json_object_size(value_get(job->body, "env")) && !value_get(job->body, "stdin_path");
}

enum progress script_check(struct job *job) {
    if (!job->entering)
        return running_await_kernel(job);
    if (json_object_size(value_get(job->body, "globals")) || json_array_size(value_get(job->body, "tools")))
        return failure_set(&job->failure, "rejected", "InvalidJob",
                           "script: a script runs in an interpreter of its own, and so has no globals and no tools");
    struct kernel *kernel = running_find_kernel(job);
    if (!kernel || job_check_unguarded(job, "script") < 0)
        return STEP_FAILED;
    bool is_last = !value_get(job->body, "session");
    if (is_last && may_use_fork(job, kernel))
        return running_await_kernel(job);
    struct error err;
    scoped_text char *program = language_find_program(kernel->language, &err);
    if (!program)
        return failure_set(&job->failure, "rejected", "LanguageUnavailable", "language: %s is unavailable: %s",
                           kernel->language->name, err.message);
    json_object_set_new(job->body, "argv", value_pack("[o]", value_text(program, strlen(program))));
    if (is_last)
        /* The idle kernel would only take memory from the script. */
        kernel_close(kernels_find(job->kernels, "python"));
    return STEP_OVER;
}

/* Writes the code to the first free name of main.EXT, main_2.EXT and so on, and sets the job's `script` to that
 * name. */
static int write_file(struct job *job, const struct language *language) {
    size_t len;
    const char *code = value_bytes(value_get(job->body, "code"), &len);
    for (int number = 1; number <= MAX_NAMES; number++) {
        scoped_text char *name = number == 1 ? text_format("main.%s", language->extension)
                                             : text_format("main_%d.%s", number, language->extension);
        scoped_fd int fd = openat(job->sandbox->workdir.fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
        if (fd < 0 && errno == EEXIST)
            continue;
        if (fd >= 0 && io_write_all(fd, code, len) == 0)
            return json_object_set_new(job->body, "script", json_string(name));
        failure_from_errno(&job->failure, name);
        if (fd >= 0)
            unlinkat(job->sandbox->workdir.fd, name, 0);
        return -1;
    }
    return failure_set(&job->failure, "error", "FileError", "script: main.%s to main_%d.%s all exist; remove one",
                       language->extension, MAX_NAMES, language->extension);
}

/* Removes the script's file, unless the script has changed its content, which makes the file an output. */
static void remove_file(const struct job *job) {
    size_t len;
    const char *code = value_bytes(value_get(job->body, "code"), &len), *name = value_get_text(job->body, "script");
    scoped_buffer struct buffer found = {0};
    scoped_fd int fd = openat(job->sandbox->workdir.fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && io_read_at(fd, 0, len + 1, &found) == 0 && found.len == len &&
        (!len || memcmp(found.data, code, len) == 0))
        unlinkat(job->sandbox->workdir.fd, name, 0);
}

/* The kernel gets the job as a cell, and is a command from then on: it sends nothing more, and its exit ends the job.
 */
static enum progress start_in_fork(struct job *job) {
    struct kernel *command = kernels_command(job->kernels);
    *command = *job->kernel;
    kernel_init(job->kernel, command->language);
    job->kernel = command;
    enum progress progress = running_cell(job);
    command->language = NULL;
    close_fd(&command->from_fd);
    return progress;
}

static enum progress start_command(struct job *job) {
    json_array_append(value_get(job->body, "argv"), value_get(job->body, "script"));
    return running_command(job);
}

enum progress script_run(struct job *job) {
    running_watch_files(job); /* Before its own file is there, since an empty workdir costs nothing to watch. */
    if (job->entering && write_file(job, running_find_kernel(job)->language) < 0)
        return STEP_FAILED;
    if (!job->entering && job->kernel->exited)
        remove_file(job); /* Before the changed files are collected, in case the script touched it. */
    enum progress progress = !job->entering ? running_command(job)
                             : job->kernel  ? start_in_fork(job)
                                            : start_command(job);
    if (progress != STEP_WAITING)
        remove_file(job);
    return progress;
}
