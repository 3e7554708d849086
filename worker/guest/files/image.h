/* Tells which files of a writable sandbox differ from its image. Checkpoints, the disk limit and the search for
 * artifacts all ask here, and none of them needs a list of the image's files.
 *
 * Code cannot set a file's change time, so a file differs if that time is later than the sandbox's start. Two things
 * need more. A folder that is moved takes unchanged files along, so the image's folders are listed once at the start,
 * unless the file system cannot move them. And a search would cost as much as the image is large, but on an overlay
 * every folder above a change has been copied, and so has a new time too: the others need no search.
 *
 * A process has one file system, so the state is global. Until image_open() every file is new. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

enum difference {
    DIFFERENCE_NONE,    /* It is the image's, with all that it holds. Or it is not the code's, as /proc is not. */
    DIFFERENCE_BELOW,   /* A folder that is as it was, but may have changes further down. */
    DIFFERENCE_CHANGED, /* A file that is new or changed, or a folder whose own entries may be. */
    DIFFERENCE_NEW,     /* A folder that the image does not have there: all below it differs, whatever its times. */
};

/* Takes the files below `top` to be the image. Call it as root, before anything is written there. With
 * `no_redirect_dir`, an overlay there is known to have that option off, which it may be unable to find out. */
void image_open(const char *top, bool no_redirect_dir);
void image_close(void);
bool image_is_open(void);
void image_check_clock(void); /* Call before each search, in case the machine's clock has been set back. */

/* The path begins at the top, with a slash, and is empty for the top itself. `within` is its folder's difference. */
enum difference image_compare(const char *path, const struct stat *info, enum difference within);
bool image_is_fixed(const char *path); /* It is a mount or holds one, or is not the code's. So nothing removes it. */
const char *image_mount(size_t index); /* The full path of each mount that code can write to, and then NULL. */

bool image_has_file(const struct stat *info);   /* It has not changed since the start. */
bool image_has_folder(const struct stat *info); /* Nor has anything below it on its file system. */

int64_t file_time_ns(struct timespec time);
int64_t file_clock_ns(void); /* No file that changes from now on gets an earlier time. */
