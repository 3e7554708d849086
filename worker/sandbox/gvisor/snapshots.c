#include "worker/sandbox/gvisor/snapshots.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/offload/files.h"
#include "worker/sandbox/gvisor/inbox.h"
#include "worker/sandbox/gvisor/runsc.h"
#include "worker/sandbox/local/changes.h"
#include "worker/sandbox/local/root_directory.h"
#include "worker/sandbox/local/small_file.h"

#define FORMAT 1 /* It must rise when a sandbox's mounts change in a way that the guest's digest would not show. */
#define ORIGIN "origin"
#define ORIGIN_MAX_BYTES KIB
#define LOCK_TIMEOUT_MS 20000
#define PAUSE_TIMEOUT_MS 20000
#define CHECKPOINT_TIMEOUT_MS 180000

static int add_file(struct snapshot *snapshot, const char *folder, const char *name, struct error *err) {
    struct stat status;
    scoped_fd int fd = small_file_open(folder, name, O_RDONLY);
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "open %s/%s", folder, name);
    return snapshot_add(snapshot, name, take_fd(&fd), status.st_size, err);
}

static int add_files(struct snapshot *snapshot, const char *folder, struct error *err) {
    scoped_folder DIR *entries = opendir(folder);
    if (!entries)
        return error_errno(err, "open %s", folder);
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (entry->d_name[0] != '.' && add_file(snapshot, folder, entry->d_name, err) < 0)
            return -1;
    return 0;
}

static int write_files(const struct local_machine *machine, const char *folder, int64_t count, const char *target,
                       struct error *err) {
    __attribute__((cleanup(inbox_unlock))) int lock_fd = inbox_lock(folder, LOCK_TIMEOUT_MS, err);
    scoped_json json_t *pause = value_pack("{sssI}", "type", "pause", "count", (json_int_t)count);
    if (lock_fd < 0 || inbox_ask(folder, pause, PAUSE_TIMEOUT_MS, err) < 0)
        return -1;
    __attribute__((cleanup(launch_free))) struct launch launch = {0};
    runsc_begin(&launch, machine, folder, -1);
    launch_add(&launch, "checkpoint", "--leave-running", "--compression=none", "--exclude-committed-zero-pages",
               "--image-path", target, RUNSC_CONTAINER, NULL);
    return runsc_run(&launch, CHECKPOINT_TIMEOUT_MS, err);
}

/* The sandbox's own process writes the files, so in memory they would count towards its limit. They go to a folder of
 * --changes-dir, which a sweep removes if this worker dies. */
struct snapshot *gvisor_snapshot_take(const struct local_machine *machine, const struct local_plan *plan, int64_t count,
                                      struct error *err) {
    struct snapshot *snapshot = snapshot_new();
    char id[sizeof "snapshot-" + 20] = "snapshot-";
    random_hex(id + strlen(id), 20);
    scoped_fd int lock_fd = -1;
    scoped_text char *target = changes_folder_make(plan->changes_dir, id, &lock_fd, err);
    bool taken = target && add_file(snapshot, plan->folder, ORIGIN, err) == 0 &&
                 write_files(machine, plan->folder, count, target, err) == 0 && add_files(snapshot, target, err) == 0;
    changes_folder_remove(plan->changes_dir, id, &(struct error){0});
    if (taken)
        return snapshot;
    snapshot_release(snapshot);
    return NULL;
}

static char *describe_origin(const struct local_machine *machine, const struct local_plan *plan) {
    char image[65];
    root_directory_identify(plan->image, image);
    return text_format("format %d\nrunsc %s\nguest %s\nimage %s\n", FORMAT, machine->version,
                       strrchr(machine->guest, '/') + 1, image);
}

static int check_origin(const struct snapshot *snapshot, const char *ours, struct error *err) {
    char text[ORIGIN_MAX_BYTES] = "";
    for (const struct snapshot_file *file = snapshot->files; file < snapshot->files + snapshot->count; file++)
        if (strcmp(file->name, ORIGIN) == 0 && pread(file->fd, text, sizeof text - 1, 0) < 0)
            return error_errno(err, "read the snapshot");
    for (const char *theirs = text; *ours;) {
        size_t len = strcspn(ours, "\n") + 1;
        if (strncmp(ours, theirs, len) != 0)
            return error_set(err, ERROR_STALE, "the snapshot needs %.*s, and this worker has %.*s",
                             (int)strcspn(theirs, "\n"), theirs, (int)len - 1, ours);
        ours += len;
        theirs += len;
    }
    return 0;
}

/* runsc wants paths, and the files have none but those of our descriptors. */
static int link_files(const struct local_plan *plan, struct error *err) {
    scoped_text char *folder = text_format("%s/" SNAPSHOT_FOLDER, plan->folder);
    if (files_make_folder(folder, 0700, err) < 0)
        return -1;
    for (size_t i = 0; i < plan->snapshot->count; i++) {
        scoped_text char *link = text_format("%s/%s", folder, plan->snapshot->files[i].name);
        scoped_text char *target = text_format("/proc/%d/fd/%d", getpid(), plan->snapshot->files[i].fd);
        if (symlink(target, link) < 0)
            return error_errno(err, "make %s", link);
    }
    return 0;
}

int gvisor_snapshot_prepare(const struct local_machine *machine, const struct local_plan *plan, struct error *err) {
    scoped_text char *origin = describe_origin(machine, plan);
    if (!small_file_write(plan->folder, ORIGIN, "%s", origin))
        return error_errno(err, "write %s/" ORIGIN, plan->folder);
    if (!plan->snapshot)
        return 0;
    return check_origin(plan->snapshot, origin, err) < 0 ? -1 : link_files(plan, err);
}

json_t *gvisor_snapshot_renewal(const struct local_plan *plan) {
    return value_pack("{ssss*sb}", "type", "renew", "keys", plan->proof ? strchr(plan->proof, '=') + 1 : NULL, "reseed",
                      plan->from_template);
}
