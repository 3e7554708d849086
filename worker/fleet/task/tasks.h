/* A namespace's tasks, as the rest of the fleet sees them. A task begins here, from a record that this worker has read
 * or from one that another worker has handed over by mail. */
#pragma once

#include "worker/fleet/task/task.h"

/* For the namespace's backlog, with the tasks as its argument. */
extern const struct backlog_hooks tasks_backlog_hooks;

void tasks_read_mail(struct tasks *tasks, const json_t *message);
void tasks_tick(struct tasks *tasks);
void tasks_drop_unstarted(struct tasks *tasks); /* But not those of the control topic, which running jobs may need. */
void tasks_end_all(struct tasks *tasks);

size_t tasks_count(const struct tasks *tasks);
size_t tasks_count_waiting(const struct tasks *tasks); /* Those that have not started. */
int64_t tasks_longest_wait_ms(const struct tasks *tasks);
json_t *tasks_claimed_sessions(const struct tasks *tasks); /* The sessions whose job it holds, or may hold. */
