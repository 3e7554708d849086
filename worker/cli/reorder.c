#include "worker/cli/reorder.h"

#include <fcntl.h>

#include "common/base/environment.h"
#include "common/base/memory.h"

struct item {
    bool filled;
    int64_t tag;
    char *bytes; /* NULL if they are in the file. */
    size_t len;
    off_t offset;
};

struct reorder {
    struct reorder_limits limits;
    struct item *ring;
    uint64_t first, next;
    size_t memory_bytes;
    int64_t file_bytes;
    int file;
    off_t file_end;
};

struct reorder *reorder_open(struct reorder_limits limits) {
    struct reorder *reorder = memory_zeroed(sizeof *reorder);
    *reorder = (struct reorder){limits, memory_zeroed(limits.places * sizeof(struct item)), .file = -1};
    return reorder;
}

bool reorder_is_full(const struct reorder *reorder) {
    return reorder->next - reorder->first == reorder->limits.places ||
           reorder->memory_bytes > reorder->limits.memory_bytes ||
           reorder->file_bytes + (int64_t)reorder->memory_bytes > reorder->limits.waiting_bytes;
}

bool reorder_is_empty(const struct reorder *reorder) {
    return reorder->next == reorder->first;
}

uint64_t reorder_reserve(struct reorder *reorder) {
    return reorder->next++;
}

static bool spill(struct reorder *reorder, struct item *item, const void *bytes) {
    if (reorder->file < 0) {
        scoped_text char *path = text_format("%s/sandfleet-XXXXXX", env_temp_folder());
        if ((reorder->file = mkostemp(path, O_CLOEXEC)) < 0)
            return false;
        unlink(path);
    }
    if (pwrite(reorder->file, bytes, item->len, reorder->file_end) != (ssize_t)item->len)
        return false;
    item->offset = reorder->file_end;
    reorder->file_end += (off_t)item->len;
    reorder->file_bytes += (int64_t)item->len;
    return true;
}

void reorder_fill(struct reorder *reorder, uint64_t place, int64_t tag, const void *bytes, size_t len) {
    struct item *item = &reorder->ring[place % reorder->limits.places];
    *item = (struct item){.filled = true, .tag = tag, .len = len};
    if (len && reorder->memory_bytes + len > reorder->limits.memory_bytes && spill(reorder, item, bytes))
        return;
    item->bytes = memory_copy(bytes, len);
    reorder->memory_bytes += len;
}

static int read_back(struct reorder *reorder, const struct item *item, struct buffer *out, struct error *err) {
    if (pread(reorder->file, buffer_reserve(out, item->len), item->len, item->offset) != (ssize_t)item->len)
        return error_errno(err, "read a result back from the temporary file");
    buffer_commit(out, item->len);
    (void)fallocate(reorder->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, item->offset, (off_t)item->len);
    reorder->file_bytes -= (int64_t)item->len;
    if (!reorder->file_bytes) {
        close_fd(&reorder->file);
        reorder->file_end = 0;
    }
    return 0;
}

int reorder_take(struct reorder *reorder, int64_t *tag, struct buffer *out, struct error *err) {
    struct item *item = &reorder->ring[reorder->first % reorder->limits.places];
    if (!item->filled)
        return 0;
    if (item->bytes) {
        buffer_append(out, item->bytes, item->len);
        reorder->memory_bytes -= item->len;
        free(item->bytes);
    } else if (read_back(reorder, item, out, err) < 0) {
        return -1;
    }
    *tag = item->tag;
    *item = (struct item){0};
    reorder->first++;
    return 1;
}

void reorder_close(struct reorder *reorder) {
    for (; reorder->first < reorder->next; reorder->first++)
        free(reorder->ring[reorder->first % reorder->limits.places].bytes);
    close_fd(&reorder->file);
    free(reorder->ring);
    free(reorder);
}
