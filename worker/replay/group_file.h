/* A temporary file of JSON values that gives them back grouped by key. The recorder gathers the records of each job
 * with it, and the importer the lines of each session. It takes 24 bytes of memory for each value. */
#pragma once

#include "worker/replay/value_file.h"

struct group_file {
    struct value_file values;
    struct group_entry *entries;
    size_t count, capacity, next;
    bool sorted;
};

void group_file_add(struct group_file *groups, const char *key, int64_t rank, const json_t *value);
/* After the last group_file_add(): the next value, or NULL. Those of one key come together, in the order of adding, and
 * *first marks the start of a group. Groups come in the order of their least rank. */
json_t *group_file_next(struct group_file *groups, bool *first);
void group_file_close(struct group_file *groups);
