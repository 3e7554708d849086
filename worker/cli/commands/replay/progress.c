#include "worker/cli/commands/replay/progress.h"

#include <inttypes.h>
#include <sys/ioctl.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define REDRAW_MS 100
#define BAR_COLUMNS 20
#define WIPE "\r\x1b[K"

static void draw(uv_timer_t *timer) {
    const struct progress *progress = timer->data;
    const struct batch *batch = progress->batch;
    const int64_t *runs = batch->totals.runs;
    int64_t steps = batch->plan->step_count, seconds = (clock_steady_ms() - progress->began_ms) / 1000;
    int filled = steps ? (int)(BAR_COLUMNS * batch->context.steps_done / steps) : 0;
    scoped_text char *line = text_format(
        "[%-*.*s] %" PRId64 "/%" PRId64 " runs, %" PRId64 " different, %" PRId64 " failed, %" PRId64 ":%02d",
        BAR_COLUMNS, filled, "####################", totals_sum(runs), batch->plan->run_count, runs[VERDICT_DIFFERENT],
        runs[VERDICT_FAILED], seconds / 60, (int)(seconds % 60));
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    /* The cursor goes back, so that a message overwrites the bar. */
    (void)fprintf(stderr, WIPE "%.*s\r", size.ws_col ? size.ws_col - 1 : 79, line);
}

void progress_start(struct progress *progress, uv_loop_t *loop, const struct batch *batch) {
    *progress = (struct progress){.batch = isatty(STDERR_FILENO) ? batch : NULL, .began_ms = clock_steady_ms()};
    if (!progress->batch)
        return;
    uv_timer_init(loop, &progress->timer);
    progress->timer.data = progress;
    uv_timer_start(&progress->timer, draw, 0, REDRAW_MS);
    uv_unref((uv_handle_t *)&progress->timer);
}

void progress_stop(struct progress *progress) {
    if (!progress->batch)
        return;
    (void)fputs(WIPE, stderr);
    uv_close((uv_handle_t *)&progress->timer, NULL);
    uv_run(progress->timer.loop, UV_RUN_DEFAULT);
}
