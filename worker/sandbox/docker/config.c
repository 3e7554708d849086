/* Builds the JSON that the engine is sent to create a container or an exec, which is where a sandbox's isolation and
 * limits are set. It also reads which limits the engine dropped. It does no I/O; wire.h declares it. */
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/secure.h"
#include "worker/sandbox/docker/wire.h"
#include "worker/sandbox/gvisor_guest.h"
#include "worker/sandbox/local/seccomp_filter.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/quota.h"
#include "worker/sandbox/writable.h"

#define RELAY_UID "65533"                           /* The guest listens to this user alone, whom code cannot become. */
#define OFFER_PATH SANDBOX_GUEST_FOLDER "/listener" /* See listener.h. */
/* The guest, the relay, and the threads of the runtime that starts it. */
#define OVERHEAD_PROCESSES 8

/* From the root, and without empty parts, "." or "..". The root itself is empty. */
static char *clean_path(const char *path) {
    char *clean = memory_zeroed(strlen(path) + 2);
    for (size_t len; *path; path += len + (path[len] != '\0')) {
        len = strcspn(path, "/");
        char *last = strrchr(clean, '/');
        if (len == 2 && memcmp(path, "..", 2) == 0) {
            *(last ? last : clean) = '\0';
        } else if (len > 1 || (len == 1 && *path != '.')) {
            char *end = clean + strlen(clean);
            *end = '/';
            memcpy(end + 1, path, len);
            end[1 + len] = '\0';
        }
    }
    return clean;
}

static bool is_within(const char *path, const char *folder) {
    const char *rest = text_after(path, folder);
    return rest && (!*rest || *rest == '/');
}

static void add_tmpfs(json_t *mounts, const char *path, const struct quota *quota) {
    json_object_set_new(mounts, path,
                        json_sprintf("rw,exec,nosuid,nodev,size=%lld,uid=%d,gid=%d", (long long)quota->disk_bytes,
                                     SANDBOX_UID, SANDBOX_UID));
}

/* Without a tmpfs over it, each of the image's volumes would be on the engine's disk, with no limit. */
static json_t *tmpfs_mounts(const json_t *image, const struct quota *quota) {
    json_t *mounts = must(json_object()), *unused;
    add_tmpfs(mounts, "/workspace", quota);
    add_tmpfs(mounts, "/tmp", quota);
    const char *volume;
    json_object_foreach (value_get(value_get(image, "Config"), "Volumes"), volume, unused) {
        scoped_text char *path = clean_path(volume);
        if (*path && strcmp(path, SANDBOX_GUEST_FOLDER) != 0)
            add_tmpfs(mounts, path, quota);
    }
    return mounts;
}

/* Tells the guest of the volumes outside the folders that every sandbox has, since no checkpoint holds those. */
static void name_volumes(json_t *container) {
    scoped_json json_t *volumes = must(json_array());
    const char *path;
    json_t *unused;
    json_object_foreach (value_get(value_get(container, "HostConfig"), "Tmpfs"), path, unused)
        if (!is_within(path, "/workspace") && !is_within(path, "/tmp") && !is_within(path, "/dev/shm"))
            json_array_append_new(volumes, json_string(path));
    if (!json_array_size(volumes))
        return;
    scoped_text char *text = must(json_dumps(volumes, JSON_COMPACT));
    scoped_json json_t *arguments = value_pack("[ss]", "--volumes", text);
    json_array_extend(value_get(container, "Entrypoint"), arguments);
}

/* A fresh /proc cannot be mounted while parts of the old one are covered, and AppArmor's profile forbids mounts. */
static void allow_nesting(json_t *host) {
    scoped_json json_t *profile = seccomp_filter_nesting_profile();
    scoped_text char *text = must(json_dumps(profile, JSON_COMPACT));
    json_t *options = json_object_get(host, "SecurityOpt");
    json_array_append_new(options, json_sprintf("seccomp=%s", text));
    json_array_append_new(options, json_string("apparmor=unconfined"));
    json_object_update_new(host, value_pack("{s[ss]s[]}", "MaskedPaths", "/sys/firmware",
                                            "/sys/devices/virtual/powercap", "ReadonlyPaths"));
}

static json_t *host_config(const struct settings *settings, const struct quota *quota, const json_t *image) {
    json_t *host = value_pack("{sb sb sb s[s] s[s] ss ss s{ss} s[{sssisi}] s[{sssss{sb}}] so ss*}", "AutoRemove", true,
                              "ReadonlyRootfs", true, "Init", false, "CapDrop", "ALL", "SecurityOpt",
                              "no-new-privileges", "NetworkMode", quota->network ? settings->docker_network : "none",
                              "IpcMode", "private", "LogConfig", "Type", "none", "Ulimits", "Name", "core", "Soft", 0,
                              "Hard", 0, "Mounts", "Type", "volume", "Target", SANDBOX_GUEST_FOLDER, "VolumeOptions",
                              "NoCopy", true, "Tmpfs", tmpfs_mounts(image, quota), "Runtime", settings->docker_runtime);
    json_object_update_new(host, value_pack("{sIsIsIsIsisI}", "Memory", (json_int_t)quota->memory_bytes, "MemorySwap",
                                            (json_int_t)quota->memory_bytes, "ShmSize", (json_int_t)quota->disk_bytes,
                                            "CpuQuota", (json_int_t)quota->cpu_quota_us, "CpuPeriod", CPU_PERIOD_US,
                                            "PidsLimit", (json_int_t)quota->processes + OVERHEAD_PROCESSES));
    if (settings->nested_bwrap)
        allow_nesting(host);
    return host;
}

