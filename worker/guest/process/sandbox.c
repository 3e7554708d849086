#include "worker/guest/process/sandbox.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "common/base/memory.h"
#include "worker/guest/files/disk.h"
#include "worker/guest/files/image.h"
#include "worker/guest/io.h"
#include "worker/guest/process/account.h"
#include "worker/guest/process/environment.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/limiter.h"
#include "worker/guest/process/platform.h"
#include "worker/guest/process/root.h"
#include "worker/guest/process/spawn.h"

#define DEFAULT_MEMORY_MB 1024
#define HOSTS "127.0.0.1 localhost sandbox\n::1 localhost\n"

static const struct user root_user;

/* Makes a folder and its parents. Returns whether the folder itself is new. */
static bool make_folders(const char *path) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        scoped_text char *outer = memory_copy(path, (size_t)(slash - path));
        mkdir(outer, 0755);
    }
    return mkdir(path, 0755) == 0;
}

/* Makes a folder for the sandbox's user. In a writable sandbox root makes it, so the user needs no permission. */
static void make_users_folder(const struct sandbox *sandbox, const char *path) {
    sandbox_act_as(sandbox, &root_user);
    if (make_folders(path) && sandbox->writable && lchown(path, sandbox->user.uid, sandbox->user.gid) < 0)
        rmdir(path);
    int saved_errno = errno;
    sandbox_act_as_own_user(sandbox);
    errno = saved_errno;
}

static int open_counter(int64_t given, const char *v2_path, const char *v1_path) {
    int fd = given >= 0 ? (int)given : open(v2_path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 ? fd : open(v1_path, O_RDONLY | O_CLOEXEC);
}

/* The guest stays root for signals, but touches files only as the user. */
static int take_user(struct sandbox *sandbox, struct error *err) {
    const struct config *config = sandbox->config;
    struct user *user = &sandbox->user;
    if (user_find(user, config->user, err) < 0)
        return error_wrap(err, "--user");
    user->group_count = 0; /* A supplementary group such as `docker` would give code privileges. */
    if (lchown(config->workspace, user->uid, user->gid) < 0 || lchown(config->state, user->uid, user->gid) < 0)
        return error_errno(err, "give the workspace and the state folder to %s", config->user);
    return user_act_as(user) < 0 ? error_set(err, ERROR_SYSTEM, "--user needs root") : 0;
}

/* Links the alias to the workspace. The alias's folder is emptied and made read-only, so that code which writes there
 * fails at once. */
static void link_alias(const struct config *config) {
    if (!config->alias)
        return;
    scoped_text char *folder = memory_copy(config->alias, (size_t)(strrchr(config->alias, '/') - config->alias));
    chmod(folder, 0755);
    scoped_fd int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0 && tree_empty(fd) == 0 && symlink(config->workspace, config->alias) == 0)
        fchmod(fd, 0555);
}

static int open_read_only(struct sandbox *sandbox, struct error *err) {
    const struct config *config = sandbox->config;
    sandbox->user = (struct user){.uid = geteuid(), .gid = getegid()};
    make_folders(config->workspace);
    make_folders(config->state);
    if (config->user && take_user(sandbox, err) < 0)
        return -1;
    if (config->socket && !config->has_keys && config->attach_uid == sandbox->user.uid)
        return error_set(err, ERROR_INVALID, "--attach-uid must differ from the user that runs the kernels");
    sandbox->workspace.fd = open(config->workspace, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (sandbox->workspace.fd < 0 || fchdir(sandbox->workspace.fd) < 0)
        return error_errno(err, "open the workspace %s", config->workspace);
    if (faccessat(AT_FDCWD, config->state, W_OK, AT_EACCESS) < 0)
        return error_errno(err, "write to the state folder %s", config->state);
    link_alias(config);
    sandbox->workdir = sandbox->workspace;
    sandbox->changes = changes_open(&sandbox->workdir, true);
    return 0;
}

/* A backend that sets up no network leaves the file empty, and programs then cannot find localhost. */
static void fill_hosts(void) {
    struct stat info;
    if (stat("/etc/hosts", &info) == 0 && info.st_size)
        return;
    scoped_fd int fd = open("/etc/hosts", O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC, 0644);
    if (fd >= 0)
        io_write_all(fd, HOSTS, strlen(HOSTS));
}

static int find_user(const struct sandbox *sandbox, const char *text, const char *field, struct user *user,
                     struct failure *failure) {
    struct error err;
    sandbox_act_as(sandbox, &root_user);
    int found = user_find(user, text, &err);
    if (found == 0 && sandbox->config->attach_uid && user->uid == sandbox->config->attach_uid)
        found = error_set(&err, ERROR_INVALID, "user %u is reserved for the worker's connection", user->uid);
    if (found == 0 && user_act_as(user) < 0)
        found = error_errno(&err, "cannot become user %u and group %u in this sandbox", user->uid, user->gid);
    sandbox_act_as_own_user(sandbox);
    return found < 0 ? failure_set(failure, "rejected", "InvalidJob", "%s: %s", field, err.message) : 0;
}

static int open_writable(struct sandbox *sandbox, struct error *err) {
    const struct config *config = sandbox->config;
    if (geteuid() != 0)
        return error_set(err, ERROR_SYSTEM, "--writable needs root");
    /* With CAP_KILL and nothing else in its way, root could kill the relay. */
    sandbox->may_signal_others = !config->attach_uid || root_confine_signals();
    tzset(); /* Or the first gmtime_r() would open /etc/localtime, which code may have made a FIFO by then. */
    image_open("/", config->no_redirect_dir);
    fill_hosts();
    struct user user;
    if (find_user(sandbox, config->user ? config->user : "0", "the image's USER", &user, &sandbox->unusable) == 0)
        sandbox->user = user;
    make_users_folder(sandbox, config->state);
    sandbox->workspace.fd = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC); /* Until the hello names the workdir. */
    sandbox->workdir = sandbox->workspace;
    return sandbox->workspace.fd < 0 ? error_errno(err, "open /") : 0;
}

