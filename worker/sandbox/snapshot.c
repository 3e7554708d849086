#include "worker/sandbox/snapshot.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/offload/threads.h"

struct snapshot *snapshot_new(void) {
    return snapshot_hold(memory_zeroed(sizeof(struct snapshot)));
}

struct snapshot *snapshot_hold(struct snapshot *snapshot) {
    if (snapshot)
        snapshot->references++;
    return snapshot;
}

void snapshot_release(struct snapshot *snapshot) {
    if (!snapshot || --snapshot->references)
        return;
    for (size_t i = 0; i < snapshot->count; i++)
        close(snapshot->files[i].fd);
    free(snapshot);
}

static void release(void *snapshot) {
    snapshot_release(snapshot);
}

static void on_released(void *snapshot) {}

void snapshot_release_on(struct threads *threads, struct snapshot *snapshot) {
    if (snapshot)
        threads_run(threads, release, on_released, snapshot);
}

bool snapshot_name_is_valid(const char *name) {
    size_t len = name ? strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789._-") : 0;
    return len > 0 && len < SNAPSHOT_NAME_SIZE && !name[len] && name[0] != '.';
}

int snapshot_add(struct snapshot *snapshot, const char *name, int fd, int64_t size, struct error *err) {
    if (snapshot->count == SNAPSHOT_MAX_FILES || !snapshot_name_is_valid(name)) {
        close(fd);
        return error_set(err, ERROR_INVALID, "a snapshot has at most %d files, each with a short and plain name",
                         SNAPSHOT_MAX_FILES);
    }
    struct snapshot_file *file = &snapshot->files[snapshot->count++];
    *file = (struct snapshot_file){.size = size, .fd = fd};
    memcpy(file->name, name, strlen(name));
    return 0;
}

int64_t snapshot_bytes(const struct snapshot *snapshot) {
    int64_t bytes = 0;
    for (size_t i = 0; i < snapshot->count; i++)
        bytes += snapshot->files[i].size;
    return bytes;
}
