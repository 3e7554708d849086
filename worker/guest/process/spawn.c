#include "worker/guest/process/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/environment.h"
#include "worker/guest/process/filter.h"
#include "worker/guest/process/processes.h"
#include "worker/guest/process/root.h"

enum { FILTER_FD = SPAWN_MAX_FDS, REPORT_FD, FIRST_UNUSED_FD };
#define FORKED_PID 2 /* The second process of its namespace. */

/* A spawn whose user, environment and program path have been resolved. */
struct plan {
    const struct sandbox *sandbox;
    const struct spawn *spawn;
    struct user user;
    json_t *env; /* All that is added to the guest's. */
    const char *path;
};

static bool is_program(const char *path) {
    struct stat info;
    if (stat(path, &info) < 0)
        return false;
    errno = EACCES;
    return S_ISREG(info.st_mode) && faccessat(AT_FDCWD, path, X_OK, AT_EACCESS) == 0;
}

char *spawn_find(const char *program, const json_t *env) {
    if (strchr(program, '/'))
        return is_program(program) ? text_copy(program) : NULL;
    const char *folders = value_get_text(env, "PATH") ? value_get_text(env, "PATH") : getenv("PATH");
    while (folders) {
        int len = (int)strcspn(folders, ":");
        char *path = text_format("%.*s/%s", len ? len : 1, len ? folders : ".", program);
        if (is_program(path))
            return path;
        free(path);
        folders = folders[len] ? folders + len + 1 : NULL;
    }
    errno = ENOENT;
    return NULL;
}

/* Leaves open only fds[i], as i. */
static int arrange_descriptors(int fds[FIRST_UNUSED_FD]) {
    for (int i = 0; i < FIRST_UNUSED_FD; i++)
        if (fds[i] >= 0 && (fds[i] = fcntl(fds[i], F_DUPFD, FIRST_UNUSED_FD)) < 0)
            return -1;
    for (int i = 0; i < FIRST_UNUSED_FD; i++) {
        if (fds[i] < 0)
            close(i);
        else if (dup3(fds[i], i, i == REPORT_FD ? O_CLOEXEC : 0) < 0)
            return -1;
    }
    closefrom(FIRST_UNUSED_FD);
    return 0;
}

static int limit(pid_t pid, int resource, int64_t most) {
    struct rlimit now;
    if (prlimit(pid, (unsigned)resource, NULL, &now) < 0)
        return -1;
    now.rlim_cur = now.rlim_max = (rlim_t)most < now.rlim_max ? (rlim_t)most : now.rlim_max;
    return prlimit(pid, (unsigned)resource, &now, NULL);
}

static int set_limits(const struct sandbox *sandbox, pid_t pid) {
    scoped_text char *path = text_format("/proc/%d/oom_score_adj", pid);
    scoped_fd int score = open(path, O_WRONLY | O_CLOEXEC);
    io_write_all(score, "1000", strlen("1000"));
    int64_t max_processes = value_get_int(sandbox->options, "max_processes", INT32_MAX);
    if (sandbox->config->rlimits &&
        (limit(pid, RLIMIT_DATA, sandbox_memory_mb(sandbox) << 20) < 0 || limit(pid, RLIMIT_NPROC, max_processes) < 0))
        return -1;
    return limit(pid, RLIMIT_CORE, 0);
}

/* Gives the standard pipes or the terminal to the user, who could not otherwise open them by name, as in
 * /dev/stdout. */
static int give_streams(uid_t uid) {
    struct stat info;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fstat(fd, &info) == 0 && info.st_uid != uid && (S_ISFIFO(info.st_mode) || isatty(fd)) &&
            fchown(fd, uid, (gid_t)-1) < 0)
            return -1;
    return 0;
}

/* The child must not be dumpable before the exec, since its memory is a copy of the guest's. */
static int leave_root(const struct plan *plan) {
    if (user_act_as(&(struct user){0}) < 0 || set_limits(plan->sandbox, getpid()) < 0 ||
        give_streams(plan->user.uid) < 0 ||
        root_keep_capabilities(plan->sandbox->may_signal_others ? ROOT_OF_CODE : ROOT_OF_CODE_BUT_KILL) < 0)
        return -1;
    return user_become(&plan->user) < 0 ? -1 : prctl(PR_SET_DUMPABLE, 0);
}

