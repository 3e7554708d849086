/* A task is one Kafka record on its way to a reply. This module holds a task's data, and the table of a namespace's
 * tasks. Only the files of this folder use its structs, and only advance.c changes a task's state. */
#pragma once

#include <uthash.h>

#include "common/wire/job.h"
#include "common/wire/trace.h"
#include "worker/fleet/capacity/observers.h"
#include "worker/fleet/capacity/placement.h"
#include "worker/fleet/capacity/pool.h"
#include "worker/fleet/kafka/backlog.h"
#include "worker/fleet/retry.h"
#include "worker/fleet/task/moves.h"

/* The modules that a namespace's tasks work with. */
struct task_services {
    struct tenant *tenant;
    struct scheduler *scheduler;
    struct placement *placement;
    struct pool *pool;
    struct observers *observers;
    struct reaper *reaper;
    struct lease *lease;
};

struct tasks {
    struct task_services services;
    struct task *by_place; /* In the order of their arrival. */
    struct task *by_id;
    struct task *running;
    struct session_queue *queues, *concurrent_queues;
    size_t handed_bytes; /* Of the records that other workers have handed over. */
    uint64_t serials;
};

/* See handover.h. */
struct handover {
    /* At the reader. */
    char *runner;     /* The worker that has been sent the record, or NULL. */
    bool placed_away; /* That worker is to create the sandbox. */
    unsigned unanswered, returns;
    int64_t heard_at_ms;

    /* At the runner. */
    bool placed_here, told_reader;
    char *token; /* Until it is spent. */
};

struct task {
    struct tasks *tasks;
    struct tenant *tenant;
    enum task_state state;
    bool advancing;
    unsigned references; /* One until it ends, and one for each script call that has yet to answer. */
    uint64_t serial;

    /* What the record says. */
    struct record *record;
    char *id;      /* NULL if the record is unreadable. */
    char *session; /* The name of its Redis key: "session:NAME", or "solo:ID" for a job with no session. */
    bool sessionless, invalid;
    char trace[TRACE_SIZE];                /* See task_trace(). */
    struct job *job;                       /* See task_job(). */
    int64_t received_at_ms, expires_at_ms; /* On the wall clock. */

    /* Who waits for it. */
    struct backlog_entry *entry; /* NULL unless this worker has read the record, in its latest assignment. */
    bool orphaned;               /* The record's partition was replaced, so no other worker will read the record. */
    char *reader;                /* The worker that handed it over, or NULL. */
    struct handover handover;

    /* What it holds. */
    struct session_queue *queue;
    struct ticket *ticket;
    struct borrower borrower;
    struct observer observer;
    struct claim *claim;
    struct result_call *result_call;
    struct reply *reply;
    struct retry retry;

    /* What its next offer must know. */
    struct sandbox_request wanted;
    json_t *refusal;  /* The result for the job, unless it has already started on some worker. */
    char *unusable;   /* A checkpoint that could not be restored. */
    bool concurrent;  /* See concurrent.h. A file op is concurrent only while its session seems busy. */
    bool renew_epoch; /* The guest refused its epoch. */
    bool blocked;     /* Its session's current job is not in the session's queue. */
    bool asked_early; /* See session_queue_next_unasked(). */
    bool hinted;      /* A hint came while it could not act on one. */
    unsigned failed_sandboxes;
    bool has_offered;
    int64_t offer_due_ms;     /* Not 0 if it has put off its first offer to wait for a slot. */
    int64_t failing_since_ms; /* Of its present run of failures, or 0. */

    /* What outlasts a claim. */
    char sent_to[sizeof((struct sandbox_ref){0}).id]; /* The last sandbox to be given the job. */
    int64_t queued_ms;
    int64_t wait_ends_at_ms, told_of_pull_at_ms; /* 0 until they are needed. */
    bool polling;                                /* The signals script has yet to answer. */
    json_t *result;                              /* As Redis has it, until the reply is sent. */
    bool repeated;                               /* That result was first given to another record. */

    struct task *queue_prev, *queue_next, *running_prev, *running_next;
    UT_hash_handle by_place, by_id;
};

/* Takes record. The task is TASK_QUEUED, and has no ticket and no place in a session's queue yet. */
struct task *task_open(struct tasks *tasks, struct record *record);
void task_close(struct task *task); /* Takes it out of the table. It is freed once no script call refers to it. */
struct task *task_retain(struct task *task);
bool task_release(struct task *task); /* Balances task_retain(). False if the task has ended, and so may be gone. */

struct task *task_at(const struct tasks *tasks, const struct record_place *place);
struct task *task_of(const struct tasks *tasks, const struct record *record); /* With that place and content. */
struct task *task_with_id(const struct tasks *tasks, const char *id);         /* Any one, if the id was sent twice. */

/* The decoded job, lent until task_forget_job(). A backlog is held undecoded, which takes a fraction of the memory. */
const struct job *task_job(struct task *task);
void task_forget_job(struct task *task); /* Unless it has a claim, whose run borrows the job. */
/* For a session that works in WORKSPACE. The change lasts until task_forget_job(). */
void task_make_paths_relative(struct task *task);
int64_t task_timeout_ms(struct task *task);
/* The job's timeout, plus the time that its guest then waits for a worker. */
int64_t task_patience_ms(struct task *task);
json_t *task_caption(struct task *task);         /* What a reply says of its job, as JSON, for a caller who polls. */
const char *task_trace(const struct task *task); /* Its record's traceparent, for the log, or NULL. */
json_t *task_claimant(const struct task *task);  /* An id for the task that is unique in the fleet. */
json_t *task_script_args(struct task *task);     /* The fields that tell a script which job and record it is. */
void task_add_caps(const struct task *task, json_t *args); /* For caps.lua, if the operator has set any. */
bool task_is_read_here(const struct task *task);           /* Whether this worker is the one to reply. */
bool task_is_wanted(const struct task *task);              /* Whether this worker should still try to start it. */
int64_t task_failing_for_ms(struct task *task); /* Counts from the first call since failing_since_ms was cleared. */
