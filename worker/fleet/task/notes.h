/* Writes the notes that a claim leaves in its guest's journal. They hold what Redis was told about the session and the
 * job, so that redis/scripts/recover.lua can tell it again. */
#pragma once

#include "worker/fleet/task/task.h"

json_t *notes_for_run(struct task *task);
json_t *notes_for_acknowledgement(struct task *task); /* Once Redis has taken the result. */
