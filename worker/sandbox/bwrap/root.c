#include "worker/sandbox/bwrap/root.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/local/small_file.h"

#define IMAGE_ETC "/.etc" /* As deep as /etc, so that the relative links in it still hold. */

/* What a sandbox sees of the host: /usr, the old names of its parts, and the pieces of /etc that programs in /usr
 * need. */
static const char *const host_top[] = {"usr", "bin", "sbin", "lib", "lib32", "lib64", NULL};
static const char *const host_etc[] = {"alternatives", "ld.so.cache", "fonts", "matplotlibrc", "R", "os-release", NULL};
/* A sandbox sees all of an image but these, which it has its own of. */
static const char *const own_top[] = {".",   "..",        "dev", "proc", "sys",        "run",
                                      "tmp", "workspace", "etc", ".etc", ".sandfleet", NULL};
static const char *const own_etc[] = {".", "..", "passwd", "group", "hosts", "hostname", "resolv.conf", NULL};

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

static void add_host(struct launch *launch, bool network) {
    for (const char *const *name = host_top; *name; name++)
        add_entry(launch, "", "", *name);
    for (const char *const *name = host_etc; *name; name++) {
        scoped_text char *path = text_format("etc/%s", *name);
        add_entry(launch, "", "", path);
    }
    if (network)
        launch_add(launch, "--ro-bind-try", "/etc/ssl/certs", "/etc/ssl/certs", NULL);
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

static int add_image(struct launch *launch, const char *image, struct error *err) {
    scoped_folder DIR *entries = opendir(image);
    if (!entries)
        return error_set(err, errno == EMFILE || errno == ENFILE ? ERROR_SYSTEM : ERROR_INVALID, "image %s: %s", image,
                         strerror(errno));
    if (faccessat(dirfd(entries), "usr", F_OK, 0) < 0 && faccessat(dirfd(entries), "bin", F_OK, 0) < 0)
        return error_set(err, ERROR_INVALID, "image %s: not a root directory, for it has no usr or bin", image);
    launch->staged = geteuid() == 0 && !is_open_to_all(image) ? image : NULL;
    const char *source = launch->staged ? LAUNCH_STAGE : image;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (!is_listed(own_top, entry->d_name))
            add_entry(launch, image, source, entry->d_name);
    add_image_etc(launch, image, source);
    return 0;
}

int bwrap_root_add(struct launch *launch, const char *image, const struct quota *quota, struct error *err) {
    launch_add(launch, "--dir", "/etc", "--dir", SANDBOX_GUEST_FOLDER, NULL);
    if (strcmp(image, HOST_IMAGE) == 0)
        add_host(launch, quota->network);
    else if (add_image(launch, image, err) < 0)
        return -1;

    scoped_text char *users = text_format("root:x:0:0::/root:/bin/sh\nnobody:x:%d:%d::/tmp/.sandfleet/home:/bin/sh\n",
                                          SANDBOX_UID, SANDBOX_UID);
    scoped_text char *groups = text_format("root:x:0:\nnogroup:x:%d:\n", SANDBOX_UID);
    scoped_text char *resolver = quota->network ? small_file_read("/etc", "resolv.conf") : NULL;
    add_text(launch, "/etc/passwd", users);
    add_text(launch, "/etc/group", groups);
    add_text(launch, "/etc/hosts", SANDBOX_HOSTS);
    if (resolver)
        add_text(launch, "/etc/resolv.conf", resolver);
    size_t guest_len;
    const char *guest = backend_guest(&guest_len);
    add_file(launch, SANDBOX_GUEST_PATH, "0555", guest, guest_len);

    launch_add(launch, "--proc", "/proc", "--dev", "/dev", NULL);
    static const char *const writable[] = {"/workspace", "/tmp", "/dev/shm"};
    for (size_t i = 0; i < COUNT_OF(writable); i++) {
        launch_add(launch, "--perms", i ? "1777" : "0755", "--size", NULL);
        launch_addf(launch, "%lld", (long long)quota->disk_bytes);
        launch_add(launch, "--tmpfs", writable[i], NULL);
    }
    launch_add(launch, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", NULL);
    return 0;
}
