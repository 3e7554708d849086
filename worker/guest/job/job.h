/* The state of a job, which is running, or finished and waiting for its acknowledgement. The sandbox has one current
 * job, and any others are concurrent ones (concurrent.h).
 *
 * A job is a list of steps, chosen by its op (ops.c). dispatch.c calls the current step on every turn of the loop
 * until the step says that it is over. A step that fails sets the job's failure, and the result is sent without the
 * later steps. */
#pragma once

#include "worker/guest/files/delivery.h"
#include "worker/guest/job/events.h"
#include "worker/guest/job/usage.h"
#include "worker/guest/kernels/kernels.h"
#include "worker/guest/programs/programs.h"

#define JOB_INPUT_MS 120000

enum job_state { JOB_NONE, JOB_RUNNING, JOB_FINISHED };
enum progress { STEP_FAILED = -1, STEP_WAITING, STEP_OVER };

struct job;
typedef enum progress step_fn(struct job *job);

/* Where a `process` job stands while it waits. */
struct program_wait {
    int64_t until_ms, offsets[2];
    int64_t tell_at_ms;   /* When the worker is sent `acted`. */
    int64_t output_at_ms; /* When it found the program's first output, or 0. */
    bool told;
};

struct job {
    struct sandbox *sandbox;
    struct kernels *kernels;
    struct programs *programs;
    emit_fn *emit; /* To the worker. NULL while none has asked for this job. */
    void *arg;

    bool held; /* A kernel is still busy with a save, so no step may run. */

    /* Of a concurrent job. */
    bool concurrent;
    bool crowded;  /* The guest has too many already, so this one must end at once. */
    bool repeated; /* A job with its id has had its effect. */
    int64_t route;
    struct program_wait program_wait;

    enum job_state state;
    int64_t count, timeout_ms;
    json_t *id, *body;
    struct result result;
    struct failure failure;

    step_fn *const *step;
    bool entering;   /* The step is being called for the first time. */
    int64_t now_ms;  /* Of this call. */
    int64_t wake_ms; /* When a waiting step is called at the latest. It stays until the step moves it. */
    bool cancelled;  /* Fails a waiting step at once, unless that is `stoppable` and so ends by itself. */
    bool stoppable;
    /* Code has been handed over, or the sandbox has changed. From then on the result cannot say that nothing ran. */
    bool took_effect;

    struct kernel *kernel;     /* The kernel that runs this job, once it is chosen. */
    struct delivery *delivery; /* Of its files, or of wheels. */
    bool input_open;

    /* While code runs. */
    struct usage usage;
    int64_t kill_ms;
    int64_t oom_kills, headroom_enforcements; /* Their counts before it. */
    bool watches_files, beside_programs, timed_out, streaming;
    struct events events;
    json_t *calls;      /* The open `tool_call` frames, by their `call`. */
    int64_t installs;   /* How many have been asked for. */
    json_t *resolving;  /* The open `resolve` frame. */
    json_t *installing; /* The answer that its client gets once the wheels have come. */
    struct workspace wheels;
    json_t *install_error; /* Why the worker did not serve the latest `resolve`, or NULL. */
};

void job_init(struct job *job, struct sandbox *sandbox, struct kernels *kernels, struct programs *programs);
bool job_is_install(const struct job *job);
/* Fails the job if its session has guards, which only Python can enforce. `what` names the op or the language. */
int job_check_unguarded(struct job *job, const char *what);
void job_label(const struct job *job, json_t *frame); /* Adds its count or its route. */
void job_emit(void *arg, json_t *frame);              /* arg is the job. Lends the frame, and labels it. */
/* Moves job->delivery on, asks the worker for what it needs, and closes it at its end. Returns as delivery_advance().
 */
int job_deliver(struct job *job, struct failure *failure);
void job_request_input(struct job *job); /* Asks the worker for the next bytes of job->delivery. */
void job_close_delivery(struct job *job);
