/* The progress bar of `sandfleet replay`. It redraws a batch's counts on stderr, if that is a terminal. */
#pragma once

#include "worker/replay/play/batch.h"

struct progress {
    uv_timer_t timer;
    const struct batch *batch; /* NULL if there is no bar. */
    int64_t began_ms;
};

/* It does not keep the loop running. */
void progress_start(struct progress *progress, uv_loop_t *loop, const struct batch *batch);
void progress_stop(struct progress *progress); /* Once the loop has ended. Wipes the bar. */
