#include "worker/guest/files/image.h"

#include <fcntl.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base/memory.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"
#include "worker/guest/process/platform.h"

#define CLOCK_STEP_NS 10000000 /* A smaller difference between two clocks comes from reading one after the other. */

enum role { ROLE_NONE, ROLE_MOUNTED, ROLE_APART };

static struct {
    bool is_open, no_redirect_dir;
    json_t *roles;  /* By path: the mounts and the folders above them, and what is not the code's. */
    json_t *mounts; /* The paths of those that code can write to. */
    int64_t began_ns, clock_offset_ns;
    /* On an overlay that cannot move the image's folders: its device, and when its upper layer was made. */
    dev_t overlay;
    int64_t overlay_began_ns;
    /* On gVisor's overlay, the device of the files that have not been copied up. Otherwise 0. Those files' times
     * mislead if the sandbox is restored on a machine that unpacked the image after the sandbox first started. */
    dev_t lower_layer;
    struct buffer folders; /* On any other file system: a sorted array of folder_key(). */
} image;

int64_t file_time_ns(struct timespec time) {
    /* Unsigned arithmetic, because a user can set a time that overflows. */
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

static int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return file_time_ns(now);
}

int64_t file_clock_ns(void) {
    return clock_ns(CLOCK_REALTIME_COARSE);
}

static int64_t clock_offset_ns(void) {
    int64_t since_boot_ns = clock_ns(CLOCK_BOOTTIME); /* First, so that a pause between the two is no step back. */
    return clock_ns(CLOCK_REALTIME) - since_boot_ns;
}

void image_check_clock(void) {
    int64_t step_ns = image.clock_offset_ns - clock_offset_ns();
    if (step_ns < CLOCK_STEP_NS)
        return;
    image.clock_offset_ns -= step_ns;
    image.began_ns -= step_ns;
    image.overlay_began_ns -= step_ns;
}

static enum role role_of(const char *path) {
    return (enum role)json_integer_value(json_object_get(image.roles, path));
}

/* The path is a full one. */
static void set_role(const char *top, const char *full_path, enum role role) {
    const char *rest = path_below(top, full_path);
    if (!rest || !*rest)
        return;
    scoped_text char *path = text_format("/%s", rest);
    for (char *slash; (slash = strrchr(path, '/')); *slash = '\0', role = ROLE_MOUNTED)
        json_object_set_new_nocheck(image.roles, path, json_integer(MAX(role, role_of(path))));
}

/* With redirect_dir, an overlay moves a folder of the image without copying it. A mount names the option only where
 * it differs from the module's default. */
static bool may_move_folders(const struct mntent *mount) {
    const char *option = hasmntopt(mount, "redirect_dir");
    if (option)
        return strncmp(option, "redirect_dir=on", strlen("redirect_dir=on")) == 0;
    char text[8];
    scoped_fd int fd = open("/sys/module/overlay/parameters/redirect_dir", O_RDONLY | O_CLOEXEC);
    return !image.no_redirect_dir && !hasmntopt(mount, "userxattr") && *io_read_text(fd, text, sizeof text) != 'N';
}

/* Returns when the overlay's upper layer was made, or 0 if that is not known or the overlay can move the image's
 * folders. gVisor's overlay copies a folder in order to move it, and is as old as gVisor's kernel. */
static int64_t overlay_began_ns(const struct mntent *mount) {
    struct statx birth;
    if (platform_is_gvisor())
        return clock_offset_ns() - CLOCK_STEP_NS;
    if (may_move_folders(mount) || statx(AT_FDCWD, mount->mnt_dir, 0, STATX_BTIME, &birth) < 0 ||
        !(birth.stx_mask & STATX_BTIME))
        return 0;
    return file_time_ns((struct timespec){birth.stx_btime.tv_sec, birth.stx_btime.tv_nsec});
}

static void take_top_mount(const struct mntent *mount) {
    struct stat info;
    bool is_overlay = strcmp(mount->mnt_type, "overlay") == 0 && stat(mount->mnt_dir, &info) == 0;
    image.overlay_began_ns = is_overlay ? overlay_began_ns(mount) : 0;
    image.overlay = image.overlay_began_ns ? info.st_dev : 0;
}

/* What is mounted there belongs to the running system, and no other sandbox could use it. */
static bool is_apart(const struct mntent *mount) {
    static const char *const folders[] = {"/proc", "/sys", "/dev"};
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (path_below(folders[i], mount->mnt_dir))
            return true;
    scoped_fd int fd = open(mount->mnt_dir, O_PATH | O_CLOEXEC);
    /* A volume mounted on /run is not the system's. */
    bool is_systems_run = strcmp(mount->mnt_dir, "/run") == 0 && file_is_in_memory(fd);
    return is_systems_run || hasmntopt(mount, MNTOPT_RO) || file_is_of_kernel(fd);
}

