/* Replays one run, and gives its outcome to the batch. Usually that takes one pass (pass.h), whose replies it compares
 * with the recording. It starts again if the run needs other sandbox options (sandbox_options.h), and with --against it
 * makes passes on two images (against.h). Loop thread only. */
#pragma once

#include "worker/replay/play/context.h"

struct player;

struct player *player_start(struct play_context *context, json_t *run, int64_t index, size_t slot); /* Takes run. */
void player_cancel(struct player *player); /* After a halt: stops the job in hand. */
