/* Tells a save which files of one mount may have changed since the last save, without looking at the others.
 *
 * It watches every folder with inotify. That names the changed files as long as the folders stay as they are and no
 * file gains a name, since an event carries only the name that was used. In any other case it says that the save must
 * walk. It covers the whole mount because a hard link can lead from anywhere in it, though from nowhere else.
 *
 * The folders that an overlay still takes from the image are too many to watch. Any change below one copies it up,
 * which sets its own change time and its parent's, so those parents are polled.
 *
 * A file that is still open for writing may have had no event. That is for the caller to find. */
#pragma once

#include <sys/stat.h>

#include "common/base/value.h"

/* What has happened between the last two updates. */
struct tracked_changes {
    bool is_watching;     /* Whether it sees all that happens from now on. If not, the rest says nothing. */
    bool has_lost_events; /* Any file may have been written through a mapping, which need not set its times. */
    bool must_walk;       /* `paths` is not all. */
    json_t *paths;        /* Its keys are the full paths of what was changed, made or removed. None is a folder. */
    json_t *files;        /* A set of those that are still there. */
};

struct tracker;

/* Copies both paths, which are full and have no link in them. Nothing counts that happens in the folder `ignored`,
 * which may be NULL. */
struct tracker *tracker_open(const char *top, const char *ignored);
void tracker_close(struct tracker *tracker);
void tracker_update(struct tracker *tracker); /* Once for each save, before it reads. */
const struct tracked_changes *tracker_changes(const struct tracker *tracker);

/* A set of files is an object whose keys are their devices and inodes. */
void file_set_add(json_t *set, dev_t device, ino_t inode);
bool file_set_has(const json_t *set, const struct stat *info);
