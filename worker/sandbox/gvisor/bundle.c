#include "worker/sandbox/gvisor/bundle.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/offload/files.h"
#include "worker/sandbox/gvisor_guest.h"
#include "worker/sandbox/local/launch.h"
#include "worker/sandbox/local/root_directory.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/writable.h"

#define MAX_OPEN_FILES 65536

/* Paths in the layer are relative. The modes must not depend on the worker's umask. */
static bool add_folder(int layer, const char *path, mode_t mode) {
    return mkdirat(layer, path, mode) == 0 && fchmodat(layer, path, mode, 0) == 0;
}

static bool add_file(int layer, const char *path, const char *text) {
    scoped_fd int fd = openat(layer, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    return fd >= 0 && fchmod(fd, 0644) == 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text);
}

static bool add_etc(int layer, const struct local_plan *plan) {
    scoped_text char *resolver = plan->quota.network ? small_file_read("/etc", "resolv.conf") : NULL;
    scoped_text char *lines = text_format("%s\n", resolver ? resolver : "");
    return add_folder(layer, "etc", 0755) && add_file(layer, "etc/hosts", SANDBOX_HOSTS) &&
           add_file(layer, "etc/hostname", "sandbox\n") && add_file(layer, "etc/resolv.conf", lines) &&
           (plan->writable ||
            (add_file(layer, "etc/passwd", SANDBOX_PASSWD) && add_file(layer, "etc/group", SANDBOX_GROUP)));
}

static bool add_alias(int layer) {
    return add_folder(layer, "mnt", 0755) && symlinkat("/workspace", layer, "mnt/data") == 0;
}

/* A link is copied, and anything else is mounted. */
static bool add_host_part(int layer, json_t *mounts, const char *part) {
    scoped_text char *path = text_format("/%s", part);
    char target[PATH_MAX] = "";
    struct stat status;
    if (readlink(path, target, sizeof target - 1) > 0)
        return symlinkat(target, layer, part) == 0;
    if (stat(path, &status) < 0)
        return true;
    json_array_append_new(mounts, value_pack("{sssssss[ss]}", "type", "bind", "source", path, "destination", path,
                                             "options", "rbind", "ro"));
    return S_ISDIR(status.st_mode) ? add_folder(layer, part, 0755) : add_file(layer, part, "");
}

static bool add_host(int layer, json_t *mounts, bool network) {
    for (const char *const *part = root_directory_host_parts; *part; part++)
        if (!add_host_part(layer, mounts, *part))
            return false;
    return !network || (add_folder(layer, "etc/ssl", 0755) && add_host_part(layer, mounts, &HOST_CERTIFICATES[1]));
}

