#include "worker/sandbox/local/changes.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <spawn.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/run_dir.h"

#define FOLDER_SUFFIX ".changes"
#define LOCK_SUFFIX FOLDER_SUFFIX ".lock"

/* It is held to the same rule as the run directory: no other user may write to it. */
static int check_owner(const char *changes_dir, struct error *err) {
    scoped_text char *identity = run_dir_prepare(changes_dir, err);
    return identity ? 0 : error_wrap(err, "--changes-dir");
}

/* A sweep may remove the file before it is locked. */
static int lock_new(const char *path) {
    for (;;) {
        struct stat status;
        scoped_fd int fd = open(path, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
        if (fd < 0 || TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) < 0 || fstat(fd, &status) < 0)
            return -1;
        if (status.st_nlink)
            return take_fd(&fd);
    }
}

int changes_dir_prepare(const char *changes_dir, struct error *err) {
    struct statfs disk;
    if (check_owner(changes_dir, err) < 0)
        return -1;
    if (statfs(changes_dir, &disk) == 0 && disk.f_type == TMPFS_MAGIC)
        return error_set(err, ERROR_INVALID, "--changes-dir: %s is in memory, not on disk", changes_dir);
    return 0;
}

char *changes_folder_make(const char *changes_dir, const char *id, int *lock_fd, struct error *err) {
    *lock_fd = -1;
    if (changes_dir_prepare(changes_dir, err) < 0)
        return NULL;
    scoped_text char *lock = text_format("%s/%s" LOCK_SUFFIX, changes_dir, id);
    scoped_text char *folder = text_format("%s/%s" FOLDER_SUFFIX, changes_dir, id);
    char *path = (*lock_fd = lock_new(lock)) >= 0 && mkdir(folder, 0700) == 0 ? realpath(folder, NULL) : NULL;
    if (!path)
        error_errno(err, "make %s", folder);
    return path;
}

/* Code may have made the tree deeper than any path can name, which rm copes with. */
static int remove_tree(const char *path, struct error *err) {
    char *const argv[] = {"/bin/rm", "-rf", "--", (char *)path, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child;
    int code = posix_spawn(&child, argv[0], &actions, NULL, argv, (char *[]){NULL});
    posix_spawn_file_actions_destroy(&actions);
    if (code)
        return error_set(err, ERROR_SYSTEM, "run %s: %s", argv[0], strerror(code));
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return access(path, F_OK) == 0 ? error_set(err, ERROR_TRANSIENT, "could not remove all of %s", path) : 0;
}

int changes_folder_remove(const char *changes_dir, const char *id, struct error *err) {
    scoped_text char *lock = text_format("%s/%s" LOCK_SUFFIX, changes_dir, id);
    scoped_text char *folder = text_format("%s/%s" FOLDER_SUFFIX, changes_dir, id);
    if (access(lock, F_OK) < 0)
        return 0;
    if (check_owner(changes_dir, err) < 0 || remove_tree(folder, err) < 0)
        return -1;
    return unlink(lock) < 0 && errno != ENOENT ? error_errno(err, "remove %s", lock) : 0;
}

void changes_dir_sweep(const char *changes_dir) {
    scoped_folder DIR *entries = opendir(changes_dir);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        scoped_text char *id = memory_copy(entry->d_name, strcspn(entry->d_name, "."));
        if (!backend_id_is_valid(id) || strcmp(entry->d_name + strlen(id), LOCK_SUFFIX) != 0)
            continue;
        struct stat status;
        scoped_fd int fd = small_file_open(changes_dir, entry->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 && fstat(fd, &status) == 0 && status.st_nlink)
            changes_folder_remove(changes_dir, id, &(struct error){0});
    }
}
