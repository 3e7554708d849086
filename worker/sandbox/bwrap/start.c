#include "worker/sandbox/bwrap/start.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/bwrap/root.h"
#include "worker/sandbox/bwrap/templates.h"
#include "worker/sandbox/local/changes.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/local/root_directory.h"
#include "worker/sandbox/local/seccomp_filter.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/run_dir.h"
#include "worker/sandbox/writable.h"

#define START_TIMEOUT_MS 20000
#define REPORT_MAX_BYTES 4096
#define EXIT_NO_GUEST 3

static void pass_standard(struct launch *launch, int stderr_fd) {
    launch_pass(launch, open("/dev/null", O_RDONLY | O_CLOEXEC));
    launch_pass(launch, open("/dev/null", O_WRONLY | O_CLOEXEC));
    launch_pass(launch, stderr_fd);
}

void bwrap_begin(struct launch *launch, const struct local_machine *machine, const struct local_plan *plan,
                 int stderr_fd) {
    pass_standard(launch, stderr_fd);
    launch_add(launch, machine->program, "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox", "--cap-drop", "ALL",
               "--setenv", "PATH", SYSTEM_PATH, plan->quota.network ? NULL : "--unshare-net", NULL);
    if (plan->writable) { /* Bubblewrap starts as root of the overlay's user namespace. */
        for (const char *const *capability = writable_capabilities; *capability; capability++)
            launch_add(launch, "--cap-add", *capability, NULL);
    } else {
        scoped_text char *user = text_format("%d", SANDBOX_UID);
        launch_add(launch, "--unshare-user", "--uid", user, "--gid", user, NULL);
    }
}

/* Takes stderr_fd. What is added afterwards is Bubblewrap's last options, and then the command. */
static int begin(struct launch *launch, const struct local_machine *machine, const struct local_plan *plan,
                 int stderr_fd, struct error *err) {
    bwrap_begin(launch, machine, plan, stderr_fd);
    launch_add(launch, "--unshare-pid", "--unshare-cgroup-try", "--as-pid-1", "--new-session", "--seccomp", NULL);
    launch_addf(launch, "%d", launch_pass(launch, small_file_in_memory(machine->filter.data, machine->filter.len)));
    if (plan->ephemeral)
        launch_add(launch, "--die-with-parent", NULL);
    launch->variable = plan->proof;
    return plan->writable ? bwrap_root_add_writable(launch, plan, err)
                          : bwrap_root_add(launch, plan->image, &plan->quota, err);
}

/* Reads a pipe to its end, or to the byte `last`. False if the writer keeps us waiting. */
static bool read_report(int fd, char last, struct buffer *report) {
    buffer_append(report, "", 0);
    while (report->len < REPORT_MAX_BYTES && !(last && strchr(report->data, last))) {
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, START_TIMEOUT_MS) == 0)
            return false;
        ssize_t count = read(fd, buffer_reserve(report, REPORT_MAX_BYTES), REPORT_MAX_BYTES);
        if (count < 0 && errno == EAGAIN)
            continue;
        if (count <= 0)
            break;
        buffer_commit(report, (size_t)count);
    }
    return true;
}

static int open_pipe(int *write_fd, struct error *err) {
    int fds[2];
    if (pipe2(fds, O_CLOEXEC | O_NONBLOCK) < 0)
        return error_errno(err, "make a pipe");
    *write_fd = fds[1];
    return fds[0];
}

/* Runs the guest's `attach` in a trial sandbox. If that exits because no guest listens, all of the set-up has
 * worked. */
static int try_out(const struct local_machine *machine, struct local_plan plan, struct error *err) {
    plan.quota.disk_bytes = MIB;
    plan.ephemeral = true;
    __attribute__((cleanup(launch_free))) struct launch launch = {0};
    int stderr_fd = -1, status = 0;
    scoped_fd int report_fd = open_pipe(&stderr_fd, err);
    if (report_fd < 0 || begin(&launch, machine, &plan, stderr_fd, err) < 0)
        return -1;
    launch_add(&launch, SANDBOX_GUEST_PATH, "attach", "--socket", "none", "--wait-ms", "0", NULL);
    pid_t child = launch_start(&launch, err);
    if (child < 0)
        return -1;
    scoped_buffer struct buffer report = {0};
    bool answered = read_report(report_fd, '\0', &report);
    if (!answered)
        kill(child, SIGKILL);
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    if (!answered)
        return error_set(err, ERROR_TRANSIENT, "%s hangs", machine->program);
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NO_GUEST)
        return 0;
    return error_set(err, ERROR_INVALID,
                     "cannot make a sandbox here (it takes Bubblewrap 0.8 or later, and user namespaces for users "
                     "other than root): %.*s",
                     (int)strcspn(report.data, "\n"), report.data);
}

int bwrap_machine_find(struct local_machine *machine, const char *image, struct error *err) {
    if (!local_machine_find(machine, "bwrap"))
        return error_set(err, ERROR_INVALID, "there is no bwrap on PATH: install the bubblewrap package");
    machine->tightest = machine_limits_tightest(PROC_FOLDER, machine->cgroups.folders[CONTROLLER_PIDS]);
    if (seccomp_filter_compile(&machine->filter, err) < 0)
        return -1;
    return try_out(machine, (struct local_plan){.image = (char *)image}, err);
}

