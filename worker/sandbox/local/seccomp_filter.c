#include "worker/sandbox/local/seccomp_filter.h"

#include <errno.h>
#include <linux/netlink.h>
#include <sched.h>
#include <seccomp.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/local/small_file.h"

#define NEW_NAMESPACES                                                                                                 \
    (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET)

/* Left out on purpose: ptrace and other reach into processes, keyrings, BPF, perf, io_uring, userfaultfd, mounts,
 * modules, and clone3, whose flags a filter cannot see. */
static const char ordinary_calls[] =
    /* Descriptors */
    "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close close_range dup dup2 dup3 "
    "fcntl flock ioctl pipe pipe2 sendfile splice tee copy_file_range readahead fadvise64 fallocate ftruncate fsync "
    "fdatasync sync syncfs sync_file_range memfd_create io_setup io_destroy io_submit io_cancel io_getevents "
    /* Paths */
    "open openat openat2 creat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents "
    "getdents64 getcwd chdir fchdir mkdir mkdirat rmdir mknod mknodat link linkat symlink symlinkat readlink "
    "readlinkat unlink unlinkat rename renameat renameat2 truncate chmod fchmod fchmodat fchmodat2 chown fchown lchown "
    "fchownat umask utime utimes utimensat futimesat getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr "
    "listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr "
    /* Waiting */
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd "
    "eventfd2 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch futex futex_waitv pause restart_syscall "
    /* Memory */
    "brk mmap munmap mremap mprotect madvise mincore msync mlock mlock2 munlock mlockall munlockall membarrier "
    "get_mempolicy pkey_alloc pkey_free pkey_mprotect map_shadow_stack "
    /* Processes */
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid getsid "
    "setsid pidfd_open prctl arch_prctl set_tid_address set_robust_list rseq getrlimit setrlimit prlimit64 getrusage "
    "getpriority setpriority ioprio_get ioprio_set sched_yield sched_getaffinity sched_setaffinity sched_getparam "
    "sched_setparam sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_get_priority_min "
    "sched_get_priority_max sched_rr_get_interval getcpu uname sysinfo getrandom "
    /* Identity, which without capabilities can only be given up */
    "getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid setgid setregid "
    "setresgid setfsgid setgroups capget capset seccomp landlock_create_ruleset landlock_add_rule "
    "landlock_restrict_self "
    /* Package managers run scripts in a chroot. Only root in a writable sandbox has the capability for it. */
    "chroot "
    /* Signals and time */
    "kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend "
    "rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo sigaltstack signalfd signalfd4 alarm getitimer setitimer time "
    "times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep timer_create timer_delete timer_settime "
    "timer_gettime timer_getoverrun timerfd_create timerfd_settime timerfd_gettime "
    /* Sockets and IPC */
    "bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt sendto sendmsg sendmmsg "
    "recvfrom recvmsg recvmmsg shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl "
    "mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr";

static const char nesting_calls[] = "clone unshare mount mount_setattr umount2 pivot_root sethostname";

/* Other families are rarely used, and some, such as AF_VSOCK, ignore network namespaces. */
static const struct socket_rule {
    const char *call;
    unsigned family;
    int protocol; /* -1 for any. */
} socket_rules[] = {
    {"socket", AF_UNIX, -1},     {"socket", AF_INET, -1},
    {"socket", AF_INET6, -1},    {"socket", AF_NETLINK, NETLINK_ROUTE},
    {"socketpair", AF_UNIX, -1},
};

static json_t *split(const char *names) {
    json_t *list = must(json_array());
    for (size_t len; *names; names += len + (names[len] != '\0'))
        json_array_append_new(list, json_stringn(names, len = strcspn(names, " ")));
    return list;
}

static int add_rules(scmp_filter_ctx filter) {
    scoped_json json_t *names = split(ordinary_calls);
    int code = 0;
    for (size_t i = 0; i < json_array_size(names) && !code; i++) {
        int call = seccomp_syscall_resolve_name(json_string_value(json_array_get(names, i)));
        if (call >= 0) /* Otherwise this processor lacks it, or libseccomp is older than it is. */
            code = seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0);
    }
    for (size_t i = 0; i < COUNT_OF(socket_rules) && !code; i++) {
        const struct socket_rule *rule = &socket_rules[i];
        struct scmp_arg_cmp tests[] = {{0, SCMP_CMP_EQ, rule->family, 0},
                                       {2, SCMP_CMP_EQ, (unsigned)rule->protocol, 0}};
        code = seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, seccomp_syscall_resolve_name(rule->call),
                                      rule->protocol < 0 ? 1 : 2, tests);
    }
    /* useradd, su and their kin abort unless the audit socket fails as it does on a kernel with no auditing. */
    struct scmp_arg_cmp audit[] = {{0, SCMP_CMP_EQ, AF_NETLINK, 0}, {2, SCMP_CMP_EQ, NETLINK_AUDIT, 0}};
    if (!code)
        code = seccomp_rule_add_array(filter, SCMP_ACT_ERRNO(EPROTONOSUPPORT), SCMP_SYS(socket), 2, audit);
    struct scmp_arg_cmp no_namespace = {0, SCMP_CMP_MASKED_EQ, NEW_NAMESPACES, 0};
    return code ? code : seccomp_rule_add_array(filter, SCMP_ACT_ALLOW, SCMP_SYS(clone), 1, &no_namespace);
}

int seccomp_filter_compile(struct buffer *program, struct error *err) {
    scoped_fd int fd = small_file_in_memory("", 0);
    if (fd < 0)
        return error_errno(err, "compile the seccomp filter");
    scmp_filter_ctx filter = must(seccomp_init(SCMP_ACT_ERRNO(ENOSYS)));
    /* Build the filter as a binary tree. That also loads faster, since Linux runs it for every system call number
     * then. */
    seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2);
    int code = add_rules(filter);
    if (!code)
        code = seccomp_export_bpf(filter, fd);
    seccomp_release(filter);
    if (code)
        return error_set(err, ERROR_SYSTEM, "compile the seccomp filter: %s", strerror(-code));
    return files_read(fd, 0, SMALL_FILE_MAX_BYTES, program, err);
}

static json_t *argument_equals(int index, json_int_t value) {
    return value_pack("{sisIss}", "index", index, "value", value, "op", "SCMP_CMP_EQ");
}

json_t *seccomp_filter_nesting_profile(void) {
    /* An engine that predates defaultErrnoRet would answer clone3 with EPERM, after which libc does not try clone. */
    json_t *rules = value_pack("[{soss}{soss}{s[s]sssi}]", "names", split(ordinary_calls), "action", "SCMP_ACT_ALLOW",
                               "names", split(nesting_calls), "action", "SCMP_ACT_ALLOW", "names", "clone3", "action",
                               "SCMP_ACT_ERRNO", "errnoRet", ENOSYS);
    for (size_t i = 0; i < COUNT_OF(socket_rules); i++) {
        const struct socket_rule *rule = &socket_rules[i];
        json_array_append_new(rules, value_pack("{s[s]sss[oo*]}", "names", rule->call, "action", "SCMP_ACT_ALLOW",
                                                "args", argument_equals(0, rule->family),
                                                rule->protocol < 0 ? NULL : argument_equals(2, rule->protocol)));
    }
    return value_pack("{sssiso}", "defaultAction", "SCMP_ACT_ERRNO", "defaultErrnoRet", ENOSYS, "syscalls", rules);
}
