#include "worker/checkpoint/context.h"

#include <assert.h>

#include "common/base/memory.h"
#include "worker/checkpoint/manifest_cache.h"

struct checkpoints *checkpoints_open(uv_loop_t *loop, const struct settings *settings, struct store *store) {
    struct checkpoints *all = memory_zeroed(sizeof *all);
    *all = (struct checkpoints){.loop = loop, .settings = settings, .store = store};
    return checkpoints_hold(all);
}

void checkpoints_close(struct checkpoints *all) {
    all->store = NULL;
    checkpoints_release(all);
}

struct checkpoints *checkpoints_hold(struct checkpoints *all) {
    all->users++;
    return all;
}

void checkpoints_release(struct checkpoints *all) {
    assert(all->users > 0);
    if (--all->users)
        return;
    manifest_cache_clear(all);
    free(all);
}
