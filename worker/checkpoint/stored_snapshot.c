#include "worker/checkpoint/stored_snapshot.h"

#include <assert.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/buffer.h"

#define VERSION 1
#define NAME_DIGITS 64
#define MAX_BYTES (SNAPSHOT_MAX_OBJECTS * SNAPSHOT_PART_BYTES)

static size_t parts_of(int64_t size) {
    return (size_t)((size + SNAPSHOT_PART_BYTES - 1) / SNAPSHOT_PART_BYTES);
}

static struct stored_snapshot *stored_new(size_t object_count) {
    struct stored_snapshot *stored = memory_zeroed(sizeof *stored + object_count * sizeof *stored->objects);
    stored->object_count = object_count;
    return stored;
}

static void add_file(struct stored_snapshot *stored, const char *name, int64_t size) {
    memcpy(stored->files[stored->file_count].name, name, strlen(name));
    stored->files[stored->file_count++].size = size;
}

struct stored_snapshot *stored_snapshot_plan(const struct snapshot *snapshot, int64_t max_bytes, struct error *err) {
    size_t count = 0;
    for (size_t i = 0; i < snapshot->count; i++)
        count += parts_of(snapshot->files[i].size);
    if (count > SNAPSHOT_MAX_OBJECTS || snapshot_bytes(snapshot) > max_bytes) {
        error_set(err, ERROR_INVALID, "it has %lld MB, which is over the limit of %lld MB",
                  (long long)snapshot_bytes(snapshot) >> 20, (long long)MIN(max_bytes, MAX_BYTES) >> 20);
        return NULL;
    }
    struct stored_snapshot *stored = stored_new(count);
    for (size_t i = 0; i < snapshot->count; i++)
        add_file(stored, snapshot->files[i].name, snapshot->files[i].size);
    return stored;
}

json_t *stored_snapshot_encode(const struct stored_snapshot *stored) {
    json_t *files = must(json_array());
    for (size_t i = 0; i < stored->file_count; i++)
        json_array_append_new(files, value_pack("[sI]", stored->files[i].name, (json_int_t)stored->files[i].size));
    scoped_buffer struct buffer objects = {0};
    buffer_append(&objects, "", 0);
    for (size_t i = 0; i < stored->object_count; i++)
        buffer_append(&objects, stored->objects[i], NAME_DIGITS);
    return value_pack("{sisoss}", "version", VERSION, "files", files, "objects", objects.data);
}

static bool decode_files(struct stored_snapshot *stored, const json_t *rows) {
    size_t index, parts = 0;
    const json_t *row;
    json_array_foreach (rows, index, row) {
        const char *name = json_string_value(json_array_get(row, 0));
        json_int_t size = json_integer_value(json_array_get(row, 1));
        if (index == SNAPSHOT_MAX_FILES || !snapshot_name_is_valid(name) || size < 0 || size > MAX_BYTES)
            return false;
        add_file(stored, name, size);
        parts += parts_of(size);
    }
    return parts == stored->object_count;
}

struct stored_snapshot *stored_snapshot_decode(const json_t *map) {
    const char *objects = value_get_text(map, "objects");
    size_t len = objects ? strspn(objects, "0123456789abcdef") : 0;
    if (!len || objects[len] || len % NAME_DIGITS || len / NAME_DIGITS > SNAPSHOT_MAX_OBJECTS)
        return NULL;
    struct stored_snapshot *stored = stored_new(len / NAME_DIGITS);
    for (size_t i = 0; i < stored->object_count; i++)
        memcpy(stored->objects[i], objects + i * NAME_DIGITS, NAME_DIGITS);
    if (value_get_int(map, "version", 0) != VERSION || !decode_files(stored, value_get(map, "files")))
        stored->file_count = 0;
    return stored;
}

struct snapshot_part stored_snapshot_part(const struct stored_snapshot *stored, size_t object) {
    assert(stored->file_count && object < stored->object_count);
    size_t file = 0;
    for (; object >= parts_of(stored->files[file].size); file++)
        object -= parts_of(stored->files[file].size);
    int64_t offset = (int64_t)object * SNAPSHOT_PART_BYTES;
    return (struct snapshot_part){
        .file = file, .offset = offset, .len = (size_t)MIN(stored->files[file].size - offset, SNAPSHOT_PART_BYTES)};
}
