#include "worker/sandbox/local/launch.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "common/base/file_limit.h"
#include "common/base/memory.h"

void launch_add(struct launch *launch, ...) {
    va_list arguments;
    va_start(arguments, launch);
    for (const char *text; (text = va_arg(arguments, const char *));)
        text_list_add(&launch->arguments, text, strlen(text));
    va_end(arguments);
}

void launch_addf(struct launch *launch, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        abort();
    va_end(arguments);
    launch_add(launch, text, NULL);
    free(text);
}

int launch_pass(struct launch *launch, int fd) {
    assert(launch->fd_count < LAUNCH_MAX_FDS);
    /* Above every number that the child will use, so that placing one cannot overwrite another. */
    int moved = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, LAUNCH_MAX_FDS);
    if (moved < 0 && !launch->failure)
        launch->failure = errno;
    close_fd(&fd);
    launch->fds[launch->fd_count] = moved;
    return launch->fd_count++;
}

/* From here to execve() runs in a fork of a threaded program, so it may take no lock and allocate nothing. */
static void require(bool done, int stderr_fd, const char *step) {
    if (done)
        return;
    const char *cause = strerrordesc_np(errno);
    struct iovec parts[] = {{(char *)step, strlen(step)}, {": ", 2}, {(char *)cause, strlen(cause)}, {"\n", 1}};
    _exit(writev(stderr_fd, parts, COUNT_OF(parts)) < 0 ? 126 : 127);
}

static void drop_root(const struct launch *launch) {
    if (launch->staged)
        require(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0 &&
                    mount(launch->staged, LAUNCH_STAGE, NULL, MS_BIND | MS_REC, NULL) == 0,
                STDERR_FILENO, "mount an image that other users cannot reach");
    /* The root of a user namespace that maps no other user is not the machine's root, and stays as it is. */
    if (setresgid(LAUNCH_UID, LAUNCH_UID, LAUNCH_UID) < 0 && errno == EINVAL)
        return;
    require(getegid() == LAUNCH_UID && setgroups(0, NULL) == 0 && setresuid(LAUNCH_UID, LAUNCH_UID, LAUNCH_UID) == 0,
            STDERR_FILENO, "give up root");
}

static void enter_folder(const struct launch *launch) {
    require(chdir(launch->folder) == 0, STDERR_FILENO, launch->folder);
    if (launch->layers)
        require(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0 &&
                    mount("overlay", LAUNCH_OVERLAY, "overlay", MS_RDONLY | MS_NODEV | MS_NOSUID, launch->layers) == 0,
                STDERR_FILENO, "mount an overlay on the image");
}

static bool enter_namespaces(const struct launch *launch) {
    return setns(launch->mount_namespace, CLONE_NEWNS) == 0 && setns(launch->user_namespace, CLONE_NEWUSER) == 0 &&
           setgroups(0, NULL) == 0 && setresgid(0, 0, 0) == 0 && setresuid(0, 0, 0) == 0;
}

static _Noreturn void exec_child(const struct launch *launch, char *const *argv) {
    for (int i = 0; launch->cgroup && i < CONTROLLER_COUNT; i++)
        if (launch->cgroup->join_fds[i] >= 0)
            require(write(launch->cgroup->join_fds[i], "0", 1) == 1, launch->fds[STDERR_FILENO], "join the cgroup");
    if (launch->user_namespace)
        require(enter_namespaces(launch), launch->fds[STDERR_FILENO], "enter the sandbox's namespaces");
    for (int i = 0; i < launch->fd_count; i++)
        require(dup2(launch->fds[i], i) == i, launch->fds[STDERR_FILENO], "place a descriptor");
    closefrom(launch->fd_count);
    file_limit_restore();
    umask(022);
    require(setsid() >= 0 && chdir("/") == 0 && setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0, STDERR_FILENO,
            "leave the worker's session");
    if (launch->folder)
        enter_folder(launch);
    else if (geteuid() == 0 && !launch->user_namespace)
        drop_root(launch);
    /* Bubblewrap refuses to start with ambient capabilities. */
    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execve(argv[0], argv, (char *[]){(char *)launch->variable, NULL});
    require(false, STDERR_FILENO, argv[0]);
    __builtin_unreachable();
}

static void close_fds(struct launch *launch) {
    while (launch->fd_count > 0)
        close_fd(&launch->fds[--launch->fd_count]);
}

pid_t launch_start(struct launch *launch, struct error *err) {
    if ((errno = launch->failure))
        return error_errno(err, "open a file for %s", launch->arguments.items[0]);
    char **argv = (char **)memory_zeroed((launch->arguments.count + 1) * sizeof *argv);
    memcpy((void *)argv, (void *)launch->arguments.items, launch->arguments.count * sizeof *argv);
    sigset_t all, before; /* The worker's handlers must not run in the child. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t pid = fork();
    if (pid == 0)
        exec_child(launch, argv);
    if (pid < 0)
        error_errno(err, "start %s", argv[0]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free((void *)argv);
    close_fds(launch);
    return pid;
}

void launch_free(struct launch *launch) {
    close_fds(launch);
    if (launch->user_namespace)
        close_fd(&launch->user_namespace);
    if (launch->mount_namespace)
        close_fd(&launch->mount_namespace);
    text_list_free(&launch->arguments);
}