static int take_user(const struct plan *plan) {
    if (plan->sandbox->writable)
        return leave_root(plan);
    if (plan->sandbox->config->user && user_become(&plan->user) < 0)
        return -1;
    prctl(PR_SET_DUMPABLE, 1); /* For its own files in /proc. Safe, now that the guest's descriptors are closed. */
    return set_limits(plan->sandbox, getpid());
}

static int confine(const struct plan *plan) {
    const struct spawn *spawn = plan->spawn;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int number = 1; number < SIGRTMIN; number++)
        (void)signal(number, SIG_DFL);
    if (setsid() < 0 || (spawn->beside_jobs && processes_set_apart() < 0) ||
        (spawn->terminal && !plan->sandbox->config->bwrap && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0))
        return -1;
    return take_user(plan) < 0 ? -1 : prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

static bool may_fork(const struct sandbox *sandbox) {
    return !json_is_false(value_get(sandbox->options, "subprocesses"));
}

/* Sends a forked kernel its descriptors and seccomp filter, which the kernel applies before it runs any job's code. The
 * kernel has the template's folder and environment, so it cannot serve a session that sets `workdir` or `env`. */
static bool take_forked(const struct sandbox *sandbox, const struct spawn *spawn) {
    if (value_get(sandbox->options, "workdir") || value_get(sandbox->options, "env"))
        return errno = EINVAL, false;
    struct filter filter;
    filter_build(&filter, may_fork(sandbox), false, 0);
    size_t count = 0;
    while (count < SPAWN_MAX_FDS && spawn->fds[count] >= 0)
        count++;
    return set_limits(sandbox, FORKED_PID) == 0 &&
           descriptors_send(spawn->forked_fd, filter.code, filter.len * sizeof *filter.code, spawn->fds, count) == 0;
}

static void set_environment(json_t *env) {
    const char *name;
    json_t *value;
    json_object_foreach (env, name, value)
        if (value_is_text(value))
            setenv(name, json_string_value(value), true);
}

static void execute(const char *path, const json_t *argv) {
    const char **words = (const char **)memory_zeroed((json_array_size(argv) + 1) * sizeof *words);
    for (size_t i = 0; i < json_array_size(argv); i++)
        words[i] = json_string_value(json_array_get(argv, i));
    execvp(path, (char *const *)words);
    free((void *)words);
}

/* The job's variables apply only inside, so that none can act on bwrap itself. The network is the sandbox's, which
 * lets one language reach a server that another started. */
static void execute_nested(const struct plan *plan) {
    scoped_json json_t *argv = value_pack("[sssssssssssso]", "bwrap", "--unshare-user", "--unshare-pid",
                                          "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--dev-bind", "/",
                                          "/", "--proc", "/proc", "--seccomp", json_sprintf("%d", FILTER_FD));
    const char *name;
    json_t *value;
    json_object_foreach (plan->env, name, value) {
        scoped_json json_t *option = value_pack("[ssO]", "--setenv", name, value);
        json_array_extend(argv, option);
    }
    json_array_append_new(argv, json_string("--"));
    if (plan->spawn->beside_jobs) /* For job control and signals, its session must begin inside the PID namespace. */
        json_array_append_new(argv, json_string("setsid"));
    if (plan->spawn->beside_jobs && plan->spawn->terminal)
        json_array_append_new(argv, json_string("-c"));
    json_array_extend(argv, (json_t *)plan->spawn->argv);
    execute(plan->sandbox->bwrap, argv);
}

/* A session leader cannot call setsid(). So this process clones itself as another child of the guest, and exits. The
 * clone reports its pid, as a negative number. */
static int leave_leadership(void) {
    long copy = syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);
    if (copy > 0)
        _exit(0);
    int report = -getpid();
    return copy < 0 ? -1 : io_write_all(REPORT_FD, &report, sizeof report);
}

