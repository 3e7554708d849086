/* Watches many folders with one inotify instance, and tells in which of them each event happened. The search for
 * artifacts (changes.h) and checkpoints (checkpoint/tracker.h) each walk a tree, and add the folders that they find. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/inotify.h>
#include <uthash.h>

/* All that can change a folder or a file in it. A write through a mapping shows only when the file is closed. */
#define FOLDER_CHANGES (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVE | IN_DELETE)

struct watched_folder {
    UT_hash_handle hh;
    int watch;
    bool is_seen;      /* It has been added since the last folder_events_drop_unseen(). */
    bool is_permanent; /* The caller sets this for one that its walks pass over. */
    char path[];
};

/* Starts as {.fd = -1}. */
struct folder_events {
    int fd; /* -1 while nothing can be watched. */
    uint32_t mask;
    struct watched_folder *folders;
};

bool folder_events_open(struct folder_events *events, uint32_t mask);
void folder_events_close(struct folder_events *events);

/* Watches a folder, or gives a watched one its new path. NULL if it is gone or locked, which its parent's watch will
 * tell about. Also NULL if the user's watches or the sandbox's memory are used up. Others need those too, so `events`
 * is then closed. */
struct watched_folder *folder_events_add(struct folder_events *events, int parent_fd, const char *name,
                                         const char *path);
void folder_events_drop_unseen(struct folder_events *events); /* After a walk of the whole tree. */
const struct watched_folder *folder_events_find(const struct folder_events *events, int watch); /* Or NULL. */

/* Passes on the waiting events of the folders that are watched. False if some were lost, or are still waiting. */
typedef void folder_event_fn(void *arg, const struct watched_folder *folder, const struct inotify_event *event);
bool folder_events_read(struct folder_events *events, folder_event_fn *note, void *arg);
char *watched_folder_join(const struct watched_folder *folder, const char *name); /* The entry's path. Free it. */