int sandbox_open(struct sandbox *sandbox, const struct config *config, struct error *err) {
    *sandbox = (struct sandbox){.config = config,
                                .writable = config->writable,
                                .image_id = config->image_id,
                                .workspace = {.path = config->workspace},
                                .oom_fd = open_counter(config->oom_fd, "/sys/fs/cgroup/memory.events",
                                                       "/sys/fs/cgroup/memory/memory.oom_control"),
                                .load_fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC)};
    umask(022);
    if ((config->writable ? open_writable : open_read_only)(sandbox, err) < 0)
        return -1;
    /* Kernels may run as the guest's user, and could otherwise trace the guest or borrow its descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return error_errno(err, "prctl");
    return 0;
}

int sandbox_find_named_user(const struct sandbox *sandbox, const char *name, const char *field, struct user *user,
                            struct failure *failure) {
    if (!sandbox->writable)
        return failure_set(failure, "rejected", "InvalidJob", "%s: needs sandbox.writable", field);
    return find_user(sandbox, name, field, user, failure);
}

int sandbox_find_user(const struct sandbox *sandbox, const char *run_as, struct user *user, struct failure *failure) {
    if (run_as)
        return sandbox_find_named_user(sandbox, run_as, "run_as", user, failure);
    *user = sandbox->user;
    return 0;
}

void sandbox_act_as(const struct sandbox *sandbox, const struct user *user) {
    if (sandbox->writable)
        user_act_as(user); /* Cannot fail: find_user() has already switched to this user. */
}

void sandbox_act_as_own_user(const struct sandbox *sandbox) {
    sandbox_act_as(sandbox, &sandbox->user);
}

static bool is_open_as(const char *path, int fd) {
    struct stat named, opened;
    return stat(path, &named) == 0 && fstat(fd, &opened) == 0 && named.st_ino == opened.st_ino &&
           named.st_dev == opened.st_dev && opened.st_nlink;
}

