/* Lists, from /proc, the regular files that the jobs' processes hold in a way that a walk of the folders would miss:
 * those that have no name any more, and those that can be written with no change to their times. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

struct open_file {
    dev_t device;
    ino_t inode;
    bool writable;          /* It is open for writing, or in a shared mapping that could write to it. */
    bool is_nameless;       /* It is known to be in no folder. */
    int64_t unlinked_bytes; /* What it takes on disk, if it has no name. For a mapping, only the length is known. */
};

/* A file may come more than once. Returns false if some process could not be read. */
typedef void open_file_fn(void *arg, const struct open_file *file);
bool open_files_each(open_file_fn *visit, void *arg);
