#include "worker/guest/job/running.h"

#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/files/places.h"
#include "worker/guest/job/calls.h"
#include "worker/guest/job/command.h"
#include "worker/guest/job/installs.h"
#include "worker/guest/kernels/bash.h"
#include "worker/guest/kernels/r_source.h"
#include "worker/guest/process/headroom.h"

#define START_MS 30000
#define INTERRUPT_EVERY_MS 500
#define GRACE_MS 2000
#define STDIN_COPY_DIVISOR 4 /* A cell's `stdin_path` may take this part of the sandbox's memory. */

enum { EXIT_TIMEOUT = 124 };

static void set(struct job *job, const char *field, json_t *value) {
    json_object_set_new(job->result.frame, field, value);
}

static void watch_for_oom_kills(struct job *job) {
    job->oom_kills = sandbox_oom_kills(job->sandbox);
    job->beside_programs = programs_may_have_processes(job->programs);
}

static bool saw_oom_kill(const struct job *job) {
    return sandbox_oom_kills(job->sandbox) > job->oom_kills;
}

/* An OOM kill counts only if the job failed, since code may survive the loss of a child. Linux does not say which
 * process it killed. So while spawned programs may be running, the kill counts only if the job itself ended with
 * SIGKILL. */
static bool ran_out_of_memory(const struct job *job, int64_t exit_code) {
    bool may_be_victim = !job->beside_programs || exit_code == 128 + SIGKILL;
    return headroom_enforcements() > job->headroom_enforcements ||
           (exit_code && (job->kernel->out_of_memory || (may_be_victim && saw_oom_kill(job))));
}

static int out_of_memory(struct job *job) {
    return failure_set(&job->failure, "out_of_memory", "OutOfMemory",
                       "the sandbox ran out of memory (sandbox.memory_mb is %lld)",
                       (long long)sandbox_memory_mb(job->sandbox));
}

/* Earlier code can keep an interpreter from starting: by a hook that runs at the start, a full disk, or too many
 * processes. So once any code has run, that failure is the session's own, and not a refusal with the given status. */
static int fail_to_start(struct job *job, const char *status, const char *why) {
    if (job->kernels->have_run_code)
        return failure_set(&job->failure, "error", "InterpreterDied", "%s", why);
    return failure_set(&job->failure, status, "LanguageUnavailable", "%s", why);
}

static int check_language(struct job *job, const struct kernel *kernel, const char *language) {
    if (!kernel)
        return failure_set(&job->failure, "rejected", "LanguageUnavailable", "language: %.50s is not known", language);
    if (strcmp(language, "python") != 0 && job_check_unguarded(job, language) < 0)
        return -1;
    if (kernel->language->forks_to_start && json_is_false(value_get(job->sandbox->options, "subprocesses")))
        return failure_set(&job->failure, "rejected", "NotAllowed",
                           "language: %s runs other programs as it starts, and sandbox.subprocesses is false",
                           language);
    if (value_get_int(job->sandbox->options, "max_processes", INT32_MAX) < kernel->language->least_processes)
        return failure_set(&job->failure, "rejected", "NotAllowed",
                           "language: %s needs a sandbox.max_processes of at least %d, as threads count too", language,
                           kernel->language->least_processes);
    return 0;
}

struct kernel *running_find_kernel(struct job *job) {
    const char *name = value_get_text(job->body, "interpreter"), *language = value_get_text(job->body, "language");
    struct kernel *kernel = kernels_find(job->kernels, name ? name : language ? language : "python");
    if (name && !kernel)
        failure_set(&job->failure, "rejected", "InterpreterNotFound",
                    "interpreter: none is named '%.200s' (see list_interpreters)", name);
    else if (name && language && strcmp(language, kernel->language->name) != 0)
        failure_set(&job->failure, "rejected", "InvalidJob", "language: the interpreter '%.200s' runs %s", name,
                    kernel->language->name);
    else if (check_language(job, kernel, kernel ? kernel->language->name : language) == 0)
        return kernel;
    return NULL;
}

