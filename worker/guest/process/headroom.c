#include "worker/guest/process/headroom.h"

#include <fcntl.h>
#include <malloc.h>
#include <mntent.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statfs.h>
#include <time.h>

#include "common/base/memory.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"
#include "worker/guest/process/ipc.h"
#include "worker/guest/process/processes.h"
#include "worker/guest/process/user.h"

/* The largest gap between the ceiling and the memory limit. The backends leave a larger gap above the size of a tmpfs,
 * so one full folder stays below the ceiling. */
#define RESERVE_MAX_BYTES ((int64_t)16 << 20)
#define INODE_BYTES 1664                          /* An inode, its directory entry and the longest name. */
#define INDEX_DIVISOR 400                         /* Linux's index of a file's pages adds this part of their size. */
#define UNMEASURED_MAX_BYTES ((int64_t)256 << 10) /* What the guest may take before it measures again. */
#define CHECK_EVERY_MS 4
#define FASTEST_BYTES_PER_MS                                                                                           \
    ((int64_t)32 << 20) /* Memory fills no faster, so with more room a check can wait longer. */
#define MAX_FOLDERS 32
#define MAX_NAMED 5

struct tmpfs {
    struct workspace root;
    int64_t bytes, bytes_before_job; /* As last measured. */
};

static struct {
    int64_t ceiling_bytes;
    /* The guest stops taking memory this far below the ceiling. Removing files aims for the same margin. */
    int64_t margin_bytes;
    uid_t owner;
    struct tmpfs folders[MAX_FOLDERS];
    size_t folder_count;
    int statm_fd;
    int64_t memfd_bytes, granted_bytes, check_at_ms, enforcements;
    struct timespec job_began;
    bool may_trim;

    bool unreported;
    struct buffer removed_names; /* Of the first MAX_NAMED. */
    int64_t removed_count;
} headroom;

/* In a writable sandbox, the files may be any user's. Returns what to give to user_set_file_uid() afterwards. */
static uid_t act_as_root(void) {
    return image_is_open() ? user_set_file_uid(0) : (uid_t)-1;
}

static void add_folder(const char *path) {
    scoped_fd int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat info, other;
    if (fd < 0 || fstat(fd, &info) < 0 || faccessat(fd, ".", W_OK, AT_EACCESS) < 0)
        return;
    for (size_t i = 0; i < headroom.folder_count; i++)
        if (fstat(headroom.folders[i].root.fd, &other) == 0 && other.st_dev == info.st_dev)
            return;
    if (headroom.folder_count < MAX_FOLDERS)
        headroom.folders[headroom.folder_count++] = (struct tmpfs){.root = {text_copy(path), take_fd(&fd)}};
}

void headroom_open(int64_t limit_bytes, uid_t owner) {
    int64_t reserve_bytes = MIN(RESERVE_MAX_BYTES, limit_bytes / 4);
    headroom.ceiling_bytes = limit_bytes - reserve_bytes;
    headroom.margin_bytes = reserve_bytes / 4;
    headroom.owner = owner;
    headroom.statm_fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    if (!mounts)
        return;
    uid_t user = act_as_root();
    for (const struct mntent *mount; (mount = getmntent(mounts));)
        if (strcmp(mount->mnt_type, "tmpfs") == 0 && hasmntopt(mount, MNTOPT_RW))
            add_folder(mount->mnt_dir);
    user_set_file_uid(user);
    endmntent(mounts);
}

void headroom_begin_job(void) {
    clock_gettime(CLOCK_REALTIME_COARSE, &headroom.job_began);
    headroom.may_trim = true;
    for (size_t i = 0; i < headroom.folder_count; i++)
        headroom.folders[i].bytes_before_job = headroom.folders[i].bytes;
}

static int64_t folder_bytes(const struct workspace *folder) {
    struct statfs info;
    if (fstatfs(folder->fd, &info) < 0)
        return 0;
    int64_t data_bytes = (int64_t)(info.f_blocks - info.f_bfree) * info.f_bsize;
    return data_bytes + data_bytes / INDEX_DIVISOR + (int64_t)(info.f_files - info.f_ffree) * INODE_BYTES;
}

static int64_t heap_bytes(void) {
    enum { RESIDENT = 1, IN_FILES, FIELD_COUNT };
    char text[128], *at = text;
    int64_t pages[FIELD_COUNT];
    io_read_text(headroom.statm_fd, text, sizeof text);
    for (size_t i = 0; i < FIELD_COUNT; i++)
        pages[i] = strtoll(at, &at, 10);
    return (pages[RESIDENT] - pages[IN_FILES]) * getpagesize();
}

/* Returns the bytes that are left below the ceiling, or a negative number once it has been passed. */
static int64_t room_bytes(void) {
    int64_t held_bytes = heap_bytes() + headroom.memfd_bytes + ipc_held_bytes();
    for (size_t i = 0; i < headroom.folder_count; i++) {
        headroom.folders[i].bytes = folder_bytes(&headroom.folders[i].root);
        held_bytes += headroom.folders[i].bytes;
    }
    return headroom.ceiling_bytes - held_bytes;
}