int bwrap_try_writable(const struct local_machine *machine, const char *image, const char *changes_dir,
                       struct error *err) {
    char id[sizeof "trial-" + 20] = "trial-";
    random_hex(id + strlen(id), 20);
    struct local_plan plan = {.id = id, .image = (char *)image, .changes_dir = changes_dir, .writable = true};
    int outcome = try_out(machine, plan, err);
    changes_folder_remove(changes_dir, id, &(struct error){0});
    return outcome;
}

static void add_descriptor(struct launch *launch, const char *option, int fd) {
    if (fd < 0)
        return;
    launch_add(launch, option, NULL);
    launch_addf(launch, "%d", launch_pass(launch, fcntl(fd, F_DUPFD_CLOEXEC, 0)));
}

static void add_guest(struct launch *launch, const struct local_plan *plan, const struct cgroup_parent *parent,
                      int listener) {
    launch_add(launch, SANDBOX_GUEST_PATH, "serve", NULL);
    char id[65] = "";
    if (plan->writable)
        root_directory_identify(plan->image, id);
    scoped_json json_t *mode =
        plan->writable ? writable_guest_arguments(&(struct image_defaults){.id = id}) : value_pack("[s]", "--own-tmp");
    for (size_t i = 0; i < json_array_size(mode); i++)
        launch_add(launch, json_string_value(json_array_get(mode, i)), NULL);
    if (plan->writable) /* The sandbox has no /sys, in which the guest would look that up. */
        launch_add(launch, "--no-redirect-dir", NULL);
    add_descriptor(launch, "--listen-fd", listener);
    add_descriptor(launch, "--oom-fd", launch->cgroup->oom_fd);
    if (!parent->folders[CONTROLLER_MEMORY] || !parent->folders[CONTROLLER_PIDS])
        launch_add(launch, "--rlimits", NULL);
}

static int keep_pid(const struct local_plan *plan, pid_t pid, struct error *err) {
    if (run_folder_set_pid(plan->folder, pid, err) == 0)
        return 0;
    kill(pid, SIGKILL);
    return -1;
}

/* Bubblewrap reports the sandbox's first process as soon as there is one. */
static int record_pid(const struct local_plan *plan, int report_fd, struct error *err) {
    scoped_buffer struct buffer report = {0};
    if (!read_report(report_fd, '}', &report))
        return error_set(err, ERROR_TRANSIENT, "Bubblewrap did not start in %d s", START_TIMEOUT_MS / 1000);
    scoped_json json_t *info = json_loads(report.data, JSON_DISABLE_EOF_CHECK, NULL);
    pid_t pid = (pid_t)value_get_int(info, "child-pid", 0);
    if (pid <= 1) {
        scoped_text char *log = small_file_read(plan->folder, "log");
        return error_set(err, ERROR_SYSTEM, "Bubblewrap did not start: %s", log && *log ? log : "it gave no reason");
    }
    return keep_pid(plan, pid, err);
}

static int start_anew(const struct local_machine *machine, const struct local_plan *plan, const struct cgroup *cgroup,
                      int listener, pid_t *child, struct error *err) {
    __attribute__((cleanup(launch_free))) struct launch launch = {.cgroup = cgroup};
    int log_fd = run_folder_open_log(plan->folder, err), info_fd = -1;
    if (log_fd < 0 || begin(&launch, machine, plan, log_fd, err) < 0)
        return -1;
    scoped_fd int report_fd = open_pipe(&info_fd, err);
    if (report_fd < 0)
        return -1;
    add_descriptor(&launch, "--info-fd", info_fd);
    close(info_fd);
    add_guest(&launch, plan, &machine->cgroups, listener);
    if ((*child = launch_start(&launch, err)) < 0)
        return -1;
    if (record_pid(plan, report_fd, err) == 0)
        return 0;
    kill(*child, SIGKILL);
    return -1;
}

static pid_t start_as_fork(const struct local_machine *machine, const struct local_plan *plan,
                           struct templates *templates, const struct cgroup *cgroup, int listener, pid_t *child) {
    __attribute__((cleanup(launch_free))) struct launch guest = {.cgroup = cgroup};
    pass_standard(&guest, run_folder_open_log(plan->folder, &(struct error){0}));
    add_guest(&guest, plan, &machine->cgroups, listener);
    return templates_fork(templates, machine, plan, &guest, child);
}

int bwrap_start(const struct local_machine *machine, const struct local_plan *plan, struct templates *templates,
                pid_t children[2], struct error *err) {
    const struct cgroup_parent *parent = &machine->cgroups;
    scoped_text char *cgroups = cgroup_folders(parent, plan->id);
    scoped_fd int listener = run_folder_make(plan->folder, plan->fleet, plan->namespace, cgroups, err);
    if (listener < 0)
        return -1;
    __attribute__((cleanup(cgroup_close))) struct cgroup cgroup;
    if (cgroup_make(&cgroup, parent, plan->id, &plan->quota, err) < 0)
        return -1;
    pid_t pid = templates ? start_as_fork(machine, plan, templates, &cgroup, listener, &children[0]) : -1;
    return pid > 0 ? keep_pid(plan, pid, err) : start_anew(machine, plan, &cgroup, listener, &children[1], err);
}
