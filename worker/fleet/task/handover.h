/* A job's reader hands it to another worker, the runner, when the session's sandbox is there or should be created
 * there. This module has both ends of that mail. The record goes once. The reader then asks Redis about the job every
 * second, and reminds the runner, which answers whether it still holds the job. A runner of release 0.1 does not
 * answer, so it gets the record again after every few reminders. */
#pragma once

#include "worker/fleet/task/task.h"

/* The reader's end. */
void handover_send(struct task *task, const char *worker); /* The worker must run the job, or may be running it. */
void handover_send_record(struct task *task, const char *worker, const char *token); /* It should create the sandbox. */
bool handover_remind_placed(struct task *task); /* False unless the job is placed on a worker that still answers. */
void handover_forget(struct task *task);        /* The job is this worker's again. */
enum task_event handover_read_answer(struct task *task, const json_t *message);
enum task_event handover_read_wake(struct task *task, const json_t *message);

/* The runner's end. */
void handover_accept(struct task *task, const json_t *message);
/* Tells the reader whether this worker holds the record. task is NULL if it does not. A worker that is `full` claims to
 * hold the record, so that the reader does not send it again yet. */
void handover_answer(const struct task_services *services, struct task *task, const json_t *message, bool full);
void handover_spend_token(struct task *task); /* The scheduler knows of the job, so the worker's reports include it. */
/* Tells the task's reader, if any, that Redis has news of the job. The mail includes the result, unless that is
 * large. */
void handover_wake_reader(struct task *task);
void handover_tell_acted(const struct task *task); /* So that the reader lets the next concurrent job start. */
/* For either end. A runner that has not woken the reader returns the job to it. */
void handover_close(struct task *task);
