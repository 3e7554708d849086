#include "worker/guest/job/ops.h"

#include "common/base/memory.h"
#include "worker/guest/job/file_ops.h"
#include "worker/guest/job/running.h"

static enum progress deliver_files(struct job *job) {
    json_t *files = value_get(job->body, "files");
    if (!json_array_size(files))
        return STEP_OVER;
    if (job->entering && !(job->delivery = delivery_open(&job->sandbox->workspace, files, &job->failure)))
        return STEP_FAILED;
    if (!job->input_open)
        job->wake_ms = job->now_ms + JOB_INPUT_MS;
    if (job->now_ms >= job->wake_ms)
        return failure_set(&job->failure, "unavailable", "InputTimeout", "no data came for a file in %d s",
                           JOB_INPUT_MS / 1000);
    /* A kernel that waits for the files must not block on its channel, or fill the guest's memory. */
    for (json_t *message; job->kernel && (message = kernel_receive(job->kernel));)
        json_decref(message);
    return job_deliver(job, &job->failure);
}

static enum progress apply(struct job *job, file_op_fn *op) {
    return op(&job->sandbox->workspace, job->body, &job->result, &job->failure) < 0 ? STEP_FAILED : STEP_OVER;
}

static enum progress read_file(struct job *job) {
    return apply(job, file_op_read);
}

static enum progress list_files(struct job *job) {
    return apply(job, file_op_list);
}

static enum progress delete_file(struct job *job) {
    return apply(job, file_op_delete);
}

static enum progress reset(struct job *job) {
    job->took_effect = true;
    kernels_end_all(job->kernels);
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
    return failure_set(&job->failure, "rejected", "InvalidJob", "op: the guest does not know '%.100s'", op ? op : "");
}

/* The kernel comes before the files, so that a job for a missing language changes nothing. */
static const struct {
    const char *name;
    step_fn *steps[8];
} ops[] = {
    {"execute", {running_await_kernel, deliver_files, running_cell}},
    {"invoke", {running_await_kernel, deliver_files, running_cell}},
    {"install", {running_await_kernel, running_cell}},
    {"command", {running_check_command, deliver_files, running_command}},
    {"write_files", {deliver_files}},
    {"read_file", {read_file}},
    {"list_files", {list_files}},
    {"delete_file", {delete_file}},
    {"reset", {reset}},
    {"open", {nothing}},
    {"history", {nothing}},
    {"fork", {nothing}},
};

step_fn *const *ops_find(const json_t *body) {
    static step_fn *const unknown[] = {refuse, NULL};
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        if (value_has_text(body, "op", ops[i].name))
            return ops[i].steps;
    return unknown;
}