static int claim_kernel(struct job *job) {
    struct error err;
    struct kernel *kernel = running_find_kernel(job);
    if (!kernel)
        return -1;
    const char *language = kernel->language->name;
    if (kernel->language->dialect == DIALECT_BASH && bash_check(job->body, &err) < 0)
        return failure_set(&job->failure, "rejected", "InvalidJob", "%s", err.message);
    if (kernel->language->dialect == DIALECT_R && r_source_check(value_get(job->body, "globals"), &err) < 0)
        return failure_set(&job->failure, "rejected", "InvalidJob", "globals: %s", err.message);
    watch_for_oom_kills(job);
    if (kernel->state == KERNEL_DOWN && kernel_start(kernel, job->sandbox, &err) < 0) {
        error_wrap(&err, "language: %s is unavailable", language);
        return err.kind == ERROR_GONE ? failure_set(&job->failure, "rejected", "LanguageUnavailable", "%s", err.message)
                                      : fail_to_start(job, "rejected", err.message);
    }
    job->kernel = kernel;
    job->wake_ms = job->now_ms + START_MS;
    return 0;
}

enum progress running_await_kernel(struct job *job) {
    if (job->entering && claim_kernel(job) < 0)
        return STEP_FAILED;
    struct kernel *kernel = job->kernel;
    const char *language = kernel->language->name;
    for (json_t *message; (message = kernel_receive(kernel));)
        json_decref(message);
    if (kernel->state == KERNEL_READY)
        return STEP_OVER;
    if (!kernel->exited && job->now_ms < job->wake_ms)
        return STEP_WAITING;
    kernel_drain_output(kernel);
    const char *diagnostic = kernel->diagnostic.len ? kernel->diagnostic.data : "it said nothing";
    scoped_text char *why =
        kernel->exited
            ? text_format("language: %s exited with %d as it started: %s", language, kernel->exit_code, diagnostic)
            : text_format("%s did not start in %d s: %s", language, START_MS / 1000, diagnostic);
    if (ran_out_of_memory(job, kernel->exit_code ? kernel->exit_code : 1))
        out_of_memory(job);
    else
        fail_to_start(job, kernel->exited ? "rejected" : "unavailable", why);
    kernels_discard(job->kernels, kernel);
    return STEP_FAILED;
}

static bool collects_files(const struct job *job) {
    return !value_get(job->body, "collect") || json_array_size(value_get(job->body, "collect"));
}

void running_watch_files(struct job *job) {
    if (collects_files(job) && !job->watches_files)
        changes_begin(job->sandbox->changes);
    job->watches_files = true;
}

static void begin(struct job *job) {
    running_watch_files(job);
    usage_begin(&job->usage, job->kernel, job->sandbox->load_fd,
                json_number_value(value_get(job->body, "cpu_timeout_s")));
    job->now_ms = job->usage.began_us / 1000;
    job->wake_ms = job->now_ms + job->timeout_ms + 1;
    job->events = (struct events){.emit = job_emit, .arg = job};
}

/* Called once the code has been handed over. From here on, the kernel's output belongs to this job. */
static void mark_started(struct job *job) {
    assert(job->kernel->state == KERNEL_READY && !job->kernel->result);
    job->kernel->result = &job->result;
    job->kernel->count = job->count;
    job->kernel->used = job->kernels->have_run_code = job->stoppable = true;
    job->took_effect = !job_is_install(job); /* An install has no code, and takes effect once its wheels have come. */
    job->streaming = value_get_flag(job->body, "stream");
    if (job->streaming)
        events_start(&job->events, job->now_ms);
}

static void add_metrics(struct job *job, int64_t elapsed_us) {
    set(job, "execution_time", json_real((double)elapsed_us / 1e6));
    set(job, "metrics",
        value_pack("{sIsI}", "cpu_ms", (json_int_t)((job->usage.cpu_us + 500) / 1000), "peak_memory_mb",
                   (json_int_t)((job->usage.peak_bytes + (int64_t)MIB - 1) >> 20)));
}

static void add_changed_files(struct job *job) {
    sandbox_restore_workdir(job->sandbox, &(struct failure){0});
    result_add_changes(&job->result, job->sandbox->changes, job->kernel->exited ? 0 : job->kernel->pid,
                       value_get(job->body, "collect"));
}

static void describe_exit(struct job *job) {
    const struct kernel *kernel = job->kernel;
    const char *signal_name = kernel->signal ? sigabbrev_np(kernel->signal) : NULL;
    scoped_text char *how = signal_name ? text_format("was killed by SIG%s", signal_name)
                                        : text_format("exited with code %d", kernel->exit_code);
    if (!kernel->language)
        failure_set(&job->failure, "error", kernel->signal ? "Signal" : "NonZeroExit", "the command %s", how);
    else
        failure_set(&job->failure, "error", "InterpreterDied", "the %s interpreter %s%s%s", kernel->language->name, how,
                    kernel->diagnostic.len ? ": " : "", kernel->diagnostic.len ? kernel->diagnostic.data : "");
}