bool headroom_take(size_t bytes) {
    if (!headroom.ceiling_bytes)
        return true;
    int64_t wanted_bytes = (int64_t)bytes;
    if (wanted_bytes <= headroom.granted_bytes) {
        headroom.granted_bytes -= wanted_bytes;
        return true;
    }
    int64_t left_bytes = room_bytes() - headroom.margin_bytes - wanted_bytes;
    if (left_bytes < 0 && headroom.may_trim) {
        headroom.may_trim = false; /* Once for each job, since it is slow. */
        malloc_trim(0);
        left_bytes = room_bytes() - headroom.margin_bytes - wanted_bytes;
    }
    headroom.granted_bytes = MAX(0, MIN(left_bytes, UNMEASURED_MAX_BYTES));
    return left_bytes >= 0;
}

void headroom_count_memfd(int64_t bytes) {
    headroom.memfd_bytes += bytes;
}

PRINTF(1) static void note_removal(const char *format, ...) {
    if (headroom.removed_count++ >= MAX_NAMED)
        return;
    char name[200];
    va_list arguments;
    va_start(arguments, format);
    bool cut = vsnprintf(name, sizeof name, format, arguments) >= (int)sizeof name;
    va_end(arguments);
    buffer_printf(&headroom.removed_names, "%s%s%s", headroom.removed_names.len ? ", " : "", name, cut ? "..." : "");
}

struct removal {
    const struct workspace *folder;
    int64_t least_bytes; /* Smaller files stay. */
    bool enough;
};

static bool remove_if_recent(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    struct removal *removal = arg;
    const struct timespec *changed = &info->st_ctim, *began = &headroom.job_began;
    bool recent =
        changed->tv_sec != began->tv_sec ? changed->tv_sec > began->tv_sec : changed->tv_nsec >= began->tv_nsec;
    if (!removal->enough && recent && info->st_blocks * 512 >= removal->least_bytes &&
        unlinkat(parent_fd, name, 0) == 0) {
        note_removal("%s/%s", removal->folder->path, plain);
        removal->enough = room_bytes() >= headroom.margin_bytes;
    }
    return !removal->enough;
}

static int by_falling_growth(const void *one, const void *other) {
    const struct tmpfs *a = one, *b = other;
    int64_t difference = (b->bytes - b->bytes_before_job) - (a->bytes - a->bytes_before_job);
    return (difference > 0) - (difference < 0);
}

static bool remove_if_added(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    if (!image_has_file(info) && !S_ISCHR(info->st_mode))
        tree_remove(parent_fd, name);
    return false;
}

/* Root can also write to folders that are not for temporary files, such as /dev. What the sandbox began with stays. */
static void empty(const struct workspace *folder) {
    struct stat info;
    if (fstat(folder->fd, &info) < 0)
        return;
    fchmod(folder->fd, info.st_mode | S_IRWXU); /* Code may have locked it. */
    if (image_is_open())
        workspace_walk(folder, "", remove_if_added, NULL);
    else
        tree_empty(folder->fd);
}

/* Removes the latest job's large files, then its small ones, and as a last resort all that a folder holds. Each round
 * starts with the folder that has grown most, and ends as soon as there is room. */
static void remove_files(void) {
    static const int64_t least_bytes[] = {(int64_t)MIB, 0};
    qsort(headroom.folders, headroom.folder_count, sizeof *headroom.folders, by_falling_growth);
    const struct tmpfs *end = headroom.folders + headroom.folder_count;
    for (size_t round = 0; round < COUNT_OF(least_bytes); round++)
        for (const struct tmpfs *folder = headroom.folders; folder < end && room_bytes() < 0; folder++)
            workspace_walk(&folder->root, "", remove_if_recent,
                           &(struct removal){&folder->root, least_bytes[round], false});
    for (const struct tmpfs *folder = headroom.folders; folder < end && room_bytes() < 0; folder++) {
        empty(&folder->root);
        note_removal("all in %s", folder->root.path);
    }
}

bool headroom_enforce(int64_t now_ms, bool child_exited) {
    if (!headroom.ceiling_bytes || (now_ms < headroom.check_at_ms && !child_exited))
        return false;
    int64_t left_bytes = room_bytes();
    headroom.check_at_ms = now_ms + MAX(CHECK_EVERY_MS, left_bytes / FASTEST_BYTES_PER_MS);
    if (left_bytes >= 0 || (malloc_trim(0) && room_bytes() >= 0))
        return false;
    processes_kill_all(); /* They would write more, and a file that one has open would not be freed. */
    if (ipc_remove_all(headroom.owner))
        note_removal("System V IPC objects");
    uid_t user = act_as_root();
    remove_files();
    user_set_file_uid(user);
    headroom.enforcements++;
    headroom.unreported = true;
    return true;
}

int64_t headroom_enforcements(void) {
    return headroom.enforcements;
}

void headroom_report(struct buffer *out) {
    if (!headroom.unreported)
        return;
    buffer_printf(out, "Files count towards sandbox.memory_mb, and used it up. Every process was killed");
    if (headroom.removed_count)
        buffer_printf(out, ", and these were removed: %s", headroom.removed_names.data);
    if (headroom.removed_count > MAX_NAMED)
        buffer_printf(out, " and %lld more", (long long)(headroom.removed_count - MAX_NAMED));
    buffer_printf(out, ".\n");
    buffer_free(&headroom.removed_names);
    headroom.removed_count = 0;
    headroom.unreported = false;
}
