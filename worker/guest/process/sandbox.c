#include "worker/guest/process/sandbox.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/spawn.h"

#define DEFAULT_MEMORY_MB 1024

static void make_folders(const char *path) {
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        scoped_text char *outer = memory_copy(path, (size_t)(slash - path));
        mkdir(outer, 0755);
    }
    mkdir(path, 0755);
}

static int open_counter(int64_t given, const char *v2_path, const char *v1_path) {
    int fd = given >= 0 ? (int)given : open(v2_path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 ? fd : open(v1_path, O_RDONLY | O_CLOEXEC);
}

/* The guest stays root for signals, but touches files only as the user. */
static int act_as_user(const struct config *config, struct error *err) {
    if (lchown(config->workspace, config->uid, config->gid) < 0 || lchown(config->state, config->uid, config->gid) < 0)
        return error_errno(err, "give the workspace and the state folder to %s", config->user);
    setgroups(0, NULL);
    setfsgid(config->gid);
    setfsuid(config->uid);
    if ((uid_t)setfsuid(config->uid) != config->uid)
        return error_set(err, ERROR_SYSTEM, "--user needs root");
    return 0;
}

int sandbox_open(struct sandbox *sandbox, const struct config *config, struct error *err) {
    *sandbox = (struct sandbox){.config = config,
                                .workspace = {.path = config->workspace},
                                .oom_fd = open_counter(config->oom_fd, "/sys/fs/cgroup/memory.events",
                                                       "/sys/fs/cgroup/memory/memory.oom_control"),
                                .peak_fd = open_counter(config->peak_fd, "/sys/fs/cgroup/memory.peak",
                                                        "/sys/fs/cgroup/memory/memory.max_usage_in_bytes"),
                                .load_fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC)};
    if (getpid() != 1 && config->peak_fd < 0)
        close_fd(&sandbox->peak_fd); /* It is the whole machine's. */
    umask(022);
    make_folders(config->workspace);
    make_folders(config->state);
    if (config->user && act_as_user(config, err) < 0)
        return -1;
    sandbox->workspace.fd = open(config->workspace, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (sandbox->workspace.fd < 0 || fchdir(sandbox->workspace.fd) < 0)
        return error_errno(err, "open the workspace %s", config->workspace);
    if (faccessat(AT_FDCWD, config->state, W_OK, AT_EACCESS) < 0)
        return error_errno(err, "write to the state folder %s", config->state);
    /* Kernels may share its user, and could otherwise trace it or borrow its descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return error_errno(err, "prctl");
    sandbox->changes = changes_open(&sandbox->workspace, true);
    return 0;
}

char *sandbox_folder(const struct sandbox *sandbox, const char *name) {
    char *path = text_format("%s/%s", sandbox->config->state, name);
    if (mkdir(path, 0755) < 0 && errno == ENOENT)
        make_folders(path);
    return path;
}

/* Code often runs `python`, which Debian and its kin do not have. */
static void link_python(const struct sandbox *sandbox) {
    scoped_text char *python = spawn_find("python3", NULL);
    scoped_text char *folder = sandbox_folder(sandbox, "bin");
    scoped_text char *link = text_format("%s/python", folder);
    if (python && symlink(python, link) < 0)
        return; /* It is there already, or code does without. */
}

/* For the programs that code starts. Scripts come last, so that code cannot replace what the guest itself runs. */
static void expose_packages(const struct sandbox *sandbox) {
    const char *state = sandbox->config->state, *theirs = getenv("PYTHONPATH");
    bool has_theirs = theirs && *theirs;
    scoped_text char *modules = text_format("%s/packages%s%s", state, has_theirs ? ":" : "", has_theirs ? theirs : "");
    scoped_text char *programs = text_format("%s:%s/bin:%s/packages/bin", getenv("PATH"), state, state);
    setenv("PYTHONPATH", modules, true);
    setenv("PATH", programs, true);
}

void sandbox_take_options(struct sandbox *sandbox, const json_t *hello) {
    static const char *const pools[] = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS",
                                        "NUMEXPR_NUM_THREADS"};
    json_t *options = value_get(hello, "options");
    sandbox->options = json_is_object(options) ? json_incref(options) : must(json_object());
    if (sandbox->config->memory_mb)
        json_object_set_new(sandbox->options, "memory_mb", json_integer(sandbox->config->memory_mb));
    if (sandbox->config->cpus)
        json_object_set_new(sandbox->options, "cpus", json_integer(sandbox->config->cpus));
    sandbox->preload = json_incref(value_get(hello, "preload"));
    double cpus = json_number_value(value_get(sandbox->options, "cpus"));
    scoped_text char *threads = text_format("%d", cpus > 1 && cpus < 4096 ? (int)(cpus + 0.999999) : 1);
    for (size_t i = 0; i < COUNT_OF(pools); i++)
        setenv(pools[i], threads, true);
    scoped_text char *home = sandbox_folder(sandbox, "home");
    setenv("HOME", home, true);
    setenv("PWD", sandbox->workspace.path, true);
    setenv("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", false);
    setenv("LANG", "C.UTF-8", false);
    setenv("MPLBACKEND", "Agg", false);
    expose_packages(sandbox);
    link_python(sandbox);
    const struct config *config = sandbox->config;
    if (config->own_tmp && (!config->rlimits || sandbox->oom_fd >= 0)) /* An rlimit does not count files. */
        headroom_open(sandbox_memory_mb(sandbox) << 20, config->user ? config->uid : geteuid());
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

int sandbox_empty(const struct sandbox *sandbox, struct failure *failure) {
    static const char *const folders[] = {"bin", "home", "packages", "wheels"}, *const temporary[] = {"/tmp",
                                                                                                      "/dev/shm"};
    for (size_t i = 0; sandbox->config->own_tmp && i < COUNT_OF(temporary); i++) {
        chmod(temporary[i], 01777); /* Code that owns the folder may have locked it. */
        if (remove_own_files(temporary[i], sandbox->config->user ? sandbox->config->uid : geteuid()) < 0)
            return failure_from_errno(failure, temporary[i]);
    }
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        scoped_text char *path = sandbox_folder(sandbox, folders[i]);
        if (tree_remove(AT_FDCWD, path) < 0 && errno != ENOENT)
            return failure_from_errno(failure, path);
    }
    free(sandbox_folder(sandbox, "home"));
    link_python(sandbox);
    fchmod(sandbox->workspace.fd, 0755);
    return tree_empty(sandbox->workspace.fd) < 0 ? failure_from_errno(failure, sandbox->workspace.path) : 0;
}

int64_t sandbox_memory_mb(const struct sandbox *sandbox) {
    int64_t memory_mb = value_get_int(sandbox->options, "memory_mb", 0);
    return memory_mb > 0 && memory_mb <= INT32_MAX ? memory_mb : DEFAULT_MEMORY_MB;
}

int64_t sandbox_oom_kills(const struct sandbox *sandbox) {
    return io_read_number(sandbox->oom_fd, "oom_kill ");
}

int64_t sandbox_peak_bytes(const struct sandbox *sandbox) {
    return io_read_number(sandbox->peak_fd, "");
}
