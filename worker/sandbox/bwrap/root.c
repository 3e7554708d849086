#include "worker/sandbox/bwrap/root.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/bwrap/overlay.h"
#include "worker/sandbox/local/root_directory.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/writable.h"

#define IMAGE_ETC "/.etc" /* At the same depth as /etc, so that relative links in it still resolve. */

/* The entries that are not taken from the image, because a sandbox has its own. */
static const char *const own_etc[] = {".", "..", "passwd", "group", "hosts", "hostname", "resolv.conf", NULL};
static const char *const own_mnt[] = {".", "..", "data", NULL};

static bool is_listed(const char *const *names, const char *name) {
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names;
}

/* `root` is where we see the image and `source` where Bubblewrap does. A link is copied, never followed: an absolute
 * one would lead to the host's files. */
static void add_entry(struct launch *launch, const char *root, const char *source, const char *name) {
    scoped_text char *path = text_format("%s/%s", root, name);
    char target[PATH_MAX] = "";
    if (readlink(path, target, sizeof target - 1) > 0) {
        launch_add(launch, "--symlink", target, NULL);
    } else if (errno == EINVAL) {
        launch_add(launch, "--ro-bind", NULL);
        launch_addf(launch, "%s/%s", source, name);
    } else {
        return;
    }
    launch_addf(launch, "/%s", name);
}

static void add_file(struct launch *launch, const char *path, const char *mode, const char *bytes, size_t len) {
    launch_add(launch, "--perms", mode, "--file", NULL);
    launch_addf(launch, "%d", launch_pass(launch, small_file_in_memory(bytes, len)));
    launch_add(launch, path, NULL);
}

static void add_text(struct launch *launch, const char *path, const char *text) {
    add_file(launch, path, "0644", text, strlen(text));
}

static void add_data_link(struct launch *launch) {
    launch_add(launch, "--dir", "/mnt", "--symlink", "/workspace", "/mnt/data", NULL);
}

static void add_host(struct launch *launch, bool network) {
    add_data_link(launch);
    for (const char *const *part = root_directory_host_parts; *part; part++)
        add_entry(launch, "", "", *part);
    if (network)
        launch_add(launch, "--ro-bind-try", HOST_CERTIFICATES, HOST_CERTIFICATES, NULL);
}

static bool is_open_to_all(const char *path) {
    scoped_text char *folder = text_copy(path);
    for (char *slash; (slash = strrchr(folder, '/')) && slash != folder;) {
        struct stat status;
        *slash = '\0';
        if (stat(folder, &status) < 0 || !(status.st_mode & S_IXOTH))
            return false;
    }
    return true;
}