/* In the child. Returns only on failure, with errno. */
static void become(const struct plan *plan, int *report) {
    const struct sandbox *sandbox = plan->sandbox;
    const struct spawn *spawn = plan->spawn;
    struct filter filter;
    bool nested = sandbox->config->bwrap, subprocesses = may_fork(sandbox);
    filter_build(&filter, subprocesses, nested, sandbox->writable ? (uid_t)sandbox->config->attach_uid : 0);
    int fds[FIRST_UNUSED_FD];
    memcpy(fds, spawn->fds, sizeof spawn->fds);
    fds[FILTER_FD] = nested ? memfd_create("filter", 0) : -1;
    fds[REPORT_FD] = *report;
    if (nested && io_replace(fds[FILTER_FD], filter.code, filter.len * sizeof *filter.code) < 0)
        return;
    if (arrange_descriptors(fds) < 0)
        return;
    *report = REPORT_FD;
    if (confine(plan) < 0)
        return;
    if (nested) {
        execute_nested(plan);
        return;
    }
    if (spawn->allow_setsid && leave_leadership() < 0)
        return;
    set_environment(plan->env);
    struct sock_fprog program = {.len = filter.len, .filter = filter.code};
    /* Without seccomp the program still runs, unless `subprocesses: false` has to be enforced. */
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0 || subprocesses)
        execute(plan->path, spawn->argv);
}

void spawn_in_place(const json_t *argv, json_t *env) {
    set_environment(env);
    execute(json_string_value(json_array_get(argv, 0)), argv);
}

static pid_t start(struct plan *plan, struct error *err) {
    const char *program = json_string_value(json_array_get(plan->spawn->argv, 0));
    scoped_text char *path = spawn_find(program, plan->env);
    if (!path && errno == ENOENT)
        return error_set(err, ERROR_GONE, "%.300s: command not found", program);
    if (!path)
        return error_errno(err, "cannot run %.300s", program);
    if (plan->sandbox->config->bwrap && !plan->sandbox->bwrap)
        return error_set(err, ERROR_SYSTEM, "the image has no bwrap, which the second layer of isolation needs");
    plan->path = path;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "pipe");
    scoped_fd int reader = ends[0], writer = ends[1];
    pid_t pid = fork();
    if (pid == 0) {
        become(plan, &writer);
        int saved_errno = errno;
        io_write_all(writer, &saved_errno, sizeof saved_errno);
        _exit(127);
    }
    if (pid < 0)
        return error_errno(err, "cannot start %.300s (see sandbox.max_processes)", program);
    close_fd(&writer);
    /* The wait has a timeout, because another process of the user's could stop the child before its exec. */
    int saved_errno = -pid;
    for (int reports = 0; saved_errno < 0 && reports < 2; reports++) {
        pid = -saved_errno;
        if (poll(&(struct pollfd){.fd = reader, .events = POLLIN}, 1, 5000) <= 0 ||
            read(reader, &saved_errno, sizeof saved_errno) != sizeof saved_errno)
            return pid;
    }
    if (saved_errno == ENOENT) /* The file itself was found above. */
        return error_set(err, ERROR_SYSTEM,
                         "cannot run %.300s: its interpreter is missing; check its #! line, which must not end in CRLF",
                         program);
    errno = saved_errno;
    return error_errno(err, "cannot run %.300s", program);
}

/* The guest itself goes there for a moment, so that it finds a program by a relative path as the child will. */
static int enter_folder(struct plan *plan, struct error *err) {
    const char *cwd = plan->spawn->cwd;
    if (!cwd)
        return 0;
    if (chdir(cwd) < 0)
        return error_set(err, ERROR_INVALID, "cwd: cannot enter '%.300s': %s", cwd, strerror(errno));
    json_object_set_new(plan->env, "PWD", value_text(cwd, strlen(cwd)));
    return 0;
}

pid_t spawn_start(const struct sandbox *sandbox, const struct spawn *spawn, struct error *err) {
    if (spawn->forked_fd > 0)
        return take_forked(sandbox, spawn) ? FORKED_PID : error_errno(err, "take over the forked kernel");
    struct plan plan = {.sandbox = sandbox, .spawn = spawn};
    struct failure failure;
    if (sandbox_find_user(sandbox, spawn->run_as, &plan.user, &failure) < 0)
        return error_set(err, ERROR_INVALID, "%s", failure.error.message);
    scoped_json json_t *env = environment_additions(sandbox, spawn->run_as ? plan.user.home : NULL, spawn->env);
    plan.env = env;
    if (spawn->run_as)
        sandbox_act_as(sandbox, &plan.user);
    pid_t pid = enter_folder(&plan, err) < 0 ? -1 : start(&plan, err);
    if (spawn->cwd) {
        sandbox_act_as(sandbox, &(struct user){0});
        if (fchdir(sandbox->workdir.fd) < 0 && pid < 0)
            error_wrap(err, "the workdir is locked");
    }
    if (spawn->cwd || spawn->run_as)
        sandbox_act_as_own_user(sandbox);
    return pid;
}
