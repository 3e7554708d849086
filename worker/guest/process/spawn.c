#include "worker/guest/process/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/filter.h"

enum { FILTER_FD = SPAWN_MAX_FDS, REPORT_FD, FIRST_UNUSED_FD };
#define FORKED_PID 2 /* The second process of its namespace. */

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

static int confine(const struct sandbox *sandbox) {
    const struct config *config = sandbox->config;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int number = 1; number < SIGRTMIN; number++)
        (void)signal(number, SIG_DFL);
    if (setsid() < 0 || (config->user && (setgid(config->gid) < 0 || setuid(config->uid) < 0)))
        return -1;
    prctl(PR_SET_DUMPABLE, 1); /* For its own files in /proc. Safe, now that the guest's descriptors are closed. */
    return set_limits(sandbox, getpid()) < 0 ? -1 : prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

static bool may_fork(const struct sandbox *sandbox) {
    return !json_is_false(value_get(sandbox->options, "subprocesses"));
}

/* It applies the filter itself, before it has run any code but the driver's. */
static bool take_forked(const struct sandbox *sandbox, const struct spawn *spawn) {
    struct filter filter;
    filter_build(&filter, may_fork(sandbox), false);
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
static void execute_nested(const char *bwrap, const struct spawn *spawn) {
    scoped_json json_t *argv = value_pack("[sssssssssssso]", "bwrap", "--unshare-user", "--unshare-pid",
                                          "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--dev-bind", "/",
                                          "/", "--proc", "/proc", "--seccomp", json_sprintf("%d", FILTER_FD));
    const char *name;
    json_t *value;
    json_object_foreach (spawn->env, name, value) {
        scoped_json json_t *option = value_pack("[ssO]", "--setenv", name, value);
        json_array_extend(argv, option);
    }
    json_array_append_new(argv, json_string("--"));
    json_array_extend(argv, (json_t *)spawn->argv);
    execute(bwrap, argv);
}

/* In the child. Returns only on failure, with errno. */
static void become(const struct sandbox *sandbox, const struct spawn *spawn, const char *path, int *report) {
    struct filter filter;
    bool nested = sandbox->config->bwrap, subprocesses = may_fork(sandbox);
    filter_build(&filter, subprocesses, nested);
    int fds[FIRST_UNUSED_FD];
    memcpy(fds, spawn->fds, sizeof spawn->fds);
    fds[FILTER_FD] = nested ? memfd_create("filter", 0) : -1;
    fds[REPORT_FD] = *report;
    if (nested && io_replace(fds[FILTER_FD], filter.code, filter.len * sizeof *filter.code) < 0)
        return;
    if (arrange_descriptors(fds) < 0)
        return;
    *report = REPORT_FD;
    if (confine(sandbox) < 0)
        return;
    if (nested) {
        execute_nested(path, spawn);
        return;
    }
    set_environment(spawn->env);
    struct sock_fprog program = {.len = filter.len, .filter = filter.code};
    /* Where there is no seccomp, only a promise of no subprocesses must fail. */
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0 || subprocesses)
        execute(path, spawn->argv);
}

void spawn_in_place(const json_t *argv, json_t *env) {
    set_environment(env);
    execute(json_string_value(json_array_get(argv, 0)), argv);
}

pid_t spawn_start(const struct sandbox *sandbox, const struct spawn *spawn, struct error *err) {
    if (spawn->forked_fd > 0)
        return take_forked(sandbox, spawn) ? FORKED_PID : error_errno(err, "take over the forked kernel");
    const char *program = json_string_value(json_array_get(spawn->argv, 0));
    scoped_text char *path = spawn_find(program, spawn->env);
    if (!path && errno == ENOENT)
        return error_set(err, ERROR_GONE, "%.300s: command not found", program);
    if (!path)
        return error_errno(err, "cannot run %.300s", program);
    scoped_text char *bwrap = sandbox->config->bwrap ? spawn_find("bwrap", NULL) : NULL;
    if (sandbox->config->bwrap && !bwrap)
        return error_set(err, ERROR_SYSTEM, "the image has no bwrap, which the second layer of isolation needs");
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "pipe");
    scoped_fd int reader = ends[0], writer = ends[1];
    pid_t pid = fork();
    if (pid == 0) {
        become(sandbox, spawn, bwrap ? bwrap : path, &writer);
        int saved_errno = errno;
        io_write_all(writer, &saved_errno, sizeof saved_errno);
        _exit(127);
    }
    if (pid < 0)
        return error_errno(err, "cannot start %.300s (see sandbox.max_processes)", program);
    close_fd(&writer);
    /* Bounded, because a process of the user's could stop the child before it gets that far. */
    int saved_errno;
    if (poll(&(struct pollfd){.fd = reader, .events = POLLIN}, 1, 5000) <= 0 ||
        read(reader, &saved_errno, sizeof saved_errno) != sizeof saved_errno)
        return pid;
    if (saved_errno == ENOENT) /* The file itself was found above. */
        return error_set(err, ERROR_SYSTEM,
                         "cannot run %.300s: its interpreter is missing; check its #! line, which must not end in CRLF",
                         program);
    errno = saved_errno;
    return error_errno(err, "cannot run %.300s", program);
}