/* /etc is a folder of links into the image's, which leaves room for our own files and costs one mount. */
static void add_image_etc(struct launch *launch, const char *image, const char *source) {
    scoped_fd int fd = small_file_open(image, "etc", O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    scoped_folder DIR *entries = fd < 0 ? NULL : fdopendir(take_fd(&fd));
    if (!entries)
        return;
    scoped_text char *etc = text_format("%s/etc", source);
    launch_add(launch, "--ro-bind", etc, IMAGE_ETC, NULL);
    for (const struct dirent *entry; (entry = readdir(entries));) {
        if (is_listed(own_etc, entry->d_name))
            continue;
        launch_add(launch, "--symlink", NULL);
        launch_addf(launch, IMAGE_ETC "/%s", entry->d_name);
        launch_addf(launch, "/etc/%s", entry->d_name);
    }
}

/* /mnt/data is the workspace, unless the image keeps files of its own there. */
static void add_image_mnt(struct launch *launch, const char *image, const char *source) {
    if (!root_directory_has_room_for_alias(image)) {
        add_entry(launch, image, source, "mnt");
        return;
    }
    add_data_link(launch);
    scoped_fd int fd = small_file_open(image, "mnt", O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    scoped_folder DIR *entries = fd < 0 ? NULL : fdopendir(take_fd(&fd));
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        scoped_text char *name = text_format("mnt/%s", entry->d_name);
        if (!is_listed(own_mnt, entry->d_name))
            add_entry(launch, image, source, name);
    }
}

static int add_image(struct launch *launch, const char *image, struct error *err) {
    scoped_folder DIR *entries = root_directory_open(image, err);
    if (!entries)
        return -1;
    launch->staged = geteuid() == 0 && !is_open_to_all(image) ? image : NULL;
    const char *source = launch->staged ? LAUNCH_STAGE : image;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (!root_directory_is_replaced(entry->d_name))
            add_entry(launch, image, source, entry->d_name);
    add_image_etc(launch, image, source);
    add_image_mnt(launch, image, source);
    return 0;
}

static void add_guest(struct launch *launch) {
    size_t guest_len;
    const char *guest = backend_guest(&guest_len);
    add_file(launch, SANDBOX_GUEST_PATH, "0555", guest, guest_len);
}

static void add_tmpfs(struct launch *launch, const char *path, const char *mode, const struct quota *quota) {
    launch_add(launch, "--perms", mode, "--size", NULL);
    launch_addf(launch, "%lld", (long long)quota->disk_bytes);
    launch_add(launch, "--tmpfs", path, NULL);
}

int bwrap_root_add(struct launch *launch, const char *image, const struct quota *quota, struct error *err) {
    launch_add(launch, "--dir", "/etc", "--dir", SANDBOX_GUEST_FOLDER, NULL);
    if (strcmp(image, HOST_IMAGE) == 0)
        add_host(launch, quota->network || quota->has_hosts);
    else if (add_image(launch, image, err) < 0)
        return -1;

    scoped_text char *resolver = quota->network ? small_file_read("/etc", "resolv.conf") : NULL;
    add_text(launch, "/etc/passwd", SANDBOX_PASSWD);
    add_text(launch, "/etc/group", SANDBOX_GROUP);
    add_text(launch, "/etc/hosts", SANDBOX_HOSTS);
    if (resolver)
        add_text(launch, "/etc/resolv.conf", resolver);
    add_guest(launch);

    launch_add(launch, "--proc", "/proc", "--dev", "/dev", NULL);
    add_tmpfs(launch, "/workspace", "0755", quota);
    add_tmpfs(launch, "/tmp", "1777", quota);
    add_tmpfs(launch, "/dev/shm", "1777", quota);
    launch_add(launch, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", NULL);
    return 0;
}

/* Root could write these, and so change its namespaces' limits or have the guest killed first when memory is short. */
static void cover_proc(struct launch *launch) {
    launch_add(launch, "--ro-bind", "/proc/sys", "/proc/sys", NULL);
    for (const char *const *path = writable_protected_files; *path; path++)
        launch_add(launch, "--ro-bind", "/dev/null", *path, NULL);
}

int bwrap_root_add_writable(struct launch *launch, const struct local_plan *plan, struct error *err) {
    if (strcmp(plan->image, HOST_IMAGE) == 0)
        return error_set(err, ERROR_INVALID,
                         "sandbox.writable: on Bubblewrap the image must be a root directory, not the host's /usr");
    scoped_folder DIR *entries = root_directory_open(plan->image, err);
    if (!entries)
        return -1;
    if (overlay_add(launch, plan, err) < 0)
        return error_wrap(err, "sandbox.writable");
    launch_add(launch, "--bind", LAUNCH_STAGE, "/", "--tmpfs", SANDBOX_GUEST_FOLDER, NULL);
    add_guest(launch);
    launch_add(launch, "--remount-ro", SANDBOX_GUEST_FOLDER, "--proc", "/proc", "--dev", "/dev", NULL);
    cover_proc(launch);
    launch_add(launch, "--dir", "/tmp", "--chmod", "1777", "/tmp", NULL); /* Unpacking an image often loses its mode. */
    add_tmpfs(launch, "/dev/shm", "1777", &plan->quota);
    launch_add(launch, "--remount-ro", "/dev", "--chdir", "/", NULL);
    return 0;
}
