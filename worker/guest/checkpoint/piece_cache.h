/* Lets a save leave out the work for files that have not changed since the last one. It has two ways.
 *
 * Where a tracker (tracker.h) can name all that has changed, the save repeats the other spans (spans.h), and does not
 * even look at their files.
 *
 * A piece that must be packed is looked up by its recipe: its records, with each file's identity and change time in
 * place of its data. If the last save had that recipe, nothing is read. That is enough unless a file is written through
 * a mapping, which may leave its times alone. So a file that a process has open for writing is always read, and so is
 * one that the tracker has seen closed since. With no tracker, only a file on disk is trusted, where a new mapping sets
 * the time with its first write.
 *
 * Those checks cost more than reading a few files, so they start for a root only once a save has much to do there. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/checkpoint/spans.h"

/* From best to worst. A piece is as its worst file is. */
enum freshness {
    FRESHNESS_OLD,       /* Unchanged since the last save, so its piece may be known. */
    FRESHNESS_NEW,       /* It must be read, and its piece can be remembered. */
    FRESHNESS_UNSETTLED, /* It could change with no trace. */
};

struct cached_folder {
    int fd;
    bool examined, in_memory; /* False at first, and for the cache to set. */
};

struct piece_cache *piece_cache_open(void);
void piece_cache_close(struct piece_cache *cache);

/* Borrows the roots, which must be the same for each save. */
void piece_cache_begin_save(struct piece_cache *cache, const struct archive_root *roots);
/* The next two calls are then about this root. Its spans are lent until the next save. */
struct spans *piece_cache_begin_root(struct piece_cache *cache, const struct archive_root *root);
/* Call it before the file is read. */
enum freshness piece_cache_judge(struct piece_cache *cache, struct cached_folder *folder, const struct stat *info);
/* The same for any entry whose data the archive does not hold, such as a folder or a file of the image. */
enum freshness piece_cache_judge_unread(struct piece_cache *cache, const struct stat *info);