/* Sets the status and the exit code. done is NULL if the process ended instead. Code can write any `done`, so it only
 * chooses among the statuses that are the code's own: `ok`, `error` and `out_of_memory`. */
static void set_status(struct job *job, const json_t *done) {
    int64_t exit_code = done ? value_get_int(done, "exit_code", 1) & 0xFF : job->kernel->exit_code;
    bool explained = value_get_text(value_get(done, "error"), "name");
    if (disk_end_job(&job->failure) < 0) {
        exit_code = exit_code ? exit_code : 1;
    } else if (usage_is_over_limit(&job->usage) && (job->timed_out || !job->kill_ms)) {
        exit_code = EXIT_TIMEOUT;
        failure_set(&job->failure, "timeout", "Timeout", "the job used more than its %g s of processor time",
                    (double)job->usage.cpu_limit_us / 1e6);
    } else if (job->timed_out) {
        exit_code = EXIT_TIMEOUT;
        failure_set(&job->failure, "timeout", "Timeout", "the job ran past its timeout of %g s",
                    (double)job->timeout_ms / 1000);
    } else if (job->kill_ms) {
        exit_code = 128 + SIGINT;
        failure_set(&job->failure, "cancelled", "Cancelled", "the job was cancelled");
    } else if (ran_out_of_memory(job, exit_code)) {
        exit_code = exit_code ? exit_code : 128 + SIGKILL;
        out_of_memory(job);
    } else if (exit_code && !done) {
        describe_exit(job);
    } else if (exit_code && explained) {
        set(job, "status", json_string(value_has_text(done, "status", "out_of_memory") ? "out_of_memory" : "error"));
    } else if (exit_code) {
        failure_set(&job->failure, "error", "NonZeroExit", "the cell exited with code %lld", (long long)exit_code);
    } else if (job->result.value_too_large) {
        exit_code = 1;
        failure_set(&job->failure, "error", "ValueTooLarge", "the value is over the limit of %lld bytes",
                    (long long)job->result.allowance);
    }
    if (exit_code && job->beside_programs && strcmp(job->failure.status, "out_of_memory") != 0 && saw_oom_kill(job))
        result_warn(&job->result, "While this job ran, Linux killed one of its processes, or one of a spawned program, "
                                  "because sandbox.memory_mb was used up.\n");
    if (*job->failure.status)
        result_drop_value(&job->result);
    set(job, "exit_code", json_integer(exit_code));
}

static enum progress conclude(struct job *job, const json_t *done) {
    struct kernel *kernel = job->kernel;
    int64_t elapsed_us = clock_steady_us() - job->usage.began_us;
    usage_end(&job->usage, elapsed_us);
    bool crashed = !done && kernel->language && kernel->exit_code;
    if (job->kill_ms || crashed)
        processes_kill_since(job->usage.mark, kernel->exited ? 0 : kernel->pid);
    kernel_drain_output(kernel);
    kernel->result = NULL;
    if (job->streaming)
        events_flush(&job->events, job->result.output, job->now_ms, true);
    job->streaming = false;
    if (!job->took_effect && !job->kill_ms && done && result_says_nothing_ran(job->install_error)) {
        result_set_error(&job->result, job->install_error);
        return STEP_OVER;
    }
    result_take_done(&job->result, done);
    set_status(job, done);
    add_metrics(job, elapsed_us);
    if (collects_files(job))
        add_changed_files(job);
    if (*kernel->interpreter)
        set(job, "interpreter", value_text(kernel->interpreter, strlen(kernel->interpreter)));
    return STEP_OVER;
}

/* The interrupt goes first, because a shell whose child is killed would go on to its next command. */
static void stop(struct job *job) {
    if (!job->kill_ms) {
        job->timed_out = !job->cancelled;
        job->kill_ms = job->now_ms + GRACE_MS;
    }
    kernel_signal(job->kernel, job->now_ms >= job->kill_ms || !job->kernel->language ? SIGKILL : SIGINT);
    processes_kill_since(job->usage.mark, job->kernel->pid);
    job->wake_ms = job->now_ms + INTERRUPT_EVERY_MS;
}

