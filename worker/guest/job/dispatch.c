#include "worker/guest/job/dispatch.h"

#include <assert.h>

#include "common/base/clock.h"
#include "worker/guest/channels/egress.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/job/calls.h"
#include "worker/guest/job/concurrent.h"
#include "worker/guest/job/installs.h"
#include "worker/guest/job/ops.h"
#include "worker/guest/process/headroom.h"

#define DEFAULT_TIMEOUT_MS 60000
#define LONGEST_TIMEOUT_MS ((int64_t)1 << 42)
#define ALLOWANCE_MAX_BYTES ((int64_t)64 << 20)

void dispatch_detach(struct job *job) {
    job->emit = NULL;
}

static void open_result(struct job *job) {
    int64_t allowance = (sandbox_memory_mb(job->sandbox) << 20) / 8;
    result_init(&job->result, &job->sandbox->workdir,
                allowance < ALLOWANCE_MAX_BYTES ? allowance : ALLOWANCE_MAX_BYTES);
}

static void refuse_crowded(struct job *job) {
    result_free(&job->result);
    open_result(job);
    failure_set(&job->failure, "unavailable", "TooManyConcurrentJobs",
                "%d concurrent jobs are under way in this session, which is the limit: wait for one to end",
                CONCURRENT_MAX_JOBS);
}

/* Reports what has happened to the sandbox since the last result. A concurrent job leaves that to the current one. */
static void report_losses(struct job *job) {
    disk_end_job(&(struct failure){0}); /* In case its code never started. */
    json_object_set_new(job->result.frame, "interpreter_lost", json_boolean(job->kernels->lost));
    job->kernels->lost = false;
    scoped_buffer struct buffer removals = {0};
    headroom_report(&removals);
    disk_report(&removals);
    if (removals.len)
        result_warn(&job->result, "%s", removals.data);
}

static void finish(struct job *job) {
    assert(job->state == JOB_RUNNING);
    job_close_delivery(job);
    calls_close(job);
    installs_close(job);
    if (job->kernel)
        kernel_drop_stdin_file(job->kernel);
    if (job->kernel && job->kernel->exited)
        kernels_discard(job->kernels, job->kernel);
    job->kernel = job->usage.kernel = NULL;
    if (*job->failure.status) {
        scoped_json json_t *error = failure_to_map(&job->failure);
        result_set_error(&job->result, error);
    }
    if (job->took_effect && result_says_nothing_ran(job->result.frame))
        json_object_set_new(job->result.frame, "status", json_string("error"));
    json_object_set(job->result.frame, "id", job->id);
    if (!job->concurrent)
        report_losses(job);
    egress_report(job->result.frame, job->concurrent);
    json_t *live = programs_running_names(job->programs);
    if (live)
        json_object_set_new(job->result.frame, "live", live);
    result_seal(&job->result);
    if (job->concurrent && job->result.blobs.count)
        json_object_set_new(job->result.frame, "held", json_true());
    json_decref(job->body);
    job->body = NULL;
    job->state = JOB_FINISHED;
    job_emit(job, job->result.frame);
}

void dispatch_advance(struct job *job) {
    if (job->state != JOB_RUNNING || job->held)
        return;
    while (*job->step && !*job->failure.status) {
        if (job->cancelled && !job->stoppable) {
            failure_set(&job->failure, "cancelled", "Cancelled", "the job was cancelled before it ran");
            break;
        }
        job->now_ms = clock_steady_ms();
        enum progress progress = (*job->step)(job);
        job->entering = progress == STEP_OVER;
        if (progress == STEP_WAITING && !job->crowded)
            return;
        if (progress == STEP_WAITING || (job->crowded && job->result.blobs.count))
            refuse_crowded(job);
        job->step++;
        job->wake_ms = INT64_MAX;
    }
    finish(job);
}

void dispatch_watch(const struct job *job, struct watches *watches) {
    if (job->state != JOB_RUNNING)
        return;
    watches_wake_at(watches, job->wake_ms);
    if (job->usage.kernel)
        watches_wake_at(watches, job->usage.sample_at_ms);
    if (job->streaming && job->emit)
        watches_wake_at(watches, events_due_ms(&job->events, job->result.output));
}

