#include "worker/guest/process/open_files.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/sysmacros.h>

#include "common/base/memory.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/process/processes.h"
#include "worker/guest/process/user.h"

#define UNLINKED_SUFFIX " (deleted)"

struct search {
    open_file_fn *visit;
    void *arg;
    bool complete;
};

static void note_failure(struct search *search) {
    search->complete &= errno == ENOENT || errno == ESRCH;
}

static int64_t unlinked_bytes(int folder_fd, const char *name, const struct stat *info) {
    if (info->st_nlink || image_has_file(info))
        return 0;
    scoped_fd int fd = openat(folder_fd, name, O_PATH | O_CLOEXEC);
    return fd < 0 || file_is_in_memory(fd) ? 0 : info->st_blocks * 512;
}

static void read_descriptors(struct search *search, pid_t pid) {
    scoped_text char *path = text_format("/proc/%d/fd", pid);
    DIR *folder = folder_open(AT_FDCWD, path);
    if (!folder) {
        note_failure(search);
        return;
    }
    for (const struct dirent *entry; (entry = folder_next(folder));) {
        struct stat info, link; /* The link's mode is the descriptor's. */
        if (fstatat(dirfd(folder), entry->d_name, &info, 0) < 0)
            note_failure(search);
        else if (S_ISREG(info.st_mode) && fstatat(dirfd(folder), entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0)
            search->visit(search->arg,
                          &(struct open_file){info.st_dev, info.st_ino, (link.st_mode & S_IWUSR) != 0, !info.st_nlink,
                                              unlinked_bytes(dirfd(folder), entry->d_name, &info)});
    }
    closedir(folder);
}

/* Shared memory is listed as an unlinked file too. */
static bool is_unlinked_on_disk(const char *path) {
    size_t len = strlen(path), suffix_len = strlen(UNLINKED_SUFFIX);
    return len > suffix_len && strcmp(path + len - suffix_len, UNLINKED_SUFFIX) == 0 && !path_below("/dev", path) &&
           strncmp(path, "/memfd:", strlen("/memfd:")) != 0 && strncmp(path, "/SYSV", strlen("/SYSV")) != 0 &&
           strncmp(path, "/[", strlen("/[")) != 0;
}

/* A mapping for reading can be made writable later, but only if its file was opened for writing. */
static bool may_become_writable(pid_t pid, uint64_t start, uint64_t end) {
    scoped_text char *path = text_format("/proc/%d/map_files/%jx-%jx", pid, (uintmax_t)start, (uintmax_t)end);
    struct stat link; /* Its mode is the opened file's. */
    return lstat(path, &link) < 0 || link.st_mode & S_IWUSR;
}

/* A line is "START-END MODE OFFSET MAJOR:MINOR INODE PATH". */
static void take_mapping(struct search *search, pid_t pid, char *line) {
    char *at = line;
    uint64_t start = strtoull(at, &at, 16), end = *at ? strtoull(at + 1, &at, 16) : 0;
    if (strlen(at) < strlen(" rw-s ") || at[4] != 's')
        return;
    bool writable = at[2] == 'w' || may_become_writable(pid, start, end);
    (void)strtoull(at + strlen(" rw-s"), &at, 16);
    unsigned major = (unsigned)strtoul(at, &at, 16), minor = *at ? (unsigned)strtoul(at + 1, &at, 16) : 0;
    ino_t inode = strtoull(at, &at, 10);
    char *path = at + strspn(at, " ");
    path[strcspn(path, "\n")] = '\0';
    if (*path != '/')
        return;
    int64_t bytes = is_unlinked_on_disk(path) ? (int64_t)(end - start) : 0;
    search->visit(search->arg, &(struct open_file){makedev(major, minor), inode, writable, false, bytes});
    struct stat info; /* On an overlay, some kernels list the numbers of the layer's file. */
    if (writable && stat(path, &info) == 0)
        search->visit(search->arg, &(struct open_file){info.st_dev, info.st_ino, true, false, 0});
}

static void read_mappings(struct search *search, pid_t pid) {
    scoped_text char *path = text_format("/proc/%d/maps", pid), *line = NULL;
    FILE *maps = fopen(path, "re");
    if (!maps) {
        note_failure(search);
        return;
    }
    for (size_t size = 0; getline(&line, &size, maps) > 0;)
        take_mapping(search, pid, line);
    (void)fclose(maps);
}

/* Descriptors first: code maps a file before it closes it, so one of the two finds it. */
static void read_process(void *search, pid_t pid) {
    read_descriptors(search, pid);
    read_mappings(search, pid);
}

/* Root without CAP_SYS_PTRACE, which a pod may not have, sees a process's files only as that process's user. */
static void read_process_as_owner(void *search, pid_t pid) {
    scoped_text char *path = text_format("/proc/%d", pid);
    struct stat owner;
    if (stat(path, &owner) < 0) {
        note_failure(search);
        return;
    }
    gid_t group = user_set_file_gid(owner.st_gid);
    uid_t user = user_set_file_uid(owner.st_uid);
    read_process(search, pid);
    user_set_file_gid(group);
    user_set_file_uid(user);
}

bool open_files_each(open_file_fn *visit, void *arg) {
    struct search search = {visit, arg, true};
    bool as_owner = image_is_open() && prctl(PR_CAPBSET_READ, CAP_SYS_PTRACE, 0, 0, 0) == 0;
    processes_each(as_owner ? read_process_as_owner : read_process, &search);
    return search.complete;
}
