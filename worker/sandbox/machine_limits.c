#include "worker/sandbox/machine_limits.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "common/base/file_limit.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/local/small_file.h"

#define OWN_FILES 256    /* For Kafka, Redis, the store, and the sandboxes that are being made or saved. */
#define PROCESSES_EACH 3 /* The guest, its kernel, and Bubblewrap itself unless the sandbox is a template's fork. */

static const struct {
    const char *name;
    int64_t each;
} sysctls[] = {
    {"kernel.pid_max", PROCESSES_EACH}, {"kernel.threads-max", PROCESSES_EACH}, {"user.max_user_namespaces", 1},
    {"user.max_pid_namespaces", 1},     {"user.max_mnt_namespaces", 1},         {"user.max_net_namespaces", 1},
    {"user.max_ipc_namespaces", 1},     {"user.max_uts_namespaces", 1},         {"user.max_cgroup_namespaces", 1},
};

static int64_t sandboxes_for_files(int64_t files) {
    return files - MIN(files / 2, OWN_FILES);
}

void machine_limits_claim_files(struct settings *settings) {
    int64_t files = file_limit_raise(), sandboxes = sandboxes_for_files(files);
    if (sandboxes >= settings->max_sandboxes)
        return;
    log_warn("few_files", "{sIsIsI}", "limit", (json_int_t)files, "wanted",
             (json_int_t)(settings->max_sandboxes + OWN_FILES), "max_sandboxes", (json_int_t)sandboxes);
    settings->max_sandboxes = sandboxes;
}

static void consider(struct machine_limit *tightest, const char *name, int64_t sandboxes) {
    if (sandboxes < tightest->sandboxes)
        *tightest = (struct machine_limit){name, sandboxes};
}

/* A file that is missing, or that says "max", sets no limit. */
static int64_t read_limit(const char *folder, const char *name) {
    scoped_text char *text = small_file_read(folder, name);
    return text && isdigit((unsigned char)*text) ? strtoll(text, NULL, 10) : INT64_MAX;
}

struct machine_limit machine_limits_tightest(const char *proc, const char *pids_cgroup) {
    struct machine_limit tightest = {"the hard limit on open files", sandboxes_for_files(file_limit_hard())};
    struct rlimit processes;
    if (getrlimit(RLIMIT_NPROC, &processes) == 0 && processes.rlim_cur < INT32_MAX)
        consider(&tightest, "the user's limit on processes", (int64_t)processes.rlim_cur / PROCESSES_EACH);
    for (size_t i = 0; i < COUNT_OF(sysctls); i++) {
        scoped_text char *path = text_format("sys/%s", sysctls[i].name);
        path[strcspn(path, ".")] = '/';
        consider(&tightest, sysctls[i].name, read_limit(proc, path) / sysctls[i].each);
    }
    scoped_text char *folder = text_copy(pids_cgroup ? pids_cgroup : "");
    for (char *slash; (slash = strrchr(folder, '/')); *slash = '\0')
        consider(&tightest, "pids.max of a cgroup around the worker", read_limit(folder, "pids.max") / PROCESSES_EACH);
    return tightest;
}
