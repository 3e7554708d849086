/* The file that holds the outcomes (outcome.h) of a batch. The reports read them from it one at a time, and --resume
 * reads it to learn which runs have ended. */
#pragma once

#include "worker/replay/value_file.h"

struct journal {
    struct value_file outcomes;
    FILE *offsets; /* For each index, where its outcome is. */
    char *path;    /* NULL if it does not outlast the process. */
    bool is_own;   /* The user did not name it. */
};

/* digest stands for the runs and for all options that bear on an outcome. With a NULL path, the file is in the cache
 * directory. `resume` keeps the outcomes that are in it, but for failed ones. Call journal_close() in any case. */
int journal_open(struct journal *journal, const char *path, const char *digest, bool resume, struct error *err);
int journal_add(struct journal *journal, const json_t *outcome, struct error *err);
json_t *journal_get(struct journal *journal, int64_t index); /* NULL if it has none. */
void journal_close(struct journal *journal, bool finished);  /* Deletes its own file if the batch is finished. */
