/* Takes a job from its `run` frame to its acknowledgement: starts or resumes it, passes it the worker's other
 * frames, calls its steps in order, and sends its result. The loop in server/serve.c is the only caller. */
#pragma once

#include "worker/guest/job/job.h"

/* Takes a frame from the owner, other than hello and ping. emit reaches that owner, until dispatch_detach(). */
void dispatch_take_frame(struct job *job, const json_t *frame, emit_fn *emit, void *arg);
void dispatch_detach(struct job *job);
void dispatch_watch(const struct job *job, struct watches *watches);
void dispatch_advance(struct job *job);
