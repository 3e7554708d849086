/* A claim is Redis's permission for this worker to run a job in a given sandbox, under a given epoch. This module has
 * the steps from the verdict that grants it to the finish script that ends it. advance.c calls them, and gives each the
 * callback that it should wait with. */
#pragma once

#include "worker/fleet/task/task.h"
#include "worker/run/run.h"

#define MAX_FAILED_SANDBOXES 3 /* A job is refused once this many sandboxes have failed before it reached them. */

struct claim {
    /* From the verdict. */
    int64_t era, epoch, count, attempt;
    struct sandbox_ref ref;
    json_t *options;
    char session_state[16]; /* What the job finds, for its result. */
    bool inherited;         /* Another task may have sent the job to the guest. */
    bool cancelled, durable, may_rerun;
    char *checkpoint; /* The session's last, or NULL. */
    json_t *lost, *history;
    json_t *record; /* The place of the record that first claimed the job. NULL for a new claim. */

    struct run *run;
    struct transfer *save;
    json_t *open_calls; /* Unanswered tool calls, as keys. */
    int64_t polled_at_ms;
    bool evicted; /* The job has been cancelled because its sandbox is about to end. */

    /* For the finish script. */
    json_t *ending, *result;
    char *live;            /* See run_live(), as JSON. */
    struct buffer packed;  /* The result. */
    struct buffer pointer; /* To its copy in the store, if it has one. */
};

void claim_open(struct task *task, const struct script_reply *verdict); /* Replaces any that it has. */
bool claim_link(struct task *task); /* True if the link is ready; otherwise a hook follows. */
void claim_run(struct task *task, const struct run_hooks *hooks);
void claim_stop_if_evicted(struct task *task); /* For a running job. Its result follows as usual. */
/* Takes the guest's result. True if it needs no checkpoint; otherwise `saved` follows. */
bool claim_save(struct task *task, json_t *result, transfer_fn *saved);
/* Sets what the finish script is told. saved is NULL if no checkpoint was written, and err says why if one was due. */
void claim_conclude(struct task *task, const struct transfer_outcome *saved, const struct error *err);
void claim_detach(struct task *task); /* Has the claim end with the job left running, for any worker to adopt. */
void claim_finish(struct task *task, script_fn *done); /* done gets the task, retained. */
enum task_event claim_read_finish(struct task *task, const struct script_reply *reply);

enum task_event claim_judge_broken_link(struct task *task, const struct error *why);
enum task_event claim_judge_failed_run(struct task *task, const struct error *why);

void claim_close_run(struct task *task); /* Needed once its link has gone. The job goes on in the guest. */
void claim_release(struct task *task);   /* Gives back its claim, its sandbox and its slot, if it has them. */