static void append_texts(json_t *list, const char *const *texts, size_t skipped_len) {
    for (; *texts; texts++)
        json_array_append_new(list, json_string(*texts + skipped_len));
}

static const char *image_variable(const json_t *image_config, const char *name_and_sign) {
    const json_t *variables = value_get(image_config, "Env");
    const char *found = NULL;
    for (size_t i = 0; i < json_array_size(variables); i++) {
        const char *variable = json_string_value(json_array_get(variables, i));
        if (variable && text_after(variable, name_and_sign))
            found = text_after(variable, name_and_sign);
    }
    return found;
}

/* The guest measures nothing below /sys, where images that run systemd have a volume. */
static void protect_unmeasured_volumes(json_t *read_only, const json_t *image_config) {
    const char *volume;
    json_t *unused;
    json_object_foreach (value_get(image_config, "Volumes"), volume, unused) {
        scoped_text char *path = clean_path(volume);
        if (is_within(path, "/sys"))
            json_array_append_new(read_only, json_string(path));
    }
}

/* The guest starts as root and gives each process the image's user. The root and the image's volumes are on the
 * engine's disk, as under `docker run`. */
static void make_writable(json_t *container, const json_t *image) {
    /* A list replaces the engine's own, which is the first five. No exec starts without /dev/null. */
    static const char *const read_only[] = {"/proc/bus",           "/proc/fs",  "/proc/irq",          "/proc/sys",
                                            "/proc/sysrq-trigger", "/dev/null", SANDBOX_GUEST_FOLDER, NULL};
    const json_t *theirs = value_get(image, "Config");
    struct image_defaults defaults = {.user = value_get_text(theirs, "User"),
                                      .home = image_variable(theirs, "HOME="),
                                      .workdir = value_get_text(theirs, "WorkingDir"),
                                      .id = value_get_text(image, "Id")};
    scoped_json json_t *arguments = writable_guest_arguments(&defaults);
    json_array_extend(value_get(container, "Entrypoint"), arguments);
    json_object_set_new(container, "User", json_string("0:0"));
    json_t *host = value_get(container, "HostConfig");
    json_object_del(host, "Tmpfs");
    json_object_update_new(host, value_pack("{sbs[]s[]}", "ReadonlyRootfs", false, "CapAdd", "ReadonlyPaths"));
    append_texts(value_get(host, "CapAdd"), writable_capabilities, strlen("CAP_"));
    append_texts(value_get(host, "ReadonlyPaths"), read_only, 0);
    append_texts(value_get(host, "ReadonlyPaths"), writable_protected_files, 0);
    protect_unmeasured_volumes(value_get(host, "ReadonlyPaths"), theirs);
}

static void adapt_to_gvisor(json_t *container, int64_t processes) {
    scoped_json json_t *arguments = gvisor_guest_arguments(processes);
    json_array_extend(value_get(container, "Entrypoint"), arguments);
    json_object_set_new(container, "User", json_string("0:0"));
    json_object_set_new(value_get(container, "HostConfig"), "CapAdd", gvisor_guest_capabilities());
}

json_t *docker_container_config(const struct settings *settings, const struct sandbox_spec *spec, const json_t *image) {
    bool on_gvisor = gvisor_is_runtime(settings->docker_runtime);
    struct quota inner = quota_read(spec->options), quota = on_gvisor ? gvisor_outer_quota(&inner) : inner;
    json_t *labels =
        value_pack("{ssssso}", DOCKER_LABEL_FLEET, spec->fleet, DOCKER_LABEL_NAMESPACE, spec->namespace,
                   DOCKER_LABEL_PIDS, json_sprintf("%lld", (long long)quota.processes + OVERHEAD_PROCESSES));
    json_t *command = value_pack("[ssssssss*]", SANDBOX_GUEST_PATH, "serve", "--own-tmp", "--socket", spec->id,
                                 "--attach-uid", RELAY_UID, settings->nested_bwrap ? "--bwrap" : NULL);
    json_t *container = value_pack("{sO? so so ss ss s{s[s]} ss so so}", "Image", value_get(image, "Id"), "Entrypoint",
                                   command, "User", json_sprintf("%d:%d", SANDBOX_UID, SANDBOX_UID), "WorkingDir", "/",
                                   "Hostname", "sandbox", "Healthcheck", "Test", "NONE", "StopSignal", "SIGKILL",
                                   "Labels", labels, "HostConfig", host_config(settings, &quota, image));
    scoped_text char *keys = proof_variable(spec);
    if (keys)
        json_object_set_new(container, "Env", value_pack("[s]", keys));
    if (value_get_flag(spec->options, "writable"))
        make_writable(container, image);
    else
        name_volumes(container);
    if (on_gvisor)
        adapt_to_gvisor(container, inner.processes);
    return container;
}

