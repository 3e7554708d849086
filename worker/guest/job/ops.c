#include "worker/guest/job/ops.h"

#include "common/base/memory.h"
#include "worker/guest/files/operations.h"
#include "worker/guest/job/command.h"
#include "worker/guest/job/interpreter_ops.h"
#include "worker/guest/job/program_ops.h"
#include "worker/guest/job/running.h"
#include "worker/guest/job/script.h"

static enum progress restore_workdir(struct job *job) {
    return sandbox_restore_workdir(job->sandbox, &job->failure) < 0 ? STEP_FAILED : STEP_OVER;
}

static enum progress deliver_files(struct job *job) {
    json_t *files = value_get(job->body, "files");
    if (!json_array_size(files))
        return STEP_OVER;
    if (job->entering && !(job->delivery = delivery_open_for_job(job->sandbox, job->body, &job->failure)))
        return STEP_FAILED;
    if (!job->input_open)
        job->wake_ms = job->now_ms + JOB_INPUT_MS;
    if (job->now_ms >= job->wake_ms)
        return failure_set(&job->failure, "unavailable", "InputTimeout", "no data came for a file in %d s",
                           JOB_INPUT_MS / 1000);
    /* A kernel that waits for the files must not block on its channel, or fill the guest's memory. */
    for (json_t *message; job->kernel && (message = kernel_receive(job->kernel));)
        json_decref(message);
    enum progress progress = job_deliver(job, &job->failure);
    job->took_effect |= progress == STEP_OVER;
    return progress;
}

static enum progress run_file_op(struct job *job) {
    int outcome = file_operation_run(job->sandbox, job->body, &job->took_effect, &job->result, &job->failure);
    return outcome < 0 ? STEP_FAILED : STEP_OVER;
}

static enum progress write_files(struct job *job) {
    return job->repeated ? STEP_OVER : deliver_files(job);
}

static enum progress describe_written(struct job *job) {
    return value_get_flag(job->body, "details") ? run_file_op(job) : STEP_OVER;
}

static enum progress reset(struct job *job) {
    job->took_effect = true;
    kernels_end_all(job->kernels);
    programs_clear(job->programs);
    int emptied = value_get_flag(job->body, "keep_files") ? 0 : sandbox_empty(job->sandbox, &job->failure);
    struct error ignored; /* The next job that needs Python reports it. */
    kernel_start(kernels_find(job->kernels, "python"), job->sandbox, &ignored);
    return emptied < 0 ? STEP_FAILED : STEP_OVER;
}

static enum progress nothing(struct job *job) {
    return STEP_OVER;
}

static enum progress refuse(struct job *job) {
    const char *op = value_get_text(job->body, "op");
    return failure_set(&job->failure, "rejected", "InvalidJob", "op: the guest does not know '%.100s'%s", op ? op : "",
                       job->concurrent ? " as a concurrent job" : "");
}

/* The kernel and the checks come before the files, so that a job that is refused changes nothing. */
static const struct {
    const char *name;
    step_fn *steps[8];
    bool may_be_concurrent;
} ops[] = {
    {"execute", {restore_workdir, running_await_kernel, deliver_files, running_cell}, false},
    {"invoke", {restore_workdir, running_await_kernel, deliver_files, running_cell}, false},
    {"install", {restore_workdir, running_await_kernel, running_cell}, false},
    {"command", {restore_workdir, command_check, deliver_files, running_command}, false},
    {"spawn", {restore_workdir, command_check, program_ops_check_spawn, write_files, program_ops_spawn}, true},
    {"process", {program_ops_find, program_ops_act, program_ops_read}, true},
    {"watch", {restore_workdir, program_ops_check_spawn, program_ops_watch}, true},
    {"list_processes", {program_ops_list}, true},
    {"write_files", {restore_workdir, write_files, describe_written}, true},
    {"read_file", {restore_workdir, run_file_op}, true},
    {"list_files", {restore_workdir, run_file_op}, true},
    {"delete_file", {restore_workdir, run_file_op}, true},
    {"stat_file", {restore_workdir, run_file_op}, true},
    {"make_folder", {restore_workdir, run_file_op}, true},
    {"move_file", {restore_workdir, run_file_op}, true},
    {"start_interpreter", {restore_workdir, interpreter_ops_start}, false},
    {"restart_interpreter", {restore_workdir, interpreter_ops_restart}, false},
    {"stop_interpreter", {interpreter_ops_stop}, false},
    {"list_interpreters", {interpreter_ops_list}, true},
    {"reset", {reset}, false},
    {"open", {restore_workdir}, false},
    {"history", {nothing}, false},
    {"fork", {nothing}, false},
    {"suspend", {nothing}, false},
    {"update", {nothing}, true}, /* It comes here only so that the guest waits as long as Redis does. */
};

step_fn *const *ops_find(const json_t *body, bool concurrent) {
    static step_fn *const unknown[] = {refuse, NULL};
    static step_fn *const script[] = {restore_workdir, script_check, deliver_files, script_run, NULL};
    if (value_get_flag(body, "script") && value_has_text(body, "op", "execute") && !concurrent)
        return script;
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        if (value_has_text(body, "op", ops[i].name) && (!concurrent || ops[i].may_be_concurrent))
            return ops[i].steps;
    return unknown;
}
