#include "worker/cli/embedded/scratch.h"

#include <ctype.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/sandbox/run_dir.h"

#define STEM "sandfleet-stack-"
#define MARK "locked" /* Made once the lock is held, so that a directory being set up is not taken for a dead one. */
#define PARENT_MAX_BYTES 24

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)remove(path);
    return 0;
}

/* A sandbox that nobody destroyed has left its cgroups, which its folder lists. */
static void remove_tree(const char *path) {
    scoped_text char *pattern = text_format("%s/*/cgroups", path);
    glob_t found = {0};
    struct error ignored;
    if (glob(pattern, GLOB_NOSORT, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            run_folder_destroy(dirname(found.gl_pathv[i]), &ignored);
    globfree(&found);
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static int open_locked(const char *path) {
    scoped_fd int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    return fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 ? take_fd(&fd) : -1;
}

static void remove_if_abandoned(const char *path) {
    struct stat status;
    scoped_text char *mark = text_format("%s/" MARK, path);
    if (lstat(path, &status) < 0 || status.st_uid != geteuid() || access(mark, F_OK) < 0)
        return;
    scoped_fd int lock = open_locked(path);
    if (lock >= 0)
        remove_tree(path);
}

/* $TMPDIR, if its name fits in a socket's path and needs no escaping in a URL or a pattern. */
static const char *parent_directory(void) {
    const char *path = getenv("TMPDIR");
    if (!path || *path != '/' || strlen(path) > PARENT_MAX_BYTES || access(path, W_OK) < 0)
        return "/tmp";
    for (const char *at = path; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("/._-", *at))
            return "/tmp";
    return path;
}

int scratch_make(struct scratch *scratch, struct error *err) {
    const char *parent = parent_directory();
    scoped_text char *pattern = text_format("%s/" STEM "??????", parent);
    glob_t found = {0};
    if (glob(pattern, GLOB_NOSORT, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            remove_if_abandoned(found.gl_pathv[i]);
    globfree(&found);

    scoped_text char *path = text_format("%s/" STEM "XXXXXX", parent);
    if (!mkdtemp(path))
        return error_errno(err, "make a directory in %s", parent);
    (void)snprintf(scratch->path, sizeof scratch->path, "%s", path);
    scratch->lock = open_locked(path);
    scoped_fd int mark = scratch->lock < 0 ? -1 : openat(scratch->lock, MARK, O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
    return mark < 0 ? error_errno(err, "lock %s", path) : 0;
}

void scratch_remove(struct scratch *scratch) {
    if (!*scratch->path)
        return;
    remove_tree(scratch->path);
    close_fd(&scratch->lock);
}
