#include "worker/sandbox/run_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/local/cgroup.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/out_of_memory.h"

#define LABELS_FORMAT "1 %s %s"
#define DEATH_TIMEOUT_MS 20000
#define DEATH_WAIT_MS 100
#define DEATH_POLL_MAX_US 20000
#define STALE_AFTER_S 120 /* Longer than making a sandbox can take. */
#define OPEN_FOLDERS 8
#define STAT_FIELDS_FROM_STATE_TO_START 19

char *run_dir_prepare(const char *run_dir, struct error *err) {
    struct stat entry, folder, pid_namespace = {0};
    if (files_make_folder(run_dir, 0700, err) < 0)
        return NULL;
    scoped_text char *path = realpath(run_dir, NULL);
    if (!path || lstat(run_dir, &entry) < 0 || stat(path, &folder) < 0) {
        error_errno(err, "%s", run_dir);
        return NULL;
    }
    if (!S_ISDIR(folder.st_mode) || folder.st_uid != geteuid() || folder.st_mode & (S_IWGRP | S_IWOTH) ||
        (entry.st_uid != geteuid() && entry.st_uid != 0)) {
        error_set(err, ERROR_INVALID, "%s must be a directory that only this user can write to", run_dir);
        return NULL;
    }
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    stat("/proc/self/ns/pid", &pid_namespace); /* Workers share sandboxes by pid, so they must share a PID namespace. */
    scoped_text char *machine = small_file_read("/etc", "machine-id");
    return text_format("%s %s %llu %s", machine ? machine : "", host, (unsigned long long)pid_namespace.st_ino, path);
}

/* A socket's path ends at 108 bytes, so the folder is named through a descriptor. */
static int open_socket(const char *folder, int type, bool binding) {
    scoped_fd int folder_fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder_fd < 0)
        return -1;
    scoped_fd int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder_fd);
    if (!binding)
        return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -1 : take_fd(&fd);
    unlink(address.sun_path);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || (type == SOCK_STREAM && listen(fd, 64) < 0))
        return -1;
    return take_fd(&fd);
}

int run_folder_bind(const char *folder, int type, struct error *err) {
    int fd = open_socket(folder, type, true);
    return fd < 0 ? error_errno(err, "make a socket in %s", folder) : fd;
}

int run_folder_make(const char *folder, const char *fleet, const char *namespace, const char *cgroups,
                    struct error *err) {
    if (files_make_folder(folder, 0700, err) < 0)
        return -1;
    int fd = -1;
    if (!small_file_write(folder, "labels", LABELS_FORMAT "\n", fleet, namespace) ||
        !small_file_write(folder, "cgroups", "%s", cgroups) || (fd = open_socket(folder, SOCK_STREAM, true)) < 0)
        return error_errno(err, "fill %s", folder);
    return fd;
}

int run_folder_open_log(const char *folder, struct error *err) {
    int fd = small_file_open(folder, "log", O_WRONLY | O_CREAT | O_APPEND);
    return fd < 0 ? error_errno(err, "open a log in %s", folder) : fd;
}

static char *boot_id;

static void read_boot_id(void) {
    boot_id = small_file_read("/proc/sys/kernel/random", "boot_id");
}

/* Text that no other process will ever have, to be freed; or NULL if it has ended. */
static char *identify(pid_t pid) {
    scoped_text char *folder = text_format("/proc/%d", pid);
    scoped_text char *status = small_file_read(folder, "stat");
    const char *field = status ? strrchr(status, ')') : NULL;
    if (!field || !field[1] || strchr("ZX", field[2]))
        return NULL;
    for (int i = 0; field && i <= STAT_FIELDS_FROM_STATE_TO_START; i++)
        field = strchr(field + 1, ' ');
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_boot_id);
    return field ? text_format("%d %llu %s", pid, strtoull(field, NULL, 10), boot_id ? boot_id : "-") : NULL;
}

int run_folder_set_pid(const char *folder, pid_t pid, struct error *err) {
    scoped_text char *identity = identify(pid);
    if (identity && !small_file_write(folder, "pid", "%s\n", identity))
        return error_errno(err, "write %s/pid", folder);
    return 0;
}