static bool add_layers(int folder, const struct local_machine *machine, const struct local_plan *plan, json_t *mounts) {
    if (!add_folder(folder, LAUNCH_OVERLAY, 0700) || !add_folder(folder, "layer", 0755))
        return false;
    scoped_fd int layer = openat(folder, "layer", O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (layer < 0 || !add_folder(layer, &SANDBOX_GUEST_FOLDER[1], 0755) ||
        linkat(AT_FDCWD, machine->guest, layer, &SANDBOX_GUEST_PATH[1], 0) < 0 || !add_folder(layer, "tmp", 01777) ||
        !add_etc(layer, plan))
        return false;
    if (strcmp(plan->image, HOST_IMAGE) == 0)
        return add_folder(folder, "image", 0755) && add_alias(layer) &&
               add_host(layer, mounts, plan->quota.network || plan->quota.has_hosts);
    return symlinkat(plan->image, folder, "image") == 0 &&
           (plan->writable || !root_directory_has_room_for_alias(plan->image) || add_alias(layer));
}

static void add_tmpfs(json_t *mounts, const char *path, const char *mode, const struct local_plan *plan) {
    int owner = plan->writable ? 0 : SANDBOX_UID;
    json_array_append_new(mounts, value_pack("{sssssss[oooo]}", "type", "tmpfs", "source", "tmpfs", "destination", path,
                                             "options", json_sprintf("mode=%s", mode), json_sprintf("uid=%d", owner),
                                             json_sprintf("gid=%d", owner),
                                             json_sprintf("size=%lld", (long long)plan->quota.disk_bytes)));
}

/* runsc adds /proc, /sys and /dev. The guest sets its limit on processes in gVisor's own cgroups. */
static json_t *describe_mounts(const struct local_plan *plan) {
    json_t *mounts = value_pack("[{ssssss}]", "type", "cgroup", "source", "cgroup", "destination", CGROUP_MOUNT);
    add_tmpfs(mounts, "/dev/shm", "1777", plan);
    if (!plan->writable) {
        add_tmpfs(mounts, "/workspace", "0755", plan);
        add_tmpfs(mounts, "/tmp", "1777", plan);
    }
    return mounts;
}

static json_t *describe_command(const struct local_plan *plan, bool trial) {
    json_t *command = value_pack("[sssss]", SANDBOX_GUEST_PATH, "serve", "--own-tmp", "--inbox-fd", "0");
    scoped_json json_t *limits = gvisor_guest_arguments(plan->quota.processes);
    json_array_extend(command, limits);
    if (plan->writable) {
        char id[65];
        root_directory_identify(plan->image, id);
        scoped_json json_t *mode = writable_guest_arguments(&(struct image_defaults){.id = id});
        json_array_extend(command, mode);
    }
    if (trial) {
        scoped_json json_t *at_once = value_pack("[ss]", "--hello-ms", "0");
        json_array_extend(command, at_once);
    }
    return command;
}

static json_t *describe_process(const struct local_plan *plan, bool trial) {
    scoped_json json_t *capabilities = gvisor_guest_capabilities();
    return value_pack("{so s[ss*] ss s{sisi} s{sOsOsO} s[{sssisi}] sb}", "args", describe_command(plan, trial), "env",
                      "PATH=" SYSTEM_PATH, plan->proof, "cwd", "/", "user", "uid", 0, "gid", 0, "capabilities",
                      "bounding", capabilities, "effective", capabilities, "permitted", capabilities, "rlimits", "type",
                      "RLIMIT_NOFILE", "soft", MAX_OPEN_FILES, "hard", MAX_OPEN_FILES, "noNewPrivileges", true);
}

/* runsc makes a user namespace by itself only for a sandbox without the host's network. We ask for one with that
 * network too, so that the sandbox has no privilege over the network, and so that an embedded stack can tell the
 * sandbox's connections from its owner's. */
static json_t *describe_namespaces(const struct local_plan *plan) {
    if (!plan->quota.network)
        return must(json_object());
    scoped_json json_t *same_ids =
        value_pack("[{sisisI}]", "containerID", 0, "hostID", 0, "size", (json_int_t)UINT32_MAX);
    return value_pack("{s[{ss}]sOsO}", "namespaces", "type", "user", "uidMappings", same_ids, "gidMappings", same_ids);
}

static int check_image(const struct local_plan *plan, struct error *err) {
    if (strcmp(plan->image, HOST_IMAGE) != 0) {
        scoped_folder DIR *entries = root_directory_open(plan->image, err);
        return entries ? 0 : -1;
    }
    if (plan->writable)
        return error_set(err, ERROR_INVALID,
                         "sandbox.writable: on gVisor the image must be a root directory, not the host's /usr");
    return 0;
}

int bundle_write(const struct local_machine *machine, const struct local_plan *plan, bool trial, struct error *err) {
    if (check_image(plan, err) < 0)
        return -1;
    scoped_json json_t *mounts = describe_mounts(plan);
    scoped_fd int folder = open(plan->folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0 || !add_layers(folder, machine, plan, mounts))
        return error_errno(err, "make a root in %s", plan->folder);
    scoped_json json_t *config =
        value_pack("{ss ss s{sssb} sO so so}", "ociVersion", "1.0.2", "hostname", "sandbox", "root", "path",
                   LAUNCH_OVERLAY, "readonly", !plan->writable, "mounts", mounts, "process",
                   describe_process(plan, trial), "linux", describe_namespaces(plan));
    scoped_text char *text = must(json_dumps(config, JSON_COMPACT));
    if (!small_file_write(plan->folder, "config.json", "%s", text))
        return error_errno(err, "write %s/config.json", plan->folder);
    return 0;
}
