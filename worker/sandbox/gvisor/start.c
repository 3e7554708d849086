#include "worker/sandbox/gvisor/start.h"

#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/gvisor/bundle.h"
#include "worker/sandbox/gvisor/inbox.h"
#include "worker/sandbox/gvisor/processors.h"
#include "worker/sandbox/gvisor/runsc.h"
#include "worker/sandbox/gvisor/snapshots.h"
#include "worker/sandbox/gvisor_guest.h"
#include "worker/sandbox/local/changes.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/run_dir.h"

#define START_TIMEOUT_MS 50000
#define PID_FILE "state/pid"

int gvisor_machine_find(struct local_machine *machine, const char *run_dir, struct error *err) {
    if (!local_machine_find(machine, "runsc"))
        return error_set(err, ERROR_INVALID, "there is no runsc on PATH: install gVisor");
    if (geteuid() != 0)
        return error_set(err, ERROR_INVALID, "only a worker that runs as root can start gVisor sandboxes");
    if (runsc_find_version(machine, err) < 0)
        return -1;
    size_t guest_len;
    const char *guest = backend_guest(&guest_len);
    if (!(machine->guest = small_file_by_digest(run_dir, guest, guest_len)))
        return error_errno(err, "write the guest to %s", run_dir);
    return 0;
}

/* Takes inbox_fd. A writable root keeps its changes in a file without a name, which goes with the sandbox. */
static int begin(struct launch *launch, const struct local_machine *machine, const struct local_plan *plan,
                 int inbox_fd, struct error *err) {
    runsc_begin(launch, machine, plan->folder, inbox_fd);
    launch->layers = BUNDLE_LAYERS;
    launch_add(launch, plan->quota.network ? "--network=host" : "--network=none", NULL);
    if (!plan->writable) {
        launch_add(launch, "--overlay2=none", NULL);
        return 0;
    }
    if (changes_dir_prepare(plan->changes_dir, err) < 0)
        return error_wrap(err, "sandbox.writable");
    scoped_text char *link = text_format("%s/changes", plan->folder), *target = realpath(plan->changes_dir, NULL);
    if (!target || symlink(target, link) < 0)
        return error_errno(err, "link to %s", plan->changes_dir);
    launch_add(launch, "--overlay2=root:dir=/proc/self/cwd/changes", NULL); /* runsc would split a path at a colon. */
    return 0;
}

static int record_pid(const struct local_plan *plan, struct error *err) {
    scoped_text char *text = small_file_read(plan->folder, PID_FILE);
    long pid = text ? strtol(text, NULL, 10) : 0;
    if (pid <= 1)
        return error_set(err, ERROR_SYSTEM, "runsc did not name the sandbox's process");
    return run_folder_set_pid(plan->folder, (pid_t)pid, err);
}

/* The new identity is the first message in the inbox, so the guest never answers a worker under the old one. */
static int restore(struct launch *launch, const struct local_plan *plan, struct error *err) {
    scoped_json json_t *renewal = gvisor_snapshot_renewal(plan);
    scoped_fd int answer_fd = inbox_send(plan->folder, renewal, true, err);
    launch_add(launch, "restore", "--detach", "--image-path=" SNAPSHOT_FOLDER, "--pid-file=" PID_FILE, RUNSC_CONTAINER,
               NULL);
    if (answer_fd < 0 || runsc_run(launch, START_TIMEOUT_MS, err) < 0 || record_pid(plan, err) < 0)
        return -1;
    return inbox_await(answer_fd, START_TIMEOUT_MS, err);
}

static int run(struct launch *launch, const struct local_plan *plan, bool trial, struct error *err) {
    launch_add(launch, "run", trial ? "--detach=false" : "--detach", "--pid-file=" PID_FILE, RUNSC_CONTAINER, NULL);
    if (runsc_run(launch, START_TIMEOUT_MS, err) < 0)
        return -1;
    return trial ? 0 : record_pid(plan, err);
}

static int start(const struct local_machine *machine, const struct local_plan *plan, bool trial, struct error *err) {
    scoped_text char *cgroups = cgroup_folders(&machine->cgroups, plan->id);
    scoped_fd int listener = run_folder_make(plan->folder, plan->fleet, plan->namespace, cgroups, err);
    scoped_fd int inbox = listener < 0 ? -1 : inbox_bind(plan->folder, err);
    if (inbox < 0 || bundle_write(machine, plan, trial, err) < 0 || gvisor_snapshot_prepare(machine, plan, err) < 0)
        return -1;
    struct quota outer = gvisor_outer_quota(&plan->quota);
    __attribute__((cleanup(cgroup_close))) struct cgroup cgroup;
    if (cgroup_make(&cgroup, &machine->cgroups, plan->id, &outer, err) < 0)
        return -1;
    __attribute__((cleanup(launch_free))) struct launch launch = {.cgroup = &cgroup};
    if (begin(&launch, machine, plan, take_fd(&inbox), err) < 0)
        return -1;
    struct processors processors;
    processors_narrow(&processors, &plan->quota, cgroups);
    int outcome = plan->snapshot ? restore(&launch, plan, err) : run(&launch, plan, trial, err);
    processors_widen(&processors, &machine->cgroups, cgroups);
    return outcome;
}

int gvisor_start(const struct local_machine *machine, const struct local_plan *plan, struct error *err) {
    return start(machine, plan, false, err);
}

int gvisor_try(const struct local_machine *machine, struct local_plan plan, struct error *err) {
    char id[sizeof "trial-" + 20] = "trial-";
    random_hex(id + strlen(id), 20);
    scoped_text char *folder = text_format("%s/%s", plan.run_dir, id);
    plan.id = plan.fleet = plan.namespace = id;
    plan.folder = folder;
    plan.quota = (struct quota){
        .memory_bytes = 64 * MIB, .disk_bytes = MIB, .processes = 1, .cpu_quota_us = 2 * (int64_t)CPU_PERIOD_US};
    int outcome = start(machine, &plan, true, err);
    run_folder_destroy(folder, &(struct error){0});
    if (outcome < 0 && err->kind == ERROR_SYSTEM) {
        error_wrap(err, "cannot make a sandbox here (it takes runsc 20240729 or later, and overlayfs)");
        err->kind = ERROR_INVALID;
    }
    return outcome;
}
