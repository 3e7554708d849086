#include "worker/guest/job/children.h"

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define REAPS_PER_TURN 256 /* Code can make orphans as fast as the guest reaps them. */

int children_open(struct error *err) {
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    (void)signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_SETMASK, &child, NULL);
    int fd = signalfd(-1, &child, SFD_NONBLOCK | SFD_CLOEXEC);
    return fd < 0 ? error_errno(err, "signalfd") : fd;
}

/* Returns an exited child without reaping it, so that /proc can still tell which job it belongs to. */
static pid_t next_exited(void) {
    siginfo_t info = {0};
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 ? info.si_pid : 0;
}

void children_reap(int fd, struct job *current) {
    struct signalfd_siginfo info;
    if (read(fd, &info, sizeof info) < 0)
        return;
    for (int reaps = 0; reaps < REAPS_PER_TURN; reaps++) {
        pid_t child = next_exited();
        if (!child)
            return;
        bool is_orphan_of_job = usage_owns_orphan(&current->usage, child);
        struct rusage used;
        int status;
        if (wait4(child, &status, WNOHANG, &used) != child)
            return;
        if (is_orphan_of_job)
            usage_add_orphan(&current->usage, &used);
        kernels_take_exit(current->kernels, child, status, &used);
        programs_take_exit(current->programs, child, status);
    }
    kill(getpid(), SIGCHLD); /* For the next turn. */
}