static enum progress supervise(struct job *job) {
    for (json_t *received; (received = kernel_receive(job->kernel));) {
        scoped_json json_t *message = received;
        if (value_get_int(message, "count", -1) != job->count)
            continue;
        if (value_has_text(message, "type", "done"))
            return conclude(job, message);
        calls_take_message(job, message);
    }
    if (job->kernel->exited)
        return conclude(job, NULL);
    installs_advance(job);
    usage_sample(&job->usage, job->now_ms);
    bool must_stop = job->cancelled || usage_is_over_limit(&job->usage) || disk_stops_job();
    if (job->now_ms >= job->wake_ms || (must_stop && !job->kill_ms))
        stop(job);
    if (job->streaming && job->emit)
        events_advance(&job->events, job->result.output, job->now_ms);
    return STEP_WAITING;
}

static json_t *kernel_request(const struct job *job) {
    static const char *const passed[] = {"code",    "env",   "globals", "tools",    "stream",
                                         "handler", "event", "context", "packages", "script"};
    json_t *request = value_pack("{sOsIsOsI}", "type", value_get(job->body, "op"), "count", (json_int_t)job->count,
                                 "id", job->id, "timeout_ms", (json_int_t)job->timeout_ms);
    for (size_t i = 0; i < COUNT_OF(passed); i++)
        if (value_get(job->body, passed[i]))
            json_object_set(request, passed[i], value_get(job->body, passed[i]));
    if (value_get(job->body, "stdin") || value_get(job->body, "stdin_path"))
        json_object_set_new(request, "stdin", json_true());
    if (!value_get(job->body, "session"))
        json_object_set_new(request, "last", json_true());
    return request;
}

static int open_stdin_file(struct job *job) {
    int fd = place_open_stdin(job->sandbox, job->body, &job->failure);
    if (fd < 0)
        return error_wrap(&job->failure.error, "stdin_path");
    fcntl(fd, F_SETFL, 0); /* As a shell would open it. */
    return fd;
}

static int set_cell_stdin(struct job *job) {
    struct error err;
    if (!value_get(job->body, "stdin_path")) {
        if (kernel_set_stdin(job->kernel, value_get(job->body, "stdin"), &err) < 0)
            return failure_set(&job->failure, "error", "FileError", "%s", err.message);
        return 0;
    }
    scoped_fd int fd = open_stdin_file(job);
    if (fd < 0)
        return -1;
    int64_t size = lseek(fd, 0, SEEK_END), most = (sandbox_memory_mb(job->sandbox) << 20) / STDIN_COPY_DIVISOR;
    if (size > most || !headroom_take((size_t)size))
        return failure_set(&job->failure, "rejected", "InputTooLarge",
                           "stdin_path: a cell gets a copy of the file in memory, and %lld bytes are more than a "
                           "quarter of sandbox.memory_mb, or than is free. Open the file in the code, or use `command`",
                           (long long)size);
    if (kernel_set_stdin_file(job->kernel, fd, size, &err) < 0)
        return failure_set(&job->failure, "error", "FileError", "%s", err.message);
    return 0;
}

enum progress running_cell(struct job *job) {
    if (job->entering) {
        struct error err;
        scoped_json json_t *request = kernel_request(job);
        if (set_cell_stdin(job) < 0 || disk_begin_job(&job->failure) < 0)
            return STEP_FAILED;
        begin(job);
        if (kernel_send(job->kernel, request, &err) < 0)
            return failure_set(&job->failure, "error", "FileError", "%s", err.message);
        mark_started(job);
        job->kernel->cells += !job_is_install(job);
        if (value_get(job->body, "interpreter"))
            set(job, "cell_number", json_integer(job->kernel->cells));
        if (job->kernel->language->rounds_integers)
            result_warn_of_rounding(&job->result, request);
    }
    return supervise(job);
}

enum progress running_command(struct job *job) {
    if (job->entering) {
        struct error err;
        struct spawn spawn;
        scoped_text char *cwd = NULL;
        scoped_fd int input_fd = -1;
        if (command_describe(job, &spawn, &cwd) < 0 ||
            (value_get(job->body, "stdin_path") && (input_fd = open_stdin_file(job)) < 0) ||
            disk_begin_job(&job->failure) < 0)
            return STEP_FAILED;
        if (input_fd < 0 && !value_get(job->body, "stdin"))
            input_fd = open("/dev/null", O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY); /* As for a bash cell. */
        job->kernel = kernels_command(job->kernels);
        watch_for_oom_kills(job);
        begin(job);
        if (kernel_start_command(job->kernel, job->sandbox, &spawn, input_fd, value_get(job->body, "stdin"), &err) < 0)
            return command_fail(job, &err);
        mark_started(job);
    }
    return supervise(job);
}