int run_folder_dial(const char *folder, struct error *err) {
    int fd = open_socket(folder, SOCK_STREAM, false);
    if (fd < 0 && errno == EPROTOTYPE)
        fd = open_socket(folder, SOCK_DGRAM, false);
    if (fd >= 0)
        return fd;
    if (errno != ECONNREFUSED && errno != ENOENT)
        return error_set(err, ERROR_TRANSIENT, "connect to the sandbox: %s", strerror(errno));
    scoped_text char *log = small_file_read(folder, "log");
    return error_set(err, ERROR_GONE, "the sandbox has exited%s%s", log && *log ? ": " : "", log ? log : "");
}

static int64_t count_oom_kills(const char *folder) {
    scoped_text char *cgroups = small_file_read(folder, "cgroups");
    return cgroups ? cgroup_oom_kills(cgroups) : 0;
}

void run_folder_note_oom_kills(const char *folder) {
    int64_t kills = count_oom_kills(folder);
    if (kills)
        small_file_write(folder, "oom_kills", "%lld\n", (long long)kills);
}

/* Whether there have been kills since run_folder_note_oom_kills() last ran. */
static bool has_new_oom_kills(const char *folder) {
    scoped_text char *noted = small_file_read(folder, "oom_kills");
    return count_oom_kills(folder) > (noted ? strtoll(noted, NULL, 10) : 0);
}

/* The first process of a PID namespace ends only after all the others. */
static bool kill_first_process(const char *identity) {
    pid_t pid = identity ? (pid_t)strtol(identity, NULL, 10) : 0;
    scoped_text char *current = pid > 1 ? identify(pid) : NULL;
    if (!current || strcmp(current, identity) != 0)
        return true;
    /* Without a pidfd we cannot wait, so we return false and the caller tries again. */
    scoped_fd int ending = (int)syscall(SYS_pidfd_open, pid, 0);
    kill(pid, SIGKILL);
    return ending >= 0 && poll(&(struct pollfd){.fd = ending, .events = POLLIN}, 1, DEATH_WAIT_MS) > 0;
}

/* The labels go last, so that a folder which is half removed is still listed. */
static int remove_unless_labels(const char *path, const struct stat *status, int kind, struct FTW *place) {
    if (place->level > 1 || (place->level == 1 && strcmp(path + place->base, "labels") != 0))
        (void)remove(path);
    return 0;
}

int run_folder_destroy(const char *folder, struct error *err) {
    scoped_text char *identity = small_file_read(folder, "pid");
    if (!identity && errno != ENOENT)
        return error_errno(err, "read %s/pid", folder);
    scoped_text char *cgroups = small_file_read(folder, "cgroups");
    int64_t deadline_ms = clock_steady_ms() + DEATH_TIMEOUT_MS;
    for (useconds_t pause_us = 500; !kill_first_process(identity) || (cgroups && !cgroup_remove(cgroups));) {
        if (clock_steady_ms() > deadline_ms)
            return error_set(err, ERROR_TRANSIENT, "the sandbox's processes have not ended yet");
        usleep(pause_us);
        pause_us += pause_us < DEATH_POLL_MAX_US ? pause_us / 4 : 0;
    }
    nftw(folder, remove_unless_labels, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    scoped_text char *labels = text_format("%s/labels", folder);
    unlink(labels);
    return rmdir(folder) < 0 && errno != ENOENT ? error_errno(err, "remove %s", folder) : 0;
}

static void clear_if_stale(const char *folder) {
    struct stat status;
    struct error err;
    if (stat(folder, &status) < 0 || clock_wall_ms() / 1000 - status.st_mtime < STALE_AFTER_S)
        return;
    scoped_fd int fd = run_folder_dial(folder, &err);
    if (fd < 0 && err.kind == ERROR_GONE)
        run_folder_destroy(folder, &err);
}

void run_dir_list(const char *run_dir, const char *fleet, const char *namespace, struct text_list *ids) {
    scoped_text char *wanted = text_format(LABELS_FORMAT, fleet, namespace);
    scoped_folder DIR *entries = opendir(run_dir);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        scoped_text char *folder = text_format("%s/%s", run_dir, entry->d_name);
        scoped_text char *labels = backend_id_is_valid(entry->d_name) ? small_file_read(folder, "labels") : NULL;
        if (labels && strcmp(labels, wanted) == 0)
            text_list_add(ids, entry->d_name, strlen(entry->d_name));
        else if (labels && strncmp(labels, "1 ", 2) == 0)
            clear_if_stale(folder);
    }
}

void run_folder_explain_end(const char *folder, struct error *err) {
    int fd = run_folder_dial(folder, err);
    close_fd(&fd);
    if (err->kind == ERROR_GONE && has_new_oom_kills(folder))
        sandbox_set_out_of_memory(err);
}
