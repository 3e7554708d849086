#include "worker/guest/process/filter.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "common/base/memory.h"
#include "worker/guest/process/platform.h"

#if defined(__x86_64__)
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "The guest supports x86-64 and AArch64"
#endif

#define FIRST_X32_CALL 0x40000000
#define NAMESPACES                                                                                                     \
    (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET)

static void emit(struct filter *filter, int code, unsigned value, unsigned char if_true, unsigned char if_false) {
    assert(filter->len < COUNT_OF(filter->code));
    filter->code[filter->len++] = (struct sock_filter){(unsigned short)code, if_true, if_false, value};
}

static void load(struct filter *filter, unsigned offset) {
    emit(filter, BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
}

/* Fails the call if testing the loaded word gives `outcome`. */
static void deny_if(struct filter *filter, int test, unsigned value, bool outcome, unsigned error) {
    emit(filter, BPF_JMP | test | BPF_K, value, !outcome, outcome);
    emit(filter, BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error, 0, 0);
}

/* Tests the low 32 bits of the call's argument at that index. */
static void answer_by_argument(struct filter *filter, unsigned call, unsigned index, int test, unsigned value,
                               bool outcome, unsigned error) {
    emit(filter, BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4);
    load(filter, (unsigned)(offsetof(struct seccomp_data, args) + index * sizeof(__u64)));
    deny_if(filter, test, value, outcome, error);
    load(filter, offsetof(struct seccomp_data, nr));
}

static void deny_by_argument(struct filter *filter, unsigned call, unsigned index, int test, unsigned value,
                             bool outcome) {
    answer_by_argument(filter, call, index, test, value, outcome, EPERM);
}

/* Linux drops a signal to PID 1 and reports success, but gVisor delivers it. The guest can block all but SIGKILL and
 * SIGSTOP, which F_SETSIG could also have sent to it. */
static void drop_signals_to_guest(struct filter *filter) {
    static const unsigned senders[] = {SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo};
    for (size_t i = 0; i < COUNT_OF(senders); i++)
        answer_by_argument(filter, senders[i], 0, BPF_JEQ, 1, true, 0);
    deny_by_argument(filter, SYS_fcntl, 1, BPF_JEQ, F_SETSIG, true);
}

/* Code shares its user with the guest, which is PID 1. It could otherwise kill the guest with a low limit, or starve
 * it of processor time with a low priority. */
static void protect_guest(struct filter *filter) {
    static const unsigned by_pid[] = {SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setscheduler};
    for (size_t i = 0; i < COUNT_OF(by_pid); i++)
        deny_by_argument(filter, by_pid[i], 0, BPF_JEQ, 1, true);
    deny_by_argument(filter, SYS_setpriority, 0, BPF_JEQ, PRIO_USER, true);
    deny_by_argument(filter, SYS_setpriority, 1, BPF_JEQ, 1, true);
}

/* As the relay's user, code could signal the relay, lower its limits, and crowd the guest's socket. */
static void bar_user(struct filter *filter, uid_t uid) {
    static const struct {
        unsigned call, id_count;
    } setters[] = {{SYS_setuid, 1}, {SYS_setfsuid, 1}, {SYS_setreuid, 2}, {SYS_setresuid, 3}};
    for (size_t i = 0; i < COUNT_OF(setters); i++)
        for (unsigned index = 0; index < setters[i].id_count; index++)
            deny_by_argument(filter, setters[i].call, index, BPF_JEQ, uid, true);
}

void filter_build(struct filter *filter, bool subprocesses, bool nested, uid_t barred_uid) {
    static const unsigned nesting[] = {SYS_unshare, SYS_setns, SYS_mount, SYS_umount2, SYS_pivot_root};
    filter->len = 0;
    load(filter, offsetof(struct seccomp_data, arch));
    deny_if(filter, BPF_JEQ, NATIVE_ARCH, false, ENOSYS);
    load(filter, offsetof(struct seccomp_data, nr));
    deny_if(filter, BPF_JGE, FIRST_X32_CALL, true, ENOSYS);
    protect_guest(filter);
    if (platform_is_gvisor())
        drop_signals_to_guest(filter);
    nested |= platform_is_gvisor(); /* No outer filter forbids namespaces there. */
    if (barred_uid)
        bar_user(filter, barred_uid);
    if (!subprocesses || nested) /* seccomp cannot read clone3's flags. The C library falls back to clone. */
        deny_if(filter, BPF_JEQ, SYS_clone3, true, ENOSYS);
    if (!subprocesses) {
        deny_by_argument(filter, SYS_clone, 0, BPF_JSET, CLONE_THREAD, false);
#ifdef SYS_fork
        deny_if(filter, BPF_JEQ, SYS_fork, true, EPERM);
        deny_if(filter, BPF_JEQ, SYS_vfork, true, EPERM);
#endif
    }
    if (nested) {
        deny_by_argument(filter, SYS_clone, 0, BPF_JSET, NAMESPACES, true);
        for (size_t i = 0; i < COUNT_OF(nesting); i++)
            deny_if(filter, BPF_JEQ, nesting[i], true, EPERM);
    }
    emit(filter, BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0, 0);
}
