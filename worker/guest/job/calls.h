/* Passes a running cell's requests to the worker, and the answers back to its kernel. There are two kinds: a tool
 * call, and `resolve`, which asks which wheels to install and is answered once they have been delivered. */
#pragma once

#include "worker/guest/job/job.h"

void calls_take_message(struct job *job, json_t *message); /* From the kernel. */
void calls_take_answer(struct job *job, const json_t *frame);
void calls_advance(struct job *job); /* Continues the delivery of wheels, if there is one. */
/* Answers the kernel's `resolve`: with the wheels' paths, or with the failure if there is one. */
void calls_end_install(struct job *job, const struct failure *failure);
void calls_repeat(struct job *job); /* Sends the open ones again, for a new owner. */
void calls_close(struct job *job);
