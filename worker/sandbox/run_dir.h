/* The run directory: how workers on one machine find, reach and end each other's sandboxes. Each has a folder, named
 * by its id, that holds:
 *
 *   labels    "1 FLEET NAMESPACE", where 1 is the version of this layout
 *   cgroups   the folders of its cgroup, one a line
 *   socket    where its guest listens. It refuses connections once the guest has gone
 *   pid       "PID START BOOT" of its first process, whose death ends all others
 *   log       what Bubblewrap or runsc and the guest wrote to stderr
 *   oom_kills how many processes the memory limit had killed when the last job was sent; absent if none
 *
 * A gVisor sandbox also has the files of gvisor/bundle.h there, and runsc's state.
 *
 * Any thread. A call may block unless it says otherwise. */
#pragma once

#include <sys/types.h>

#include "common/base/settings.h"

/* Makes it if need be, and refuses one that another user could write to. Returns text, to be freed, that is the same
 * for exactly those workers that can share its sandboxes; or NULL. */
char *run_dir_prepare(const char *run_dir, struct error *err);
/* Appends the ids of sandboxes with these labels. Also clears away those of any fleet that ended long ago. */
void run_dir_list(const char *run_dir, const char *fleet, const char *namespace, struct text_list *ids);

/* `folder` is the run directory, a slash and an id. Making one returns its listening socket, or -1. */
int run_folder_make(const char *folder, const char *fleet, const char *namespace, const char *cgroups,
                    struct error *err);
int run_folder_bind(const char *folder, int type, struct error *err); /* Replaces that socket with one of this type. */
int run_folder_open_log(const char *folder, struct error *err);
int run_folder_set_pid(const char *folder, pid_t pid, struct error *err);
/* Does not wait. Returns a socket that does not block, or -1: ERROR_GONE if the guest has exited. */
int run_folder_dial(const char *folder, struct error *err);
/* Records in `oom_kills` how many processes the memory limit has killed so far, for whichever worker asks later. */
void run_folder_note_oom_kills(const char *folder);
/* Kills the sandbox, waits for its end, and removes its cgroup and folder. Succeeds if there is none. */
int run_folder_destroy(const char *folder, struct error *err);
/* For a stream that has broken with err. Replaces that if the guest cannot be dialled, or was killed for memory. */
void run_folder_explain_end(const char *folder, struct error *err);
