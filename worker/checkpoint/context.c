#include "worker/checkpoint/context.h"

#include <assert.h>

#include "common/base/memory.h"
#include "worker/checkpoint/manifest_cache.h"
#include "worker/checkpoint/snapshot_cache.h"

#define MANY_TRANSFERS 8
#define MAX_WINDOW 4
#define MAX_THREADS 4

struct checkpoints *checkpoints_open(uv_loop_t *loop, const struct settings *settings, struct store *store) {
    struct checkpoints *all = memory_zeroed(sizeof *all);
    *all = (struct checkpoints){.loop = loop, .settings = settings, .store = store};
    return checkpoints_hold(all);
}

void checkpoints_close(struct checkpoints *all) {
    all->store = NULL;
    snapshot_cache_clear(all);
    checkpoints_release(all);
}

struct checkpoints *checkpoints_hold(struct checkpoints *all) {
    all->users++;
    return all;
}

static void on_threads_closed(void *nothing) {}

void checkpoints_release(struct checkpoints *all) {
    assert(all->users > 0);
    if (--all->users)
        return;
    manifest_cache_clear(all);
    if (all->threads)
        threads_close(all->threads, on_threads_closed, NULL);
    free(all);
}

struct threads *checkpoints_threads(struct checkpoints *all) {
    if (!all->threads)
        all->threads = threads_open(all->loop, MAX_THREADS);
    return all->threads;
}

size_t checkpoints_window(const struct checkpoints *all) {
    return all->transfers > MANY_TRANSFERS ? 1 : MAX_WINDOW;
}
