#include "worker/guest/process/gvisor.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

#include "common/base/memory.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/process/platform.h"
#include "worker/guest/process/root.h"
#include "worker/guest/process/user.h"

#define CGROUPS "/sys/fs/cgroup"
#define NOBODY 65534

/* Root could raise the limit again, so the files are then taken away. */
static int limit_processes(int64_t most, struct error *err) {
    scoped_fd int fd = open(CGROUPS "/pids/pids.max", O_WRONLY | O_CLOEXEC);
    if (fd < 0 || dprintf(fd, "%lld", (long long)most) < 0 || umount2(CGROUPS, MNT_DETACH) < 0)
        return error_errno(err, "limit processes in " CGROUPS);
    return 0;
}

/* runsc mounts a tmpfs on an empty /tmp, but a writable sandbox's files belong on disk. */
static int arrange_writable_mounts(struct error *err) {
    scoped_fd int tmp = open("/tmp", O_PATH | O_CLOEXEC);
    if (tmp >= 0 && file_is_in_memory(tmp) && umount2("/tmp", MNT_DETACH) < 0)
        return error_errno(err, "unmount /tmp");
    scoped_text char *folder = realpath("/proc/self/exe", NULL);
    if (!folder)
        return error_errno(err, "find the guest's program");
    *strrchr(folder, '/') = '\0';
    return root_make_read_only(folder) < 0 ? error_errno(err, "make %s read-only", folder) : 0;
}

int gvisor_set_up(const struct config *config, struct error *err) {
    if (!platform_is_gvisor())
        return error_set(err, ERROR_INVALID, "--gvisor: the sandbox's kernel is not gVisor's");
    if (limit_processes(config->max_processes, err) < 0 || (config->writable && arrange_writable_mounts(err) < 0))
        return -1;
    unsetenv("HOME"); /* runsc sets root's. */
    if (root_keep_capabilities(config->writable ? ROOT_OF_GUEST : ROOT_TO_LEAVE) < 0 ||
        (!config->writable && user_become(&(struct user){.uid = NOBODY, .gid = NOBODY}) < 0))
        return error_errno(err, "give up privileges");
    return 0;
}

void gvisor_shield_guest(void) {
    if (!platform_is_gvisor())
        return;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    scoped_fd int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(nothing, STDOUT_FILENO);
    dup2(nothing, STDERR_FILENO);
}
