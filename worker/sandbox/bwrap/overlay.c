#include "worker/sandbox/bwrap/overlay.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "worker/sandbox/local/changes.h"
#include "worker/sandbox/local/small_file.h"

/* Above the ranges that useradd and systemd hand out, and below 2^31, which some programs take for negative. */
#define FIRST_HOST_ID 0x78000000
#define ID_COUNT 0x4000000

/* The first three make a changed file or a moved folder a whole copy, as under Docker. `volatile` skips every sync:
 * a sandbox does not outlive a crash of the machine anyway. */
#define OVERLAY_OPTIONS "index=off,metacopy=off,redirect_dir=off,volatile,lowerdir=image,upperdir=upper,workdir=work"

struct mounting {
    struct launch *launch;
    const struct local_plan *plan;
    const char *folder;
    struct error *err;
    int outcome;
};

/* A lack of resources may be over soon. Any other failure means that this machine cannot do it. */
static int refuse(struct error *err, const char *step) {
    bool transient = errno == ENOMEM || errno == EMFILE || errno == ENFILE || errno == EAGAIN || errno == ENOSPC;
    return error_set(err, transient ? ERROR_SYSTEM : ERROR_INVALID, "cannot %s: %s", step, strerror(errno));
}

static int exit_at_once(void *arg) {
    return 0;
}

/* A user namespace can only be made with a process in it. That process exits at once, and keeps the namespace until it
 * is reaped. */
static int open_user_namespace(struct error *err) {
    _Alignas(16) char stack[16 * KIB];
    pid_t pid = clone(exit_at_once, stack + sizeof stack, CLONE_NEWUSER | CLONE_VM | CLONE_VFORK | SIGCHLD, NULL);
    if (pid < 0)
        return refuse(err, "make a user namespace");
    scoped_text char *process = text_format("/proc/%d", pid);
    bool mapped = small_file_write(process, "uid_map", "0 %d %d", FIRST_HOST_ID, ID_COUNT) &&
                  small_file_write(process, "gid_map", "0 %d %d", FIRST_HOST_ID, ID_COUNT);
    int fd = mapped ? small_file_open(process, "ns/user", O_RDONLY) : -1;
    if (fd < 0)
        refuse(err, "give a user namespace a range of ids");
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    return fd;
}

/* The image's file of that name may be a link, which must not be followed. */
static bool replace_file(int folder_fd, const char *name, const char *text) {
    unlinkat(folder_fd, name, 0);
    scoped_fd int fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    return fd >= 0 && fchown(fd, FIRST_HOST_ID, FIRST_HOST_ID) == 0 && fchmod(fd, 0644) == 0 &&
           write(fd, text, strlen(text)) == (ssize_t)strlen(text);
}

/* The files that `docker run` would provide. */
static bool write_network_files(bool network) {
    scoped_fd int etc = open(LAUNCH_STAGE "/etc", O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    scoped_text char *resolver = network ? small_file_read("/etc", "resolv.conf") : NULL;
    scoped_text char *lines = text_format("%s\n", resolver ? resolver : "");
    return etc < 0 || (replace_file(etc, "hosts", SANDBOX_HOSTS) && replace_file(etc, "hostname", "sandbox\n") &&
                       replace_file(etc, "resolv.conf", lines));
}

/* The layers are named from inside their folder, so no path has to be escaped, or shows in the sandbox. */
static int mount_overlay(struct launch *launch, const struct local_plan *plan, const char *folder, struct error *err) {
    if ((launch->user_namespace = open_user_namespace(err)) < 0)
        return -1;
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        return refuse(err, "make a mount namespace");
    if (chdir(folder) < 0 || mkdir("image", 0700) < 0 || mkdir("work", 0700) < 0 || mkdir("upper", 0700) < 0 ||
        chown("upper", FIRST_HOST_ID, FIRST_HOST_ID) < 0 || chmod("upper", 0755) < 0)
        return refuse(err, "make folders in --changes-dir");
    struct mount_attr shifted = {.attr_set = MOUNT_ATTR_IDMAP | MOUNT_ATTR_RDONLY,
                                 .userns_fd = (unsigned)launch->user_namespace};
    scoped_fd int image = open_tree(AT_FDCWD, plan->image, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (image < 0 || mount_setattr(image, "", AT_EMPTY_PATH, &shifted, sizeof shifted) < 0 ||
        move_mount(image, "", AT_FDCWD, "image", MOVE_MOUNT_F_EMPTY_PATH) < 0)
        return refuse(err, "mount the image with shifted ids (it must be on ext4, XFS, Btrfs or the like)");
    if (mount("overlay", LAUNCH_STAGE, "overlay", MS_NODEV, OVERLAY_OPTIONS) < 0)
        return refuse(err, "mount an overlay (it takes Linux 5.19, and a --changes-dir that is not on an overlay)");
    if (!write_network_files(plan->quota.network))
        return refuse(err, "write to the sandbox's /etc");
    launch->mount_namespace = open("/proc/thread-self/ns/mnt", O_RDONLY | O_CLOEXEC);
    return launch->mount_namespace < 0 ? refuse(err, "open the mount namespace") : 0;
}

/* On a thread of its own, which stays in the new mount namespace until it ends. */
static void *mount_on_thread(void *arg) {
    struct mounting *mounting = arg;
    mounting->outcome = mount_overlay(mounting->launch, mounting->plan, mounting->folder, mounting->err);
    return NULL;
}

int overlay_add(struct launch *launch, const struct local_plan *plan, struct error *err) {
    if (geteuid() != 0)
        return error_set(err, ERROR_INVALID, "only a worker that runs as root can give an overlay and a range of ids");
    int lock_fd;
    scoped_text char *folder = changes_folder_make(plan->changes_dir, plan->id, &lock_fd, err);
    launch_pass(launch, lock_fd);
    if (!folder)
        return -1;
    struct mounting mounting = {.launch = launch, .plan = plan, .folder = folder, .err = err};
    sigset_t all, before; /* The worker's handlers must not run in the namespace's first process. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int code = pthread_create(&thread, NULL, mount_on_thread, &mounting);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code)
        return error_set(err, ERROR_SYSTEM, "start a thread: %s", strerror(code));
    pthread_join(thread, NULL);
    return mounting.outcome;
}
