/* Builds one piece of an archive for the packer. It leaves room for the data of unchanged files, and reads that only
 * if the piece turns out to be one that the worker lacks. */
#pragma once

#include "worker/guest/checkpoint/piece_cache.h"

/* A zeroed one is empty. */
struct piece_draft {
    struct buffer bytes, recipe;
    struct buffer gaps, gap_paths; /* The data that is yet to be read. */
    enum freshness freshness;
    bool has_data, has_links;
};

/* A part of a file. */
struct run {
    const char *path; /* Plain, below the root. */
    const struct stat *info;
    enum freshness freshness;
    int64_t offset;
    size_t len;
};

/* The text is the name, and a NUL and the target unless that is NULL. */
void piece_add_record(struct piece_draft *draft, enum record_kind kind, mode_t mode, int64_t number, const char *name,
                      const char *target);
/* Where the next run's data can be read to, with room for len bytes. */
char *piece_reserve_run(struct piece_draft *draft, size_t len);
/* An old file's run is left to be read later. Any other must be at the reserved place. */
void piece_add_run(struct piece_draft *draft, const struct run *run);
/* Lends the draft's bytes to the piece, until piece_clear(), and adds it to the spans. `known` is as for
 * packer_open(). */
int piece_finish(struct piece_draft *draft, int root_fd, struct spans *spans, const json_t *known,
                 struct packed_piece *piece, struct error *err);
void piece_clear(struct piece_draft *draft);
void piece_free(struct piece_draft *draft);
