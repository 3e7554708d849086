#include "worker/replay/group_file.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/digest.h"

struct group_entry {
    uint64_t key;
    int64_t rank, offset;
};

void group_file_add(struct group_file *groups, const char *key, int64_t rank, const json_t *value) {
    assert(!groups->sorted);
    if (groups->count == groups->capacity) {
        groups->capacity = groups->capacity ? 2 * groups->capacity : 64;
        groups->entries = must(reallocarray(groups->entries, groups->capacity, sizeof *groups->entries));
    }
    char digest[65];
    digest_sha256_hex(digest, key, strlen(key));
    digest[16] = 0;
    groups->entries[groups->count++] =
        (struct group_entry){strtoull(digest, NULL, 16), rank, value_file_append(&groups->values, value)};
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_key(const void *left, const void *right) {
    const struct group_entry *a = left, *b = right;
    return a->key != b->key ? ORDER(a->key, b->key) : ORDER(a->offset, b->offset);
}

static int by_rank(const void *left, const void *right) {
    const struct group_entry *a = left, *b = right;
    return a->rank != b->rank ? ORDER(a->rank, b->rank) : by_key(a, b);
}

static void sort_groups(struct group_file *groups) {
    struct group_entry *entries = groups->entries;
    qsort(entries, groups->count, sizeof *entries, by_key);
    for (size_t start = 0, end; start < groups->count; start = end) {
        struct group_entry group = entries[start];
        for (end = start; end < groups->count && entries[end].key == group.key; end++)
            group.rank = entries[end].rank < group.rank ? entries[end].rank : group.rank;
        for (size_t i = start; i < end; i++) /* Groups of equal rank then keep the order of adding. */
            entries[i] = (struct group_entry){(uint64_t)group.offset, group.rank, entries[i].offset};
    }
    qsort(entries, groups->count, sizeof *entries, by_rank);
    groups->sorted = true;
}

json_t *group_file_next(struct group_file *groups, bool *first) {
    if (groups->next == groups->count)
        return NULL;
    if (!groups->sorted)
        sort_groups(groups);
    const struct group_entry *entry = &groups->entries[groups->next++];
    int64_t offset = entry->offset;
    *first = entry->key == (uint64_t)offset;
    json_t *value = value_file_read(&groups->values, &offset);
    if (!value && !groups->values.error_number)
        groups->values.error_number = EIO;
    return value;
}

void group_file_close(struct group_file *groups) {
    value_file_close(&groups->values);
    free(groups->entries);
    *groups = (struct group_file){0};
}