void dispatch_forget(struct job *job) {
    assert(!job->kernel);
    int64_t count = job->count;
    bool held = job->held;
    job_close_delivery(job);
    result_free(&job->result);
    json_decref(job->id);
    json_decref(job->body);
    job_init(job, job->sandbox, job->kernels, job->programs);
    job->count = count;
    job->held = held;
}

void dispatch_start(struct job *job, const json_t *run) {
    assert(job->state == JOB_NONE);
    open_result(job);
    int64_t timeout_ms = value_get_int(run, "timeout_ms", 0);
    timeout_ms = timeout_ms > 0 ? timeout_ms : DEFAULT_TIMEOUT_MS;
    job->timeout_ms = timeout_ms < LONGEST_TIMEOUT_MS ? timeout_ms : LONGEST_TIMEOUT_MS;
    job->state = JOB_RUNNING;
    job->id = json_incref(value_get(run, "id"));
    job->body = json_incref(value_get(run, "job"));
    job->step = ops_find(job->body, job->concurrent);
    job->entering = true;
    job->wake_ms = INT64_MAX;
}

static void start_next(struct job *job, const json_t *run) {
    dispatch_forget(job);
    dispatch_start(job, run);
    headroom_begin_job();
    egress_begin_job();
    job->headroom_enforcements = headroom_enforcements();
    job->count++;
    if (value_get(job->body, "session"))
        kernel_write_driver(kernels_find(job->kernels, "python"), job->sandbox);
}

static void resume(struct job *job) {
    if (job->state == JOB_FINISHED) {
        job_emit(job, job->result.frame);
        return;
    }
    calls_repeat(job);
    installs_repeat(job);
    if (job->input_open) {
        delivery_restart_file(job->delivery);
        job_request_input(job);
    }
}

static void take_run(struct job *job, const json_t *run, emit_fn *emit, void *arg) {
    int64_t count = value_get_int(run, "count", -1);
    bool again = count == job->count && job->state != JOB_NONE && json_equal(job->id, value_get(run, "id"));
    if (!again && (count != job->count + 1 || job->state == JOB_RUNNING || !value_get_text(run, "id"))) {
        static const char *const states[] = {"is over", "is running", "awaits its acknowledgement"};
        scoped_json json_t *mismatch = value_pack(
            "{sssIsIso}", "type", "mismatch", "count", (json_int_t)count, "last", (json_int_t)job->count, "message",
            json_sprintf("job %lld is out of step: the sandbox's job %lld %s", (long long)count, (long long)job->count,
                         states[job->state]));
        emit(arg, mismatch);
        return;
    }
    if (!again)
        start_next(job, run);
    job->emit = emit;
    job->arg = arg;
    job->cancelled |= value_get_flag(run, "cancelled");
    if (again)
        resume(job);
}

static void take_input(struct job *job, const json_t *frame) {
    struct failure failure;
    int fed = job->input_open ? delivery_feed(job->delivery, frame, &failure) : 0;
    if (fed)
        job->input_open = false;
    if (fed >= 0)
        return;
    job_close_delivery(job);
    if (job->installing)
        installs_end_delivery(job, &failure);
    else
        job->failure = failure;
}

void dispatch_pass_frame(struct job *job, const json_t *frame, emit_fn *emit, void *arg) {
    bool running = job->state == JOB_RUNNING;
    if (value_has_text(frame, "type", "read")) {
        scoped_json json_t *chunk =
            blobs_read(job->state == JOB_FINISHED ? &job->result.blobs : &(struct blobs){0}, frame);
        job_label(job, chunk);
        emit(arg, chunk);
    } else if (running && value_has_text(frame, "type", "cancel")) {
        job->cancelled = true;
    } else if (running && value_has_text(frame, "type", "answer")) {
        calls_take_answer(job, frame);
        installs_take_answer(job, frame);
    } else if (running && value_has_text(frame, "type", "input_data")) {
        take_input(job, frame);
    }
}

void dispatch_take_frame(struct job *job, const json_t *frame, emit_fn *emit, void *arg) {
    bool current = value_get_int(frame, "count", -1) == job->count;
    if (value_has_text(frame, "type", "run"))
        take_run(job, frame, emit, arg);
    else if (current && job->state == JOB_FINISHED && value_has_text(frame, "type", "ack"))
        dispatch_forget(job);
    else if (current)
        dispatch_pass_frame(job, frame, emit, arg);
    dispatch_advance(job);
}
