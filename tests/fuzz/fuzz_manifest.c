/* Any bytes: a manifest that is accepted is written back with the same content. */
#include <assert.h>

#include "worker/checkpoint/manifest.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct error err;
    struct manifest *first = manifest_decode(data, size, &err);
    if (!first)
        return 0;
    scoped_buffer struct buffer bytes = {0};
    manifest_encode(first, &bytes);
    struct manifest *second = manifest_decode(bytes.data, bytes.len, &err);
    assert(second && manifest_same_content(first, second) && first->total_bytes == second->total_bytes);
    const struct stored_snapshot *snapshot = first->snapshot;
    for (size_t i = 0; snapshot && snapshot->file_count && i < snapshot->object_count; i++) {
        struct snapshot_part part = stored_snapshot_part(snapshot, i);
        assert(part.file < snapshot->file_count && part.len && part.len <= SNAPSHOT_PART_BYTES);
        assert(part.offset + (int64_t)part.len <= snapshot->files[part.file].size);
    }
    manifest_release(first);
    manifest_release(second);
    return 0;
}