/* SELinux would allow the mounts and then forbid their use. Other runtimes may have another kernel. */
bool docker_may_mount(const struct settings *settings, const json_t *info) {
    const json_t *security_options = value_get(info, "SecurityOptions");
    for (size_t i = 0; i < json_array_size(security_options); i++)
        if (value_equals_text(json_array_get(security_options, i), "name=selinux"))
            return false;
    const char *runtime = settings->docker_runtime ? settings->docker_runtime : value_get_text(info, "DefaultRuntime");
    return runtime && (strcmp(runtime, "runc") == 0 || strcmp(runtime, "crun") == 0);
}

static void add_mount(json_t *host, const char *source, const char *target) {
    if (source)
        json_array_append_new(value_get(host, "Mounts"),
                              value_pack("{sssosssb}", "Type", "bind", "Source", value_text(source, strlen(source)),
                                         "Target", target, "ReadOnly", true));
}

void docker_add_mounts(json_t *container_config, const struct docker_mounts *mounts) {
    json_t *host = value_get(container_config, "HostConfig");
    add_mount(host, mounts->folder, SANDBOX_RECEIVERS_PATH);
    add_mount(host, mounts->guest, SANDBOX_GUEST_PATH);
    /* With NetworkDisabled, the runtime still makes a namespace with only loopback. The engine then omits its files in
     * /etc, of which only `hosts` is needed. */
    if (value_has_text(host, "NetworkMode", "none")) {
        add_mount(host, mounts->hosts, "/etc/hosts");
        json_object_set_new(container_config, "NetworkDisabled", json_true());
    }
}

/* Root must be able to write /etc/hosts, so here the guest fills it in. */
void docker_add_writable_mounts(json_t *container_config, const struct docker_mounts *mounts, const char *offer) {
    json_t *host = value_get(container_config, "HostConfig");
    add_mount(host, mounts->guest, SANDBOX_GUEST_PATH);
    add_mount(host, offer, OFFER_PATH);
    if (offer)
        append_texts(value_get(container_config, "Entrypoint"), (const char *[]){"--listener-from", OFFER_PATH, NULL},
                     0);
    if (value_has_text(host, "NetworkMode", "none"))
        json_object_set_new(container_config, "NetworkDisabled", json_true());
}

/* An exec would inherit the guest's keys. */
json_t *docker_relay_config(const char *id, const char *variable) {
    return value_pack("{sbsbsbsss[ssss]s[s*s*]}", "AttachStdin", true, "AttachStdout", true, "AttachStderr", true,
                      "User", RELAY_UID ":" RELAY_UID, "Cmd", SANDBOX_GUEST_PATH, "attach", "--socket", id, "Env",
                      variable, proof_is_wanted(id) ? SECURE_KEYS_VARIABLE "=" : NULL);
}

void docker_dropped_limits(const json_t *container, struct text_list *options) {
    static const char *const fields[][2] = {
        {"Memory", "memory_mb"}, {"CpuQuota", "cpus"}, {"PidsLimit", "max_processes"}};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (value_get_int(value_get(container, "HostConfig"), fields[i][0], 0) <= 0)
            text_list_add(options, fields[i][1], strlen(fields[i][1]));
    const json_t *host = value_get(container, "HostConfig");
    if (value_get_int(host, "Memory", 0) > 0 && value_get_int(host, "MemorySwap", 0) < 0)
        text_list_add(options, "swap", strlen("swap"));
}

void docker_guest_tar_header(char header[DOCKER_TAR_BLOCK_BYTES], size_t guest_len) {
    enum { MODE_AT = 100, SIZE_AT = 124, CHECKSUM_AT = 148, TYPE_AT = 156 };
    memset(header, 0, DOCKER_TAR_BLOCK_BYTES);
    memcpy(header, "guest", sizeof "guest");
    memcpy(header + MODE_AT, "0000555", sizeof "0000555");
    (void)snprintf(header + SIZE_AT, 12, "%011zo", guest_len);
    memset(header + CHECKSUM_AT, ' ', TYPE_AT - CHECKSUM_AT);
    header[TYPE_AT] = '0';
    unsigned sum = 0;
    for (size_t i = 0; i < DOCKER_TAR_BLOCK_BYTES; i++)
        sum += (unsigned char)header[i];
    (void)snprintf(header + CHECKSUM_AT, 7, "%06o", sum);
}