int sandbox_restore_workdir(struct sandbox *sandbox, struct failure *failure) {
    const struct workspace *workdir = &sandbox->workdir;
    if (*sandbox->unusable.status) {
        *failure = sandbox->unusable;
        return -1;
    }
    if ((!sandbox->writable && workdir->fd == sandbox->workspace.fd) || is_open_as(workdir->path, workdir->fd))
        return 0;
    make_users_folder(sandbox, workdir->path);
    int why_not_made = errno;
    sandbox_act_as(sandbox,
                   &root_user); /* As `docker run` does, it starts even in a folder that is closed to the user. */
    scoped_fd int fd = open(workdir->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int problem = fd < 0 || fchdir(fd) < 0 || dup3(fd, workdir->fd, O_CLOEXEC) < 0 ? errno : 0;
    sandbox_act_as_own_user(sandbox);
    if (problem)
        return failure_set(failure, "rejected", "InvalidPath", "workdir '%.300s' cannot be made or entered: %s",
                           workdir->path, strerror(problem == ENOENT ? why_not_made : problem));
    if (sandbox->changes)
        changes_close(sandbox->changes);
    sandbox->changes = changes_open(workdir, true);
    return 0;
}

static void open_workdir(struct sandbox *sandbox) {
    const char *path = value_get_text(sandbox->options, "workdir");
    if (path && sandbox->writable)
        sandbox->workspace.path = sandbox->workdir.path = path;
    else if (path && strcmp(path, sandbox->workspace.path) != 0)
        sandbox->workdir = (struct workspace){.path = path, .fd = fcntl(sandbox->workspace.fd, F_DUPFD_CLOEXEC, 0)};
    sandbox_restore_workdir(sandbox, &(struct failure){0}); /* Each job reports a failure. */
    if (!sandbox->changes)
        sandbox->changes = changes_open(&sandbox->workdir, true);
}

/* Code may have removed the state folder, or put something else in its place. */
char *sandbox_folder(const struct sandbox *sandbox, const char *name) {
    const char *state = sandbox->config->state;
    char *path = text_format("%s/%s", state, name);
    struct stat info;
    if (mkdir(path, 0755) == 0 || (errno == EEXIST && stat(path, &info) == 0 && S_ISDIR(info.st_mode)))
        return path;
    for (const char *end = path + strlen(state); end; end = *end ? strchrnul(end + 1, '/') : NULL) {
        scoped_text char *folder = memory_copy(path, (size_t)(end - path));
        if (stat(folder, &info) < 0 || !S_ISDIR(info.st_mode)) {
            unlink(folder);
            make_users_folder(sandbox, folder);
        }
    }
    return path;
}

/* The session's `run_as` replaces the image's user, so an earlier failure to find the image's user no longer counts. */
static void take_sessions_user(struct sandbox *sandbox, const char *name) {
    struct error err;
    struct user user;
    sandbox->unusable = (struct failure){0};
    sandbox_act_as(sandbox, &root_user);
    if (account_add(name, (uid_t)sandbox->config->attach_uid, &err) < 0) {
        failure_set(&sandbox->unusable, "rejected", "InvalidJob", "sandbox.run_as: %s", err.message);
    } else if (find_user(sandbox, name, "sandbox.run_as", &user, &sandbox->unusable) == 0) {
        sandbox->user = user;
        make_users_folder(sandbox, user.home);
        sandbox_act_as(sandbox, &root_user);
        if (lchown(sandbox->config->state, user.uid, user.gid) < 0)
            failure_from_errno(&sandbox->unusable, sandbox->config->state);
    }
    sandbox_act_as_own_user(sandbox);
}

void sandbox_take_options(struct sandbox *sandbox, const json_t *hello) {
    json_t *options = value_get(hello, "options");
    sandbox->options = json_is_object(options) ? json_incref(options) : must(json_object());
    if (sandbox->config->memory_mb)
        json_object_set_new(sandbox->options, "memory_mb", json_integer(sandbox->config->memory_mb));
    if (sandbox->config->cpus)
        json_object_set_new(sandbox->options, "cpus", json_integer(sandbox->config->cpus));
    sandbox->preload = json_incref(value_get(hello, "preload"));
    if (sandbox->config->bwrap) /* Before the session's PATH applies. */
        sandbox->bwrap = spawn_find("bwrap", NULL);
    if (sandbox->writable && value_get_text(sandbox->options, "run_as"))
        take_sessions_user(sandbox, value_get_text(sandbox->options, "run_as"));
    open_workdir(sandbox);
    environment_set_up(sandbox);
    if (sandbox->writable)
        disk_open(value_get_int(sandbox->options, "disk_mb", 0) * (int64_t)MIB);
    const struct config *config = sandbox->config;
    if (config->own_tmp && (!config->rlimits || sandbox->oom_fd >= 0)) /* An rlimit does not count files. */
        headroom_open(sandbox_memory_mb(sandbox) << 20, sandbox->user.uid);
    if (platform_is_gvisor())
        limiter_open(sandbox_memory_mb(sandbox) << 20, config->max_processes);
}

/* A whole machine's /tmp also holds its services' files, which stay. */
static int remove_own_files(const char *path, uid_t uid) {
    DIR *folder = opendir(path);
    if (!folder)
        return 0;
    int saved_errno = 0;
    struct stat info;
    for (const struct dirent *entry; !saved_errno && (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            fstatat(dirfd(folder), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) == 0 && info.st_uid == uid &&
            tree_remove(dirfd(folder), entry->d_name) < 0)
            saved_errno = errno;
    closedir(folder);
    errno = saved_errno;
    return saved_errno ? -1 : 0;
}

int sandbox_empty(struct sandbox *sandbox, struct failure *failure) {
    static const char *const folders[] = {"bin", "home", "packages", "wheels"}, *const temporary[] = {"/tmp",
                                                                                                      "/dev/shm"};
    if (sandbox->writable)
        return 0; /* The worker has made a new sandbox for this job. */
    for (size_t i = 0; sandbox->config->own_tmp && i < COUNT_OF(temporary); i++) {
        chmod(temporary[i], 01777); /* Code that owns the folder may have locked it. */
        if (remove_own_files(temporary[i], sandbox->user.uid) < 0)
            return failure_from_errno(failure, temporary[i]);
    }
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        scoped_text char *path = sandbox_folder(sandbox, folders[i]);
        if (tree_remove(AT_FDCWD, path) < 0 && errno != ENOENT)
            return failure_from_errno(failure, path);
    }
    environment_make_files(sandbox);
    link_alias(sandbox->config);
    fchmod(sandbox->workspace.fd, 0755);
    if (tree_empty(sandbox->workspace.fd) < 0)
        return failure_from_errno(failure, sandbox->workspace.path);
    sandbox_restore_workdir(sandbox, &(struct failure){0}); /* The next job reports a failure. */
    return 0;
}

int64_t sandbox_memory_mb(const struct sandbox *sandbox) {
    int64_t memory_mb = value_get_int(sandbox->options, "memory_mb", 0);
    return memory_mb > 0 && memory_mb <= INT32_MAX ? memory_mb : DEFAULT_MEMORY_MB;
}

int64_t sandbox_oom_kills(const struct sandbox *sandbox) {
    return io_read_number(sandbox->oom_fd, "oom_kill ") + limiter_oom_kills();
}