static void read_mounts(const char *top) {
    enum { LINE_BYTES = 64 * 1024 }; /* An overlay's options name each of its layers. */
    scoped_text char *line = memory_zeroed(LINE_BYTES);
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    for (struct mntent mount; mounts && getmntent_r(mounts, &mount, line, LINE_BYTES);) {
        if (strcmp(mount.mnt_dir, top) == 0) {
            take_top_mount(&mount);
        } else if (path_below(top, mount.mnt_dir)) {
            bool apart = is_apart(&mount);
            set_role(top, mount.mnt_dir, apart ? ROLE_APART : ROLE_MOUNTED);
            if (!apart)
                json_array_append_new(image.mounts, json_string_nocheck(mount.mnt_dir));
        }
    }
    if (mounts)
        endmntent(mounts);
}

static uint64_t folder_key(const char *path, const struct stat *info) {
    return XXH3_64bits_withSeed(path, strlen(path), info->st_ino);
}

static int by_key(const void *a, const void *b) {
    uint64_t one = *(const uint64_t *)a, other = *(const uint64_t *)b;
    return (one > other) - (one < other);
}

static bool list_folder(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    scoped_text char *path = text_format("/%s", plain);
    enum role role = role_of(path);
    if (role == ROLE_APART || info->st_dev == image.overlay)
        return role == ROLE_MOUNTED;
    buffer_append(&image.folders, &(uint64_t){folder_key(path, info)}, sizeof(uint64_t));
    return true;
}

void image_open(const char *top, bool no_redirect_dir) {
    image.no_redirect_dir = no_redirect_dir;
    image.is_open = true;
    image.clock_offset_ns = clock_offset_ns();
    image.began_ns = file_clock_ns();
    image.roles = must(json_object());
    image.mounts = must(json_array());
    json_array_append_new(image.mounts, json_string_nocheck(top));
    read_mounts(top);
    char guest[PATH_MAX] = "";
    if (readlink("/proc/self/exe", guest, sizeof guest - 1) > 0)
        set_role(top, guest, ROLE_APART);
    struct stat own;
    if (platform_is_gvisor() && image.overlay && stat(guest, &own) == 0 &&
        file_time_ns(own.st_ctim) < image.overlay_began_ns)
        image.lower_layer = own.st_dev;
    scoped_fd int fd = open(top, O_PATH | O_CLOEXEC);
    buffer_reserve(&image.folders, 0);
    workspace_walk_folders(&(struct workspace){top, fd}, "", list_folder, NULL);
    qsort(image.folders.data, image.folders.len / sizeof(uint64_t), sizeof(uint64_t), by_key);
}

void image_close(void) {
    json_decref(image.roles);
    json_decref(image.mounts);
    buffer_free(&image.folders);
    memset(&image, 0, sizeof image);
}

bool image_is_open(void) {
    return image.is_open;
}

bool image_has_file(const struct stat *info) {
    bool is_lower = image.lower_layer && info->st_dev == image.lower_layer && !S_ISDIR(info->st_mode);
    return image.is_open && (is_lower || file_time_ns(info->st_ctim) < image.began_ns);
}

bool image_has_folder(const struct stat *info) {
    return image.overlay && info->st_dev == image.overlay && file_time_ns(info->st_ctim) < image.overlay_began_ns;
}

static bool was_at(const char *path, const struct stat *info) {
    uint64_t key = folder_key(path, info);
    return !*path || info->st_dev == image.overlay ||
           bsearch(&key, image.folders.data, image.folders.len / sizeof key, sizeof key, by_key);
}

enum difference image_compare(const char *path, const struct stat *info, enum difference within) {
    enum role role = role_of(path);
    if (role == ROLE_APART)
        return DIFFERENCE_NONE;
    if (!image.is_open || within == DIFFERENCE_NEW)
        return DIFFERENCE_NEW;
    if (!S_ISDIR(info->st_mode))
        return image_has_file(info) ? DIFFERENCE_NONE : DIFFERENCE_CHANGED;
    if (!image_has_file(info)) /* Moving a folder sets its time. */
        return was_at(path, info) ? DIFFERENCE_CHANGED : DIFFERENCE_NEW;
    return image_has_folder(info) && role != ROLE_MOUNTED ? DIFFERENCE_NONE : DIFFERENCE_BELOW;
}

bool image_is_fixed(const char *path) {
    return role_of(path) != ROLE_NONE;
}

const char *image_mount(size_t index) {
    return json_string_value(json_array_get(image.mounts, index));
}
