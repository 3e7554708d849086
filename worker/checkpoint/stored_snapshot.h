/* The part of a manifest that describes the checkpoint's snapshot: its files, and the objects into which they are cut.
 * No object holds bytes of two files. This module does no I/O. */
#pragma once

#include "common/base/memory.h"
#include "common/base/value.h"
#include "worker/sandbox/snapshot.h"

#define SNAPSHOT_PART_BYTES ((int64_t)2 << 20) /* Of a file, in each of its objects but the last. */
#define SNAPSHOT_MAX_OBJECTS 8192

struct stored_snapshot {
    size_t file_count; /* 0 if its format is one that this worker cannot restore, but can still renew and delete. */
    struct {
        char name[SNAPSHOT_NAME_SIZE];
        int64_t size;
    } files[SNAPSHOT_MAX_FILES];
    size_t object_count;
    char objects[][65]; /* Each is a SHA-256, or empty until it has been stored. */
};

/* What one object holds. */
struct snapshot_part {
    size_t file, len;
    int64_t offset;
};

/* Both return one to be freed, or NULL. The first fails if the snapshot is over max_bytes or the format's limit. */
struct stored_snapshot *stored_snapshot_plan(const struct snapshot *snapshot, int64_t max_bytes, struct error *err);
struct stored_snapshot *stored_snapshot_decode(const json_t *map);
json_t *stored_snapshot_encode(const struct stored_snapshot *stored);
struct snapshot_part stored_snapshot_part(const struct stored_snapshot *stored, size_t object);
