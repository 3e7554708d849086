#include "worker/guest/process/root.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>

#include "common/base/memory.h"
#include "common/wire/capabilities.h"
#include "worker/guest/process/user.h"

#define SCOPE_SIGNAL 2             /* LANDLOCK_SCOPE_SIGNAL, which Debian's headers lack. */
#define TABLE_LINE_MAX_BYTES 65000 /* runc reads /etc/passwd with Go's scanner, which fails at 64 KiB. */
#define CAPABILITY_BIT(name) | (uint64_t)1 << (name)

int root_make_read_only(const char *path) {
    if (mount(path, path, NULL, MS_BIND | MS_REC, NULL) < 0)
        return errno == ENOENT ? 0 : -1;
    return mount(NULL, path, NULL, MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL);
}

static int protect_paths(struct error *err) {
    static const char *const paths[] = {"/proc/sys", "/proc/sysrq-trigger", GUEST_PROTECTED_FILES};
    if (mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0)
        return error_errno(err, "mount /proc");
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (root_make_read_only(paths[i]) < 0)
            return error_errno(err, "make %s read-only", paths[i]);
    scoped_text char *program = realpath("/proc/self/exe", NULL);
    return program && root_make_read_only(program) < 0 ? error_errno(err, "make %s read-only", program) : 0;
}

int root_become_init(struct error *err) {
    if (unshare(CLONE_NEWPID) < 0)
        return error_errno(err, "make a PID namespace");
    pid_t child = fork();
    if (child < 0)
        return error_errno(err, "fork");
    if (child > 0) {
        int status;
        _exit(waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return unshare(CLONE_NEWNS) < 0 ? error_errno(err, "make a mount namespace") : protect_paths(err);
}

bool root_confine_signals(void) {
    struct {
        uint64_t files, network, scopes;
    } rules = {.scopes = SCOPE_SIGNAL};
    scoped_fd int ruleset = (int)syscall(SYS_landlock_create_ruleset, &rules, sizeof rules, 0);
    return ruleset >= 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           syscall(SYS_landlock_restrict_self, ruleset, 0) == 0;
}

int root_keep_capabilities(enum root_capabilities which) {
    static const uint64_t choices[] = {
        [ROOT_OF_GUEST] = 0 GUEST_CAPABILITIES(CAPABILITY_BIT),
        [ROOT_OF_CODE] = 0 CODE_CAPABILITIES(CAPABILITY_BIT),
        [ROOT_OF_CODE_BUT_KILL] = (0 CODE_CAPABILITIES(CAPABILITY_BIT)) & ~((uint64_t)1 << CAP_KILL),
        [ROOT_TO_LEAVE] = 0 CAPABILITY_BIT(CAP_SETUID) CAPABILITY_BIT(CAP_SETGID),
    };
    uint64_t kept = choices[which], bound = which == ROOT_TO_LEAVE ? 0 : kept;
    for (int bit = 0, held; bit < 64 && (held = prctl(PR_CAPBSET_READ, bit, 0, 0, 0)) >= 0; bit++)
        if (held && !(bound >> bit & 1) && prctl(PR_CAPBSET_DROP, bit, 0, 0, 0) < 0)
            return -1;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    if (syscall(SYS_capget, &header, sets) < 0)
        return -1;
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        sets[i].effective = sets[i].permitted &= (uint32_t)(kept >> 32 * i);
        sets[i].inheritable = 0;
    }
    return (int)syscall(SYS_capset, &header, sets);
}

static bool is_readable_table(const char *path) {
    scoped_buffer struct buffer text = {0};
    if (user_read_table(path, &text) < 0)
        return errno == ENOENT || errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    for (size_t at = 0, line_len = 0; at < text.len; at++)
        if ((line_len = text.data[at] == '\n' ? 0 : line_len + 1) > TABLE_LINE_MAX_BYTES)
            return false;
    return true;
}

/* Renames an unusable file rather than deleting it. If it is a FIFO, opening it for writing wakes a container engine
 * that is already waiting to read it. */
static void set_aside(const char *path) {
    struct stat info;
    if (lstat(path, &info) < 0)
        return;
    scoped_text char *aside = text_format("%s.unusable-%ju", path, (uintmax_t)info.st_ino);
    if (rename(path, aside) == 0 && stat(aside, &info) == 0 && S_ISFIFO(info.st_mode)) {
        int writer = open(aside, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
        close_fd(&writer);
    }
}

void root_keep_relay_startable(void) {
    static const char *const tables[] = {"/etc/passwd", "/etc/group"};
    static struct timespec checked[COUNT_OF(tables)];
    struct stat info;
    if (stat("/", &info) == 0 && (info.st_mode & 0111) != 0111)
        chmod("/", info.st_mode | 0111);
    if (getxattr("/", "system.posix_acl_access", NULL, 0) > 0)
        removexattr("/", "system.posix_acl_access");
    if (stat("/etc", &info) == 0 ? !S_ISDIR(info.st_mode) : errno != ENOENT)
        set_aside("/etc");
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        bool found = stat(tables[i], &info) == 0;
        if (found && S_ISREG(info.st_mode) && memcmp(&info.st_ctim, &checked[i], sizeof checked[i]) == 0)
            continue;
        if (!is_readable_table(tables[i]))
            set_aside(tables[i]);
        else if (found)
            checked[i] = info.st_ctim;
    }
}
